//! The reference scores of DPO and KTO: each response's log-probability under the model as it started.
//!
//! They are taken once, before the first step, so no second copy of the model is ever held.

use ftc_formats::data::{Dataset, Split};
use ftc_ir::job::Objective;
use ftc_ir::plan::Scope;
use ftc_ir::{Plan, Result};

use super::job::Job;
use super::kto::{self, Labelled};
use super::order::MicroBatches;
use super::passes::Passes;
use crate::batch::Batch;
use crate::device::Executor;

/// The training records' scores, then the evaluation records'. Empty for other objectives.
#[derive(Default)]
pub struct Reference(pub Vec<f32>);

fn len(plan: &Plan, split: &Split) -> usize {
    split.stored() * if matches!(plan.training.objective, Objective::Kto(_)) { kto::SCORES } else { 1 }
}

impl Reference {
    pub fn len(plan: &Plan, data: &Dataset) -> usize {
        len(plan, data.train()) + data.eval().map_or(0, |eval| len(plan, eval))
    }

    /// Scores every response that the run will meet, with the weights that are loaded. All ranks get all scores.
    pub fn take(job: &Job, data: &Dataset, executor: &mut Executor, batch: &mut Batch) -> Result<Self> {
        let (training, ranks, train) = (&job.plan.training, job.plan.target.ranks, data.train());
        let steps = 1..=job.steps().min(job.steps_per_epoch());
        let steps = steps.map(|step| MicroBatches::step(training, ranks, train.sequences(), step));
        let mut scores = Self::of(train, steps, executor, batch)?;
        scores.extend(data.eval().map_or(Ok(Vec::new()), |eval| Self::of_all(eval, executor, batch))?);
        Ok(Self(scores))
    }

    /// The scores of a whole split.
    pub fn of_all(split: &Split, executor: &mut Executor, batch: &mut Batch) -> Result<Vec<f32>> {
        let plan = executor.plan();
        Self::of(split, [MicroBatches::whole(&plan.training, plan.target.ranks, split.sequences())], executor, batch)
    }

    fn of(
        split: &Split,
        steps: impl IntoIterator<Item = MicroBatches>,
        executor: &mut Executor,
        batch: &mut Batch,
    ) -> Result<Vec<f32>> {
        let Objective::Kto(kto) = executor.plan().training.objective else {
            return Self::sum_responses(split, steps, executor, batch);
        };
        let mut scores = vec![[0.0; kto::SCORES]; split.stored()];
        for sequences in steps.into_iter().map(|step| Vec::from_iter(step.sequences())) {
            let found = Labelled { kto, split }.scores(&sequences, executor, batch)?;
            sequences.iter().zip(found.as_chunks().0).for_each(|(sequence, own)| scores[*sequence] = *own);
        }
        Ok(scores.into_flattened())
    }

    /// Scores every response of a split that is numbered from 0.
    pub fn take_whole(split: &Split, executor: &mut Executor, batch: &mut Batch) -> Result<Vec<f32>> {
        let plan = executor.plan();
        Self::sum_responses(
            split,
            [MicroBatches::whole(&plan.training, plan.target.ranks, split.sequences())],
            executor,
            batch,
        )
    }

    fn sum_responses(
        split: &Split,
        steps: impl IntoIterator<Item = MicroBatches>,
        executor: &mut Executor,
        batch: &mut Batch,
    ) -> Result<Vec<f32>> {
        let mut scores = vec![0.0; split.stored()];
        for batches in steps {
            Passes::new(split, batches, 0, &[]).sum_responses(executor, batch, &mut scores)?;
        }
        executor.collectives().all_reduce(&mut scores, Scope::World)?;
        Ok(scores)
    }

    /// For the training and for the evaluation records.
    pub fn sides(&self, plan: &Plan, data: &Dataset) -> (&[f32], &[f32]) {
        self.0.split_at_checked(len(plan, data.train())).unwrap_or_default()
    }
}
