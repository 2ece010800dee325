//! What a plan says of its job beside the code: the model, the data, the schedule and the output.
//!
//! Paths are as the spec gave them, relative to the spec's folder.

mod data;

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::DType;
use crate::dialect::Dialect;
use crate::op::Ranking;
pub use data::{
    Data, DataFacts, DataRecipe, EvalRecords, Lengths, Overlong, PromptFormat, Responses, SplitFacts, TextFiles,
    TrainOn,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ModelSource {
    Folder(String),
    /// `revision` is a commit wherever the hub or its cache gave one.
    Hub {
        id: String,
        revision: String,
    },
}

impl ModelSource {
    /// The folder or the id.
    pub fn name(&self) -> &str {
        let (Self::Folder(name) | Self::Hub { id: name, .. }) = self;
        name
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    pub source: ModelSource,
    /// Of `config.json`.
    pub fingerprint: String,
    /// For people. What the runtime needs of a family is in `dialect`.
    pub family: String,
    #[serde(default, skip_serializing_if = "Dialect::is_usual")]
    pub dialect: Dialect,
    /// With the added tokens.
    pub vocabulary: usize,
    pub added: AddedTokens,
    /// The type of activations and frozen weights.
    pub precision: DType,
}

/// The special tokens that a job gives the tokenizer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AddedTokens {
    pub tokens: Vec<String>,
    /// The rows of the checkpoint's embedding.
    pub stored_rows: usize,
    /// The ids whose rows start afresh. In a padded vocabulary they start before `stored_rows`.
    pub new_rows: Range<usize>,
}

impl AddedTokens {
    /// The rows that the embedding needs, which are never fewer than it had.
    pub fn vocabulary(&self) -> usize {
        self.stored_rows.max(self.new_rows.end)
    }
}

/// A LoRA adapter, in the terms of PEFT's `adapter_config.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Adapter {
    pub rank: usize,
    pub alpha: f64,
    pub dropout: f64,
    pub rslora: bool,
    /// Whether the base model stores its weights as `[in, out]`. The factors have their usual shapes either way.
    pub fan_in_fan_out: bool,
    /// Entries that match exactly the adapted modules, with `all-linear` expanded.
    pub target_modules: Vec<String>,
    pub modules_to_save: Vec<String>,
    /// The last names of the experts' adapted layers, such as `w1`.
    pub expert_layers: Vec<String>,
    /// A PEFT folder that holds the starting values.
    pub init_from: Option<String>,
}

impl Adapter {
    /// Within an embedding or a head, PEFT's name for the rows that train. They are the rows, not differences.
    pub const NEW_ROWS: &str = "token_adapter.trainable_tokens_delta";

    /// The factor on the product of a LoRA's two matrices.
    pub fn scale(alpha: f64, rank: f64, rslora: bool) -> f64 {
        alpha / if rslora { rank.sqrt() } else { rank }
    }
}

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
    /// `None` for SFT.
    pub ranking: Option<Ranking>,
    pub duration: Duration,
    /// Sequences for each rank in one pass.
    pub micro_batch: usize,
    /// Passes in one step.
    pub accumulate: usize,
    pub shuffle: bool,
    pub seed: u64,
    pub learning_rate: f64,
    pub schedule: Schedule,
    pub warmup: Warmup,
    /// The largest global gradient norm; 0 is no limit.
    pub clip: f64,
    pub evaluate: Cadence,
    pub evaluate_at_start: bool,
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
    pub save: Cadence,
    /// Checkpoints to keep.
    pub keep: usize,
    /// Prompts to answer before and after training.
    pub samples: Vec<String>,
}
