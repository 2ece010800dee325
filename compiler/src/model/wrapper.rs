//! Multimodal models, of which only the language model is described. Its names are those that it has in the whole.

use ftc_ir::Result;
use ftc_ir::dialect::Dialect;

use super::Config;
use super::blocks::HEAD;

pub(super) const TEXT_CONFIG: &str = "text_config";
pub(super) const LANGUAGE_MODEL: &str = "model.language_model";
const TIED: &str = "tie_word_embeddings";

#[derive(Debug)]
pub(crate) struct Wrapper {
    pub model_type: &'static str,
    /// Of the whole model, and of the model without its head.
    pub classes: [&'static str; 2],
    /// The families that its language model may have, the default first.
    families: &'static [&'static str],
    /// Whether checkpoints hold a whole causal model under `language_model`, as LLaVA's do.
    nests_head: bool,
    /// Whether its head is tied if the config does not say.
    tied: bool,
}

pub(super) const WRAPPERS: &[Wrapper] = &[
    Wrapper {
        model_type: "gemma3",
        classes: ["Gemma3ForConditionalGeneration", "Gemma3Model"],
        families: &["gemma3_text"],
        nests_head: true,
        tied: true,
    },
    Wrapper {
        model_type: "gemma4",
        classes: ["Gemma4ForConditionalGeneration", "Gemma4Model"],
        families: &["gemma4_text"],
        nests_head: false,
        tied: true,
    },
    Wrapper {
        model_type: "gemma4_unified",
        classes: ["Gemma4UnifiedForConditionalGeneration", "Gemma4UnifiedModel"],
        families: &["gemma4_unified_text"],
        nests_head: false,
        tied: true,
    },
    Wrapper {
        model_type: "mistral3",
        classes: ["Mistral3ForConditionalGeneration", "Mistral3Model"],
        families: &["mistral", "ministral", "ministral3"],
        nests_head: true,
        tied: true,
    },
    Wrapper {
        model_type: "qwen3_5",
        classes: ["Qwen3_5ForConditionalGeneration", "Qwen3_5Model"],
        families: &["qwen3_5_text"],
        nests_head: false,
        tied: false,
    },
    Wrapper {
        model_type: "qwen3_5_moe",
        classes: ["Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeModel"],
        families: &["qwen3_5_moe_text"],
        nests_head: false,
        tied: false,
    },
];

impl Wrapper {
    pub(super) fn of(config: &Config) -> Result<Option<&'static Self>> {
        let model_type = config.text("model_type")?;
        Ok(WRAPPERS.iter().find(|wrapper| Some(wrapper.model_type) == model_type))
    }

    /// The config of the language model, whose head is tied or not as the whole model's config says.
    pub(super) fn language_model(&'static self, config: &Config) -> Result<Config> {
        let text = config.needed(TEXT_CONFIG, |key| config.table(key))?;
        let family = text.text("model_type")?.unwrap_or(self.families[0]);
        config.refuse(!self.families.contains(&family), &format!("a `{}` around a `{family}`", self.model_type))?;
        let tied = config.flag(TIED)?.unwrap_or(self.tied);
        let mut text = text.with("model_type", family).with(TIED, tied);
        text.wrapper = Some(self);
        Ok(text)
    }

    pub(super) fn dialect(&self) -> Dialect {
        let renamed = [[LANGUAGE_MODEL, "language_model.model"], [HEAD, "language_model.lm_head"]];
        let renamed = renamed.into_iter().filter(|_| self.nests_head).map(|names| names.map(str::to_owned));
        Dialect { renamed: renamed.collect(), language_model: Some(LANGUAGE_MODEL.to_owned()), ..Dialect::default() }
    }
}

impl Config {
    /// The config with its head untied, if it leaves that to the weights and they hold a head.
    ///
    /// Mistral Small 3.1 has a head of its own, though its wrapper's default is to tie it. `transformers` trusts the files.
    pub fn with_stored_head(self, holds: impl FnOnce(&str) -> Result<bool>) -> Result<Self> {
        let wrapper = Wrapper::of(&self)?.filter(|wrapper| wrapper.model_type == "mistral3" && !self.has(TIED));
        let head = wrapper.map(|wrapper| wrapper.dialect().stored_name(&format!("{HEAD}.weight")));
        Ok(if head.map_or(Ok(false), |head| holds(&head))? { self.with(TIED, false) } else { self })
    }
}
