//! What a plan says of its job beside the code: the model, the data, the schedule and the output.
//!
//! Paths are as the spec gave them, relative to the spec's folder.

mod data;
mod model;
mod objective;
mod source;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use data::{
    Data, DataFacts, DataRecipe, EvalRecords, Lengths, Overlong, PromptFormat, Responses, SplitFacts, TextFiles,
    TrainOn,
};
pub use model::{Adapter, AddedTokens, Model, ModelSource};
pub use objective::{Grpo, Kto, Objective, Reward};
pub use source::Source;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Schedule {
    Constant,
    Linear,
    #[default]
    Cosine,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Warmup {
    Steps(usize),
    Ratio(f64),
}

impl Warmup {
    /// In a run of `steps`.
    pub fn steps(self, steps: usize) -> usize {
        match self {
            Self::Steps(count) => count,
            Self::Ratio(ratio) => (steps as f64 * ratio).ceil() as usize,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Duration {
    Steps(usize),
    Epochs(usize),
}

/// When something happens, beside at the end of the run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cadence {
    AtEnd,
    EverySteps(usize),
    PerEpoch(usize),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Training {
    pub objective: Objective,
    pub duration: Duration,
    /// Sequences for each rank in one pass.
    pub micro_batch: usize,
    /// Passes in one step.
    pub accumulate: usize,
    pub shuffle: bool,
    pub seed: u64,
    pub learning_rate: f64,
    pub schedule: Schedule,
    /// The share of the rate that the schedule ends at.
    pub min_lr_ratio: f64,
    pub warmup: Warmup,
    /// The largest global gradient norm; 0 is no limit.
    pub clip: f64,
    pub evaluate: Cadence,
    pub evaluate_at_start: bool,
    /// The run ends after this many evaluations in a row with no better loss.
    pub patience: Option<usize>,
    /// The settings compiled into the bodies that change the result, by spec field. Resuming compares them.
    pub arithmetic: BTreeMap<String, String>,
}

impl Training {
    pub fn sequences_per_step(&self, ranks: usize) -> usize {
        ranks.saturating_mul(self.micro_batch).saturating_mul(self.accumulate)
    }

    pub fn steps_per_epoch(&self, ranks: usize, sequences: usize) -> usize {
        sequences.div_ceil(self.sequences_per_step(ranks).max(1))
    }

    pub fn steps(&self, ranks: usize, sequences: usize) -> usize {
        match self.duration {
            Duration::Steps(steps) => steps,
            Duration::Epochs(epochs) => epochs.saturating_mul(self.steps_per_epoch(ranks, sequences)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Output {
    pub dir: String,
    /// With `AtEnd`, the runtime also saves by the clock.
    pub save: Cadence,
    /// Checkpoints to keep.
    pub keep: usize,
    /// Prompts to answer before and after training.
    pub samples: Vec<String>,
}
