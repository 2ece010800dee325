//! What a step and an evaluation do under each objective.

use std::sync::atomic::AtomicBool;

use ftc_formats::data::Split;
use ftc_ir::Result;
use ftc_ir::job::Objective;

use super::grpo::Sampler;
use super::kto::Labelled;
use super::order::MicroBatches;
use super::passes::{Passes, Weighted};
use crate::batch::Batch;
use crate::device::Executor;
use crate::event::Evaluation;
use crate::metrics::Measures;

/// The training or the evaluation records, with what the objective needs beside them.
#[derive(Clone, Copy)]
pub struct Records<'a> {
    pub split: &'a Split,
    /// Their scores under the model as it started, if it takes those.
    pub reference: &'a [f32],
    pub sampler: Option<&'a Sampler<'a>>,
}

impl<'a> Records<'a> {
    fn labelled(self, executor: &Executor) -> Option<Labelled<'a>> {
        let Objective::Kto(kto) = executor.plan().training.objective else { return None };
        Some(Labelled { kto, split: self.split })
    }

    /// What the step trains on, where that is not the records as they are.
    pub fn weigh(
        self,
        batches: &MicroBatches,
        step: usize,
        executor: &mut Executor,
        batch: &mut Batch,
    ) -> Result<Option<Weighted>> {
        if let Some(sampler) = self.sampler {
            return sampler.step(executor, self.split, batches, step).map(Some);
        }
        self.labelled(executor).map(|it| it.step(batches, self.reference, executor, batch)).transpose()
    }

    pub fn passes(self, executor: &Executor, step: usize) -> Passes<'a> {
        let (plan, split) = (executor.plan(), self.split);
        Passes::new(
            split,
            MicroBatches::whole(&plan.training, plan.target.ranks, split.sequences()),
            step,
            self.reference,
        )
    }

    /// The same on all ranks. `None` if `stop` has ended it.
    pub fn evaluate(
        self,
        (step, stop): (usize, Option<&'a AtomicBool>),
        executor: &mut Executor,
        batch: &mut Batch,
    ) -> Result<Option<(Evaluation, Measures)>> {
        if let Some(sampler) = self.sampler {
            return sampler.evaluate(executor, self.split, step, stop);
        }
        if let Some(labelled) = self.labelled(executor) {
            return labelled.evaluate(step, self.reference, executor, batch).map(Some);
        }
        let mut passes = self.passes(executor, step);
        passes.stop = stop;
        passes.score(executor, batch)
    }
}
