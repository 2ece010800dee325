//! KTO: a step towards the desirable responses and away from the others, as in TRL's `KTOTrainer`.
//!
//! A response counts by its log-ratio to the reference, less an estimate of the KL divergence: the mean log-ratio of the
//! step's prompts with other records' responses. A scoring pass gives those, and so each response's weight.

use std::time::Instant;

use ftc_formats::data::{Encoded, IGNORE, Split};
use ftc_ir::job::Kto;
use ftc_ir::{Plan, Result};

use super::order::MicroBatches;
use super::passes::Weighted;
use super::reference::Reference;
use crate::batch::Batch;
use crate::device::Executor;
use crate::event::Evaluation;
use crate::metrics::Measures;

/// The scores of each record: of its own response, and of another's.
pub const SCORES: usize = 2;

/// The records of one split.
pub struct Labelled<'a> {
    pub kto: Kto,
    pub split: &'a Split,
}

fn prompt_len(record: &Encoded) -> usize {
    record.labels.iter().take_while(|label| **label == IGNORE).count()
}

impl Labelled<'_> {
    fn record(&self, sequence: usize) -> Result<Encoded> {
        self.split.encoded(self.split.records(sequence)[0])
    }

    /// Its prompt, with the response of the record before it in the first epoch.
    fn mismatched(&self, plan: &Plan, sequence: usize) -> Result<Encoded> {
        let other = self.record(MicroBatches::predecessor(&plan.training, self.split.sequences(), sequence))?;
        let (own, room) = (self.record(sequence)?, plan.programs.score.capacity.tokens / plan.training.micro_batch);
        let (asked, answered) = (prompt_len(&own), prompt_len(&other));
        let joined =
            |own: &[u32], other: &[u32]| own[..asked].iter().chain(&other[answered..]).copied().take(room).collect();
        Ok(Encoded { ids: joined(&own.ids, &other.ids), labels: joined(&own.labels, &other.labels) })
    }

    /// The [`SCORES`] of each of these sequences, with the weights that are loaded.
    pub fn scores(&self, sequences: &[usize], executor: &mut Executor, batch: &mut Batch) -> Result<Vec<f32>> {
        let (plan, mut scores) = (executor.plan(), Vec::new());
        for some in sequences.chunks(plan.training.sequences_per_step(plan.target.ranks)) {
            let both = some.iter().flat_map(|sequence| [self.record(*sequence), self.mismatched(plan, *sequence)]);
            let examples = both.map(|record| Ok(vec![(record?, 0.0)])).collect::<Result<Vec<_>>>()?;
            scores.extend(Reference::take_whole(&Split::held(&examples, 0, None), executor, batch)?);
        }
        Ok(scores)
    }

    /// The mean loss of these sequences, and how fast each one's loss falls as its log-probability rises.
    fn losses(
        &self,
        sequences: &[usize],
        reference: &[f32],
        executor: &mut Executor,
        batch: &mut Batch,
    ) -> Result<(f64, Measures, Vec<f64>)> {
        let (scores, count, Kto { beta, desirable_weight, undesirable_weight }) =
            (self.scores(sequences, executor, batch)?, sequences.len() as f64, self.kto);
        let log_ratio = |place: usize, which: usize| {
            f64::from(scores[SCORES * place + which]) - f64::from(reference[SCORES * sequences[place] + which])
        };
        let kl = ((0..sequences.len()).map(|place| log_ratio(place, 1)).sum::<f64>() / count).clamp(0.0, f64::INFINITY);
        let (mut loss, mut slopes, mut rewards) = (0.0, Vec::new(), [(0.0, 0.0); 2]);
        for (place, sequence) in sequences.iter().enumerate() {
            let is_desirable = self.split.response(self.split.records(*sequence)[0]).1 > 0.0;
            let (sign, weight) = if is_desirable { (1.0, desirable_weight) } else { (-1.0, undesirable_weight) };
            let miss = 1.0 / (1.0 + libm::exp(sign * beta * (log_ratio(place, 0) - kl)));
            loss += weight * miss / count;
            slopes.push(sign * weight * beta * miss * (1.0 - miss));
            let (sum, count) = &mut rewards[usize::from(is_desirable)];
            (*sum, *count) = (*sum + beta * log_ratio(place, 0), *count + 1.0);
        }
        let [bad, good] = rewards.map(|(sum, count)| (count > 0.0).then_some(sum / count));
        let reward_margin = good.zip(bad).map(|(good, bad)| good - bad);
        Ok((loss, Measures { kl: Some(kl), reward_margin, ..Measures::default() }, slopes))
    }

    pub fn step(
        &self,
        batches: &MicroBatches,
        reference: &[f32],
        executor: &mut Executor,
        batch: &mut Batch,
    ) -> Result<Weighted> {
        let (began, sequences) = (Instant::now(), Vec::from_iter(batches.sequences()));
        let (loss, measures, slopes) = self.losses(&sequences, reference, executor, batch)?;
        let weighted = |(sequence, slope): (&usize, f64)| Ok(vec![(self.record(*sequence)?, slope as f32)]);
        let examples = sequences.iter().zip(slopes).map(weighted).collect::<Result<Vec<_>>>()?;
        let tokens = examples.iter().map(|example| example[0].0.ids.len()).sum();
        Ok(Weighted {
            split: Split::held(&examples, 0, None),
            terms: examples.len(),
            tokens,
            began,
            loss: Some(loss),
            is_tied: false,
            measures,
        })
    }

    /// The divergence is estimated over all the records.
    pub fn evaluate(
        &self,
        step: usize,
        reference: &[f32],
        executor: &mut Executor,
        batch: &mut Batch,
    ) -> Result<(Evaluation, Measures)> {
        let sequences = Vec::from_iter(0..self.split.sequences());
        let (loss, measures, _) = self.losses(&sequences, reference, executor, batch)?;
        let tokens = sequences.iter().map(|sequence| self.split.trained(self.split.records(*sequence)[0])).sum();
        Ok((Evaluation::of(step, loss, measures, [sequences.len(), tokens]), measures))
    }
}
