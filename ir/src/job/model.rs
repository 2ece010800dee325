//! The model that a job starts from, and the adapter that it trains.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::DType;
use crate::dialect::Dialect;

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
    pub dialect: Dialect,
    /// With the added tokens.
    pub vocabulary: usize,
    pub added: AddedTokens,
    /// The type of activations and frozen weights.
    pub precision: DType,
}

/// The special tokens that a job gives the tokenizer, and those that it teaches the model.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AddedTokens {
    pub tokens: Vec<String>,
    /// Names such as `eos_token`, each with the token that takes that role.
    pub roles: BTreeMap<String, String>,
    /// The rows of the checkpoint's embedding.
    pub stored_rows: usize,
    /// The ids whose rows start afresh. In a padded vocabulary they start before `stored_rows`.
    pub new_rows: Range<usize>,
    /// Ascending ids, before `new_rows`, that the data uses and the base never learned. Their rows start as they are.
    pub unlearned: Vec<u32>,
    /// Whether the compiler lacked the data or the weights to find those.
    pub unexamined: bool,
}

impl AddedTokens {
    /// In the order in which new tokens for them get their ids.
    pub const ROLES: [&str; 4] = ["bos_token", "eos_token", "pad_token", "unk_token"];

    /// The rows that the embedding needs, which are never fewer than it had.
    pub fn vocabulary(&self) -> usize {
        self.stored_rows.max(self.new_rows.end)
    }

    /// The ascending ids whose rows train even in a frozen embedding or head.
    pub fn trained_ids(&self) -> Vec<usize> {
        self.unlearned.iter().map(|id| *id as usize).chain(self.new_rows.clone()).collect()
    }

    pub fn trained_count(&self) -> usize {
        self.unlearned.len().saturating_add(self.new_rows.len())
    }
}

/// A LoRA adapter, in the terms of PEFT's `adapter_config.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Adapter {
    pub rank: usize,
    pub alpha: f64,
    pub dropout: f64,
    pub rslora: bool,
    pub dora: bool,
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

    /// Within a linear layer, PEFT's names for the factor that takes the input, and for the one that gives the output.
    pub const FACTORS: [&str; 2] = ["lora_A.weight", "lora_B.weight"];
    /// The same within an embedding, whose input is one-hot.
    pub const EMBEDDING_FACTORS: [&str; 2] = ["lora_embedding_A", "lora_embedding_B"];
    /// DoRA's trained norm of each output's weights.
    pub const MAGNITUDES: &str = "lora_magnitude_vector";
    /// Added to a squared norm of DoRA's, so that an output whose weights are all zero stays so.
    pub const NORM_EPS: f64 = 1e-30;

    pub const fn kind(&self) -> &'static str {
        if self.dora { "DoRA" } else { "LoRA" }
    }

    /// The factor on the product of a LoRA's two matrices.
    pub fn scale(alpha: f64, rank: f64, rslora: bool) -> f64 {
        alpha / if rslora { rank.sqrt() } else { rank }
    }
}
