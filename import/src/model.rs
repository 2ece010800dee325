//! What a translation knows of the model.

use ftc_compiler::{Config, Names};
use ftc_ir::dialect::has_ending;
use ftc_ir::python_json;
use serde_json::Value;

use super::Files;
use super::node::Node;

pub(super) struct Model {
    config: Option<Value>,
    /// If ftc can compile the model.
    names: Option<Names>,
    /// Its name and the classes that the config mentions, in lower case, to guess from.
    hints: String,
}

impl Model {
    pub fn find(files: &dyn Files, config: &Node) -> Self {
        let text = |keys: [&str; 2]| keys.iter().find_map(|key| config.peek(key)?.scalar());
        let source = text(["base_model", "model_name_or_path"]).unwrap_or_default();
        let found = files.model_config(source, text(["revision_of_model", "model_revision"]));
        let name = source.trim_end_matches('/').rsplit('/').next();
        let hints = [name, text(["model_type", "type_of_model"])];
        Self {
            names: found.as_ref().and_then(|text| ftc_compiler::names(&Config::parse(text, source).ok()?).ok()),
            config: found.and_then(|text| serde_json::from_str(&python_json::to_standard(&text)).ok()),
            hints: Vec::from_iter(hints.into_iter().flatten()).join(" ").to_lowercase(),
        }
    }

    pub const fn is_known(&self) -> bool {
        self.config.is_some()
    }

    pub fn number(&self, key: &str) -> Option<f64> {
        let config = self.config.as_ref()?;
        config[key].as_f64().or(config["text_config"][key].as_f64())
    }

    pub fn has_experts(&self) -> bool {
        // As in `30B-A3B`: the parameters that a token uses.
        let is_active_size = |word: &str| {
            word.strip_prefix('a')
                .and_then(|rest| rest.strip_suffix('b'))
                .is_some_and(|size| size.parse::<f64>().is_ok())
        };
        match self.config {
            Some(_) => {
                ["num_experts", "num_local_experts", "n_routed_experts"].iter().any(|key| self.number(key) > Some(1.0))
            }
            None => self.is("jamba mixtral moe") || self.hints.split(['-', ' ']).any(is_active_size),
        }
    }

    /// Whether its family, or else its name, has one of these words. Hyphens and underscores do not count.
    pub fn is(&self, words: &str) -> bool {
        let family = self.config.as_ref().and_then(|config| config["model_type"].as_str());
        let family = family.unwrap_or(&self.hints).replace(['-', '_'], "");
        words.split(' ').any(|word| family.contains(word))
    }

    pub fn is_quantized(&self) -> bool {
        self.config.as_ref().is_some_and(|config| config["quantization_config"].is_object())
    }

    /// Whether it is known to have no module of this name.
    pub fn lacks_module(&self, name: &str) -> bool {
        self.names.as_ref().is_some_and(|names| !names.modules.iter().any(|(module, _)| has_ending(module, name)))
    }

    pub fn lacks_class(&self, name: &str) -> bool {
        self.names.as_ref().is_some_and(|names| !names.modules.iter().any(|(_, class)| *class == name))
    }

    pub fn parameters(&self) -> Option<&[String]> {
        self.names.as_ref().map(|names| &names.parameters[..])
    }

    /// What PEFT adapts where a config names nothing.
    pub fn usual_targets(&self) -> &'static [&'static str] {
        match (self.is("gpt2"), self.is("neox pythia")) {
            (true, _) => &["c_attn"],
            (_, true) => &["query_key_value"],
            _ => &["q_proj", "v_proj"],
        }
    }
}
