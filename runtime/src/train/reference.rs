//! DPO's reference scores: each response's log-probability under the model as it started.
//!
//! They are taken once, before the first step, so no second copy of the model is ever held.

use ftc_formats::data::Split;
use ftc_ir::Result;
use ftc_ir::plan::Scope;

use super::job::Job;
use super::order::Deal;
use super::passes::Passes;
use crate::batch::Batch;
use crate::device::Executor;

/// The training records' scores, then the evaluation records'. Empty for other objectives.
#[derive(Default)]
pub struct Reference(pub Vec<f32>);

impl Reference {
    pub fn len(job: &Job) -> usize {
        job.data.train().stored() + job.data.eval().map_or(0, Split::stored)
    }

    /// Scores every response that the run will meet, with the weights that are loaded. All ranks get all scores.
    pub fn take(job: &Job, executor: &mut Executor, batch: &mut Batch) -> Result<Self> {
        let (training, ranks, train) = (&job.plan.training, job.plan.target.ranks, job.data.train());
        let mut scores = vec![0.0; Self::len(job)];
        let (of_train, of_eval) = scores.split_at_mut(train.stored());
        for step in 1..=job.steps().min(job.steps_per_epoch()) {
            let deal = Deal::step(training, ranks, train.sequences(), step);
            Passes::new(train, deal, step, &[]).sum_responses(executor, batch, of_train)?;
        }
        if let Some(eval) = job.data.eval() {
            let deal = Deal::whole(training, ranks, eval.sequences());
            Passes::new(eval, deal, 0, &[]).sum_responses(executor, batch, of_eval)?;
        }
        executor.collectives().all_reduce(&mut scores, Scope::World)?;
        Ok(Self(scores))
    }

    /// For the training and for the evaluation records.
    pub fn sides(&self, job: &Job) -> (&[f32], &[f32]) {
        self.0.split_at_checked(job.data.train().stored()).unwrap_or_default()
    }
}
