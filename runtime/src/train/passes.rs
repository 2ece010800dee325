//! Sequences as the passes of one rank, and the sums that are taken over passes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use bytemuck::pod_read_unaligned;
use ftc_formats::data::Split;
use ftc_ir::plan::Port;
use ftc_ir::{Diagnostic, Plan, Result, Scalars};

use super::order::MicroBatches;
use crate::batch::Batch;
use crate::device::Executor;
use crate::event::Evaluation;
use crate::metrics::Measures;

/// The sequences of one step or evaluation, on all ranks.
pub struct Passes<'a> {
    split: &'a Split,
    batches: MicroBatches,
    step: usize,
    /// DPO's reference scores for the split's records, or none.
    scores: &'a [f32],
    pub tokens: usize,
    /// What the loss is a mean over: the trained tokens, or the ranked records.
    terms: usize,
    is_ranked: bool,
    pub weighted: Option<&'a Weighted>,
    /// A factor on the loss and its gradients, which the figures given back are free of.
    pub loss_scale: f32,
    /// Once it is set on any rank, scoring ends before the next pass.
    pub stop: Option<&'a AtomicBool>,
}

/// A step's responses, whose scores are the weights of their tokens' log-probabilities.
pub struct Weighted {
    pub split: Split,
    /// As in [`Passes`], but with the responses that were left out for having no weight.
    pub terms: usize,
    pub tokens: usize,
    pub began: Instant,
    /// Unless it is what the passes add up.
    pub loss: Option<f64>,
    pub measures: Measures,
    /// Whether no response is to be preferred to another.
    pub is_tied: bool,
}

impl<'a> Passes<'a> {
    pub fn new(split: &'a Split, batches: MicroBatches, step: usize, scores: &'a [f32]) -> Self {
        let (mut tokens, mut trained, mut ranked) = (0, 0, 0);
        for &record in batches.sequences().flat_map(|sequence| split.records(sequence)) {
            tokens += split.len(record);
            trained += split.trained(record);
            // Every ranked record has a second response.
            ranked += usize::from(split.response(record).0 == 1);
        }
        Self {
            split,
            batches,
            step,
            scores,
            tokens,
            terms: if ranked > 0 { ranked } else { trained },
            is_ranked: ranked > 0,
            weighted: None,
            loss_scale: 1.0,
            stop: None,
        }
    }

    pub fn weighted(
        weighted @ &Weighted { ref split, terms, tokens, .. }: &'a Weighted,
        plan: &Plan,
        step: usize,
    ) -> Self {
        let batches = MicroBatches::whole(&plan.training, plan.target.ranks, split.sequences());
        Self { terms, tokens, weighted: Some(weighted), ..Self::new(split, batches, step, &[]) }
    }

    pub const fn trains_nothing(&self) -> bool {
        self.terms == 0
    }

    /// The scalars of the programs that take no tokens.
    pub fn scalars(&self) -> Scalars {
        let loss_weight = if self.terms == 0 { 0.0 } else { (self.terms as f64).recip() as f32 };
        Scalars { loss_weight: loss_weight * self.loss_scale, step: self.step as u64, ..Scalars::default() }
    }

    /// Feeds one of this rank's passes, which may be empty.
    fn feed(&self, pass: usize, executor: &mut Executor, batch: &mut Batch) -> Result<Scalars> {
        let (rank, seed) = (executor.collectives().rank(), executor.plan().training.seed);
        batch.read(self.split, self.batches.micro_batch(rank, pass), (seed, self.step), self.scores)?;
        Ok(Scalars { extent: batch.feed(executor)?.extent, ..self.scalars() })
    }

    /// Feeds each pass in turn, and has `run` run it.
    pub fn each<'p>(
        &self,
        executor: &mut Executor<'p>,
        batch: &mut Batch,
        mut run: impl FnMut(&mut Executor<'p>, Scalars) -> Result<()>,
    ) -> Result<()> {
        (0..self.batches.passes()).try_for_each(|pass| {
            let scalars = self.feed(pass, executor, batch)?;
            if executor.plan().training.objective.scores_the_base() {
                executor.run(|programs| &programs.score, scalars)?;
            }
            run(executor, scalars)
        })
    }

    /// Scores each pass, and shows `visit` its number, its batch, and its rows' log-probabilities and leads. Gives
    /// whether it got to the end.
    fn each_scored(
        &self,
        executor: &mut Executor,
        batch: &mut Batch,
        mut visit: impl FnMut(usize, &Batch, [&[f32]; 2]) -> Result<()>,
    ) -> Result<bool> {
        let mut rows = [(); 2].map(|()| vec![0.0; executor.plan().programs.score.capacity.scored]);
        for pass in 0..self.batches.passes() {
            if self.stop.map_or(Ok(false), |stop| executor.on_any_rank(stop.load(Ordering::Relaxed)))? {
                return Ok(false);
            }
            let scalars = self.feed(pass, executor, batch)?;
            executor.run(|programs| &programs.score, scalars)?;
            let [log_probs, leads] = rows.each_mut().map(|rows| &mut rows[..scalars.extent.scored]);
            executor.fetch([(Port::LogProbs, log_probs), (Port::LogitMargins, leads)])?;
            visit(pass, batch, [log_probs, leads])?;
        }
        Ok(true)
    }

    fn loss(&self, totals: [f64; 3]) -> (f64, Measures) {
        let [_, reward_margin, ranking_accuracy] = totals.map(|total| self.is_ranked.then_some(total));
        match self.weighted {
            Some(Weighted { loss, measures, .. }) => (loss.unwrap_or(totals[0]), *measures),
            None => (totals[0], Measures { reward_margin, ranking_accuracy, ..Measures::default() }),
        }
    }

    /// Leaves the step's finished gradients, and gives its loss and their norm, the same on all ranks.
    pub fn differentiate(&self, executor: &mut Executor, batch: &mut Batch) -> Result<((f64, Measures), f64)> {
        self.each(executor, batch, |executor, scalars| executor.run(|programs| &programs.train, scalars))?;
        executor.run(|programs| &programs.reduce, self.scalars())?;
        let (mut totals, mut squared_norm) = ([0.0; 3], [0.0; 2]);
        executor.fetch([(Port::Loss, &mut totals), (Port::SquaredNorm, &mut squared_norm)])?;
        let scale = f64::from(self.loss_scale);
        Ok((
            self.loss(totals.map(|total| f64::from(total) / scale)),
            f64::from(squared_norm[0] + squared_norm[1]).sqrt() / scale,
        ))
    }

    /// The same on all ranks. `None` if it was stopped.
    pub fn score(&self, executor: &mut Executor, batch: &mut Batch) -> Result<Option<(Evaluation, Measures)>> {
        // The loss, the margin, and the tokens or the rankings that the model gets right.
        let (ranking, mut totals) = (executor.plan().training.objective.ranking(), [0.0; 3]);
        let add = |totals: &mut [f64; 3], more: [f64; 3]| *totals = std::array::from_fn(|at| totals[at] + more[at]);
        let is_whole = self.each_scored(executor, batch, |_, batch, [log_probs, leads]| {
            let (Some(ranking), (responses, scores)) = (ranking, batch.ranks()) else {
                totals[0] -= log_probs.iter().copied().map(f64::from).sum::<f64>();
                totals[2] += leads.iter().filter(|lead| **lead > 0.0).count() as f64;
                return Ok(());
            };
            let found = ranking.loss_and_grad((log_probs, responses, scores), |_, figures| add(&mut totals, figures));
            found.ok_or_else(|| Diagnostic::bug("a record's responses do not suit the objective"))
        })?;
        if !is_whole {
            return Ok(None);
        }
        let all = executor.collectives().exchange(bytemuck::bytes_of(&std::mem::take(&mut totals)))?;
        all.iter().for_each(|theirs| add(&mut totals, pod_read_unaligned(theirs)));
        let means = totals.map(|total| total / self.terms as f64);
        let (loss, measures) = self.loss(means);
        let records = || self.batches.sequences().flat_map(|sequence| self.split.records(sequence));
        let tokens = records().map(|record| self.split.trained(*record)).sum();
        let counts = [if self.is_ranked { self.terms } else { records().count() }, tokens];
        let [perplexity, token_accuracy] = [loss.exp(), means[2]].map(|figure| (!self.is_ranked).then_some(figure));
        Ok(Some((
            Evaluation { perplexity, token_accuracy, ..Evaluation::of(self.step, loss, measures, counts) },
            measures,
        )))
    }

    /// Puts the log-probability of each of this rank's records into `sums`.
    pub fn sum_responses(&self, executor: &mut Executor, batch: &mut Batch, sums: &mut [f32]) -> Result<()> {
        let rank = executor.collectives().rank();
        self.each_scored(executor, batch, |pass, _, [log_probs, _]| {
            let mut rows = log_probs.iter().copied().map(f64::from);
            for &record in self.batches.micro_batch(rank, pass).flat_map(|sequence| self.split.records(sequence)) {
                sums[record as usize] = rows.by_ref().take(self.split.trained(record)).sum::<f64>() as f32;
            }
            Ok(())
        })
        .map(drop)
    }
}
