//! How a family's files depart from the usual. The family fills it in, so that no reader or writer knows a family.

use serde::{Deserialize, Serialize};

/// The default is Llama's, and most families'.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dialect {
    /// The ends of the names of weights whose floats are saved as `[in, out]`. Codes are always `[out, in]`.
    pub transposed: Vec<String>,
    /// The ends of the names of tensors that older checkpoints hold, and that nothing reads.
    pub ignored: Vec<String>,
    pub experts: Option<ExpertNames>,
    /// The config's older keys for `rope_theta` and `partial_rotary_factor`.
    pub rope_keys: Option<[String; 2]>,
}

/// What checkpoints call the parts of a layer of experts, where `transformers` has other names in memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpertNames {
    /// For `mlp`.
    pub block: String,
    /// For `gate_proj`, `up_proj` and `down_proj`.
    pub layers: [String; 3],
}

impl Dialect {
    pub fn transposes(&self, tensor: &str) -> bool {
        self.transposed.iter().any(|end| has_ending(tensor, end))
    }

    pub fn ignores(&self, tensor: &str) -> bool {
        self.ignored.iter().any(|end| has_ending(tensor, end))
    }
}

/// Whether `end` is the whole of a dotted name, or all of it after a dot.
pub fn has_ending(name: &str, end: &str) -> bool {
    name.strip_suffix(end).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}
