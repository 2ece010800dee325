//! DPO's reference scores: each response's log-probability under the model as it started.
//!
//! They are taken once, before the first step, so no second copy of the model is ever held.

use ftc_formats::data::{Dataset, Split};
use ftc_ir::Result;
use ftc_ir::plan::Scope;

use super::job::Job;
use super::order::MicroBatches;
use super::passes::Passes;
use crate::batch::Batch;
use crate::device::Executor;

/// The training records' scores, then the evaluation records'. Empty for other objectives.
#[derive(Default)]
pub struct Reference(pub Vec<f32>);

impl Reference {
    pub fn len(data: &Dataset) -> usize {
        data.train().stored() + data.eval().map_or(0, Split::stored)
    }

    /// Scores every response that the run will meet, with the weights that are loaded. All ranks get all scores.
    pub fn take(job: &Job, data: &Dataset, executor: &mut Executor, batch: &mut Batch) -> Result<Self> {
        let (training, ranks, train) = (&job.plan.training, job.plan.target.ranks, data.train());
        let mut scores = vec![0.0; Self::len(data)];
        let (of_train, of_eval) = scores.split_at_mut(train.stored());
        for step in 1..=job.steps().min(job.steps_per_epoch()) {
            let batches = MicroBatches::step(training, ranks, train.sequences(), step);
            Passes::new(train, batches, step, &[]).sum_responses(executor, batch, of_train)?;
        }
        if let Some(eval) = data.eval() {
            let batches = MicroBatches::whole(training, ranks, eval.sequences());
            Passes::new(eval, batches, 0, &[]).sum_responses(executor, batch, of_eval)?;
        }
        executor.collectives().all_reduce(&mut scores, Scope::World)?;
        Ok(Self(scores))
    }

    /// Scores every response of a split that is numbered from 0.
    pub fn take_whole(split: &Split, executor: &mut Executor, batch: &mut Batch) -> Result<Vec<f32>> {
        let (plan, mut scores) = (executor.plan(), vec![0.0; split.stored()]);
        let batches = MicroBatches::whole(&plan.training, plan.target.ranks, split.sequences());
        Passes::new(split, batches, 0, &[]).sum_responses(executor, batch, &mut scores)?;
        executor.collectives().all_reduce(&mut scores, Scope::World)?;
        Ok(scores)
    }

    /// For the training and for the evaluation records.
    pub fn sides(&self, data: &Dataset) -> (&[f32], &[f32]) {
        self.0.split_at_checked(data.train().stored()).unwrap_or_default()
    }
}
