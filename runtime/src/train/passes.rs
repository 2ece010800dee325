//! A deal of sequences as the passes of one rank, and the two sums that are taken over passes.

use bytemuck::pod_read_unaligned;
use ftc_formats::data::Split;
use ftc_ir::plan::Port;
use ftc_ir::{Result, Scalars};

use super::order::Deal;
use crate::batch::Batch;
use crate::device::Executor;

/// The sequences of one step or evaluation, on all ranks.
pub struct Passes<'a> {
    split: &'a Split,
    deal: Deal,
    step: usize,
    pub tokens: usize,
    trained: usize,
}

impl<'a> Passes<'a> {
    pub fn new(split: &'a Split, deal: Deal, step: usize) -> Self {
        let records = deal.sequences().flat_map(|sequence| split.records(sequence));
        let (tokens, trained) = records
            .fold((0, 0), |(tokens, trained), &record| (tokens + split.len(record), trained + split.trained(record)));
        Self { split, deal, step, tokens, trained }
    }

    /// The scalars of the programs that take no tokens.
    pub fn scalars(&self) -> Scalars {
        let loss_weight = if self.trained == 0 { 0.0 } else { (self.trained as f64).recip() as f32 };
        Scalars { loss_weight, step: self.step as u64, ..Scalars::default() }
    }

    /// Feeds each of this rank's passes in turn, and has `run` run it. A pass may be empty.
    pub fn each<'p>(
        &self,
        executor: &mut Executor<'p>,
        batch: &mut Batch,
        mut run: impl FnMut(&mut Executor<'p>, Scalars) -> Result<()>,
    ) -> Result<()> {
        let (rank, seed) = (executor.collectives().rank(), executor.plan().training.seed);
        (0..self.deal.passes()).try_for_each(|pass| {
            batch.read(self.split, self.deal.hand(rank, pass), seed, self.step)?;
            let extent = batch.feed(executor)?.extent;
            run(executor, Scalars { extent, ..self.scalars() })
        })
    }

    /// Leaves the step's finished gradients, and gives its loss and their norm, the same on all ranks.
    pub fn differentiate(&self, executor: &mut Executor, batch: &mut Batch) -> Result<(f64, f64)> {
        self.each(executor, batch, |executor, scalars| executor.run(|programs| &programs.train, scalars))?;
        executor.run(|programs| &programs.reduce, self.scalars())?;
        let (mut loss, mut squared_norm) = ([0.0], [0.0]);
        executor.fetch([(Port::Loss, &mut loss), (Port::SquaredNorm, &mut squared_norm)])?;
        Ok((loss[0].into(), f64::from(squared_norm[0]).sqrt()))
    }

    /// The mean loss of a trained token, the same on all ranks.
    pub fn score(&self, executor: &mut Executor, batch: &mut Batch) -> Result<f64> {
        let (mut log_probs, mut loss) = (vec![0.0; executor.plan().programs.score.capacity.scored], 0.0);
        self.each(executor, batch, |executor, scalars| {
            executor.run(|programs| &programs.score, scalars)?;
            let log_probs = &mut log_probs[..scalars.extent.scored];
            executor.fetch([(Port::LogProbs, log_probs)])?;
            loss -= log_probs.iter().copied().map(f64::from).sum::<f64>();
            Ok(())
        })?;
        let losses = executor.collectives().exchange(&f64::to_ne_bytes(loss))?;
        Ok(losses.iter().map(|loss| pod_read_unaligned::<f64>(loss)).sum::<f64>() / self.trained as f64)
    }
}
