//! The longest sequence and the largest micro-batch that fit a job's target, found by compiling the job at other sizes.

use ftc_ir::Result;
use ftc_ir::job::Responses;
use serde::Serialize;

use crate::Job;
use crate::model::Architecture;
use crate::pipeline::{MAX_PASS_TOKENS, footprint, sequence_tokens};
use crate::spec::MAX_PASSES;

/// Lengths are tried in steps of this many tokens.
const GRAIN: usize = 256;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Footprint {
    pub peak_bytes_per_rank: usize,
    /// If anything is offloaded from a GPU.
    pub host_bytes_per_node: Option<usize>,
    pub estimated_step_seconds: f64,
}

/// A size at which the job fits.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Limit {
    pub max_len: usize,
    pub micro_batch: usize,
    /// Whether it is all that the model or ftc allows, so that memory is not what limits it.
    pub is_cap: bool,
    #[serde(flatten)]
    pub footprint: Footprint,
}

/// Each is `None` if not even the least fits.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Limits {
    /// At the spec's micro-batch.
    pub longest_sequence: Option<Limit>,
    /// At the job's own length.
    pub largest_micro_batch: Option<Limit>,
    /// What the model was made for.
    pub model_positions: Option<usize>,
}

pub fn limits(job: &Job) -> Result<Limits> {
    crate::check(job)?;
    let (recipe, micro_batch) = (job.spec.data_recipe(job.config)?, job.spec.train.micro_batch);
    let (own_len, responses) = (sequence_tokens(job)?, recipe.responses.most());
    // As `data.max_len` counts: one response with its prompt, or a prompt alone.
    let own_max_len = match (recipe.responses, job.data) {
        (Responses::One, _) => own_len,
        (_, Some(facts)) => {
            facts.eval.iter().fold(facts.train.lengths.longest, |most, eval| most.max(eval.lengths.longest))
        }
        (_, None) => recipe.max_len,
    };
    let at = |max_len: Option<usize>, micro_batch: usize, is_cap: bool| {
        let mut spec = job.spec.clone();
        (spec.data.max_len, spec.train.micro_batch) = (max_len.or(spec.data.max_len), micro_batch);
        let found = footprint(&Job { spec: &spec, data: job.data.filter(|_| max_len.is_none()), ..job.clone() })?;
        Ok(found.map(|footprint| Limit { max_len: max_len.unwrap_or(own_max_len), micro_batch, is_cap, footprint }))
    };
    let learned = Architecture::read(job.config)?.learned_positions.unwrap_or(usize::MAX);
    let longest =
        (MAX_PASS_TOKENS / micro_batch / responses).min(learned).saturating_sub(recipe.responses.sampled_tokens());
    let length = |grains: usize| at(Some((grains * GRAIN).min(longest)), micro_batch, grains * GRAIN >= longest);
    let most_sequences = (MAX_PASS_TOKENS / own_len).min(MAX_PASSES);
    Ok(Limits {
        longest_sequence: largest(longest.div_ceil(GRAIN), length)?,
        largest_micro_batch: largest(most_sequences, |count| at(None, count, count == most_sequences))?,
        model_positions: job.config.position_limit()?,
    })
}

/// What `fit` gives for the largest number from 1 to `most` that it gives anything for.
fn largest(most: usize, fit: impl Fn(usize) -> Result<Option<Limit>>) -> Result<Option<Limit>> {
    let (mut best, mut low, mut high) = (None, 0, most + 1);
    while high - low > 1 {
        // The answer may be of any magnitude, so a wide range is cut at its geometric mean.
        let middle = if high > 4 * low { (low.max(1) * high).isqrt().max(low + 1) } else { low.midpoint(high) };
        match fit(middle)? {
            Some(limit) => (best, low) = (Some(limit), middle),
            None => high = middle,
        }
    }
    Ok(best)
}
