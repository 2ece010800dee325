//! How a family's files depart from the usual. The family fills it in, so that no reader or writer knows a family.

use serde::{Deserialize, Serialize};

/// The default is Llama's, and most families'.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dialect {
    /// Modules that checkpoints name otherwise than `transformers` does in memory: that name, then theirs.
    pub renamed: Vec<[String; 2]>,
    /// The same for the ends of tensors' names, as they are with the experts fused.
    pub renamed_ends: Vec<[String; 2]>,
    /// In a multimodal model, the module that is its language model. Whatever lies beside that, but the head, is a tower.
    pub language_model: Option<String>,
    /// The ends of the names of weights whose floats are saved as `[in, out]`. Codes are always `[out, in]`.
    pub transposed: Vec<String>,
    /// The ends of the names of tensors that older checkpoints hold, and that nothing reads.
    pub ignored: Vec<String>,
    /// Modules whose tensors a checkpoint may hold though the model never calls them. Exports keep them.
    pub uncalled: Vec<String>,
    pub experts: Option<ExpertNames>,
    /// Whether `transformers` reads the experts only as a layer's two fused tensors.
    pub fused_experts: bool,
    pub rope_keys: RopeKeys,
}

/// What checkpoints call the parts of a layer of experts, where `transformers` has other names in memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpertNames {
    /// What holds the router and the experts: in memory, then in checkpoints.
    pub block: [String; 2],
    /// For `gate_proj`, `up_proj` and `down_proj`.
    pub layers: [String; 3],
}

/// How `transformers` 4 spelled the settings that version 5 has in `rope_parameters`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum RopeKeys {
    #[default]
    Usual,
    /// With these for `rope_theta` and `partial_rotary_factor`.
    Renamed([String; 2]),
    /// The two do not correspond key for key, so an export keeps the config's own.
    Unrelated,
}

impl Dialect {
    /// What checkpoints call a tensor. Loading looks for this name, and exports and merges write it.
    pub fn stored_name(&self, tensor: &str) -> String {
        self.rename(tensor, [0, 1])
    }

    /// The inverse of [`Self::stored_name`].
    pub fn name_in_memory(&self, stored_name: &str) -> String {
        self.rename(stored_name, [1, 0])
    }

    fn rename(&self, name: &str, [from, to]: [usize; 2]) -> String {
        let pair = self.renamed.iter().find(|pair| lies_in(name, &pair[from]));
        pair.map_or_else(|| name.to_owned(), |pair| name.replacen(&pair[from], &pair[to], 1))
    }

    /// A tensor's name with its end as checkpoints have it, or as it is `in_memory`.
    pub fn with_end(&self, name: &str, in_memory: bool) -> String {
        let [from, to] = if in_memory { [1, 0] } else { [0, 1] };
        let renamed = |pair: &[String; 2]| Some(format!("{}{}", name.strip_suffix(&pair[from])?, pair[to]));
        self.renamed_ends.iter().find_map(renamed).unwrap_or_else(|| name.to_owned())
    }

    pub fn transposes(&self, tensor: &str) -> bool {
        self.transposed.iter().any(|end| has_ending(tensor, end))
    }

    pub fn ignores(&self, tensor: &str) -> bool {
        self.ignored.iter().any(|end| has_ending(tensor, end))
    }

    pub fn never_calls(&self, stored_name: &str) -> bool {
        self.uncalled.iter().any(|module| lies_in(&self.name_in_memory(stored_name), module))
    }
}

fn lies_in(name: &str, module: &str) -> bool {
    name.strip_prefix(module).is_some_and(|rest| rest.starts_with('.'))
}

/// Whether `end` is the whole of a dotted name, or all of it after a dot.
pub fn has_ending(name: &str, end: &str) -> bool {
    name.strip_suffix(end).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}
