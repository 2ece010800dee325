//! Model families. A family reads a config and describes its blocks; it knows nothing of precision, adapters,
//! sharding or back ends.

mod blocks;
mod builder;
mod cohere2;
mod config;
mod deepseek_v2;
mod deepseek_v3;
mod falcon_h1;
mod gemma2;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod glm4_moe_lite;
mod gpt2;
mod gpt_neo;
mod gpt_neox;
mod gpt_oss;
mod gptj;
mod granite;
mod granite_hybrid;
mod jamba;
mod lfm2;
mod lfm2_moe;
mod llama;
mod ministral;
mod ministral3;
mod mistral;
mod mixtral;
mod nemotron_h;
mod olmo2;
mod olmo3;
mod opt;
mod phi3;
mod quantization;
mod qwen2;
mod qwen2_moe;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen3_next;
mod rotary;
mod smollm3;
mod wrapper;

use std::rc::Rc;

use ftc_ir::dialect::Dialect;
use ftc_ir::graph::{Name, Value};
use ftc_ir::shape::Shape;
use ftc_ir::{Diagnostic, Result, nearest};

pub(crate) use builder::{Builder, Expert, Linear, Router};
pub use config::Config;
use rotary::Rotary;
use wrapper::{WRAPPERS, Wrapper};

type Family = fn(&Config) -> Result<Architecture>;

/// By `model_type`.
pub(crate) const FAMILIES: &[(&str, Family)] = &[
    ("cohere2", cohere2::describe),
    ("deepseek_v2", deepseek_v2::describe),
    ("deepseek_v3", deepseek_v3::describe),
    ("falcon_h1", falcon_h1::describe),
    ("gemma2", gemma2::describe),
    ("gemma3_text", gemma3::describe),
    ("gemma4_text", gemma4::describe),
    ("gemma4_unified_text", gemma4::unified),
    ("glm4_moe", glm4_moe::describe),
    ("glm4_moe_lite", glm4_moe_lite::describe),
    ("gpt2", gpt2::describe),
    ("gpt_neo", gpt_neo::describe),
    ("gpt_neox", gpt_neox::describe),
    ("gpt_oss", gpt_oss::describe),
    ("gptj", gptj::describe),
    ("granite", granite::describe),
    ("granitemoehybrid", granite_hybrid::describe),
    ("jamba", jamba::describe),
    ("lfm2", lfm2::describe),
    ("lfm2_moe", lfm2_moe::describe),
    ("llama", llama::describe),
    ("ministral", ministral::describe),
    ("ministral3", ministral3::describe),
    ("mistral", mistral::describe),
    ("mixtral", mixtral::describe),
    ("nemotron_h", nemotron_h::describe),
    ("olmo2", olmo2::describe),
    ("olmo3", olmo3::describe),
    ("opt", opt::describe),
    ("phi3", phi3::describe),
    ("qwen2", qwen2::describe),
    ("qwen2_moe", qwen2_moe::describe),
    ("qwen3", qwen3::describe),
    ("qwen3_5_moe_text", qwen3_5_moe::describe),
    ("qwen3_5_text", qwen3_5::describe),
    ("qwen3_moe", qwen3_moe::describe),
    ("qwen3_next", qwen3_next::describe),
    ("smollm3", smollm3::describe),
];

/// A model as a chain of blocks: an embedding, the layers, and a head.
pub(crate) struct Architecture {
    pub family: &'static str,
    /// Of the checkpoint.
    pub vocabulary: usize,
    /// The length of the table of positions, if the model has one.
    pub learned_positions: Option<usize>,
    pub blocks: Vec<BlockDefinition>,
    /// The modules that hold the blocks, with their classes.
    pub containers: Vec<(&'static str, &'static str)>,
    /// Modules that use another's weight, each with that other.
    pub ties: Vec<(&'static str, &'static str)>,
    /// Whether PEFT can load an adapter of its experts.
    pub adapts_experts: bool,
    pub dialect: Dialect,
    pub shape: Shape,
}

/// Returns the block's result.
type Build = dyn Fn(&mut dyn Builder) -> Value;

pub(crate) struct BlockDefinition {
    /// Blocks of one kind share their code if their graphs are the same.
    pub kind: &'static str,
    /// The module that the block's names are relative to; empty for the model itself.
    pub module: String,
    /// A name that it reads, and the name that this stands for. So blocks can each read their own value and be one kind.
    pub alias: Option<[Name; 2]>,
    pub build: Rc<Build>,
}

impl BlockDefinition {
    fn new(kind: &'static str, module: impl Into<String>, build: impl Fn(&mut dyn Builder) -> Value + 'static) -> Self {
        Self { kind, module: module.into(), alias: None, build: Rc::new(build) }
    }
}

impl Architecture {
    pub fn read(config: &Config) -> Result<Self> {
        let text = Wrapper::of(config)?.map(|wrapper| wrapper.language_model(config)).transpose()?;
        let config = text.as_ref().unwrap_or(config);
        let model_type = config.text("model_type")?;
        let Some((family, describe)) = FAMILIES.iter().find(|(name, _)| Some(*name) == model_type) else {
            return Err(unknown(config, model_type));
        };
        config.refuse(config.flag("is_causal")? == Some(false), "a model whose `is_causal` is false")?;
        let is_uneven = config.table("per_layer_config")?.is_some() && !family.starts_with("gemma4");
        config.refuse(is_uneven, "a model of this family with a `per_layer_config`")?;
        let mut architecture = describe(config)?;
        let key = if family.starts_with("gemma") { "hidden_activation" } else { "hidden_act" };
        architecture.shape.activation = config.text(key).ok().flatten().map(str::to_owned);
        Ok(architecture)
    }
}

fn unknown(config: &Config, model_type: Option<&str>) -> Diagnostic {
    let wrappers = WRAPPERS.iter().map(|wrapper| wrapper.model_type);
    let mut names = Vec::from_iter(FAMILIES.iter().map(|(name, _)| *name).chain(wrappers));
    names.sort_unstable();
    let supported = format!("choose a model whose `model_type` is one of: {}", names.join(", "));
    let Some(model_type) = model_type else { return config.fault("the config has no `model_type`", supported) };
    // A relative's name starts alike, as `gemma3n` does. Most other models are nearest to one of two families.
    let shared = |name: &&str| {
        let length = name.bytes().zip(model_type.bytes()).take_while(|(a, b)| a == b).count();
        name[..length].trim_end_matches('_').len()
    };
    let most = names.iter().map(shared).max().filter(|most| *most >= 3);
    let relatives = names.iter().copied().filter(|name| most.is_none_or(|most| shared(name) == most));
    let usual = if config.keys().any(|key| key.ends_with("_experts")) { "mixtral" } else { "llama" };
    let near = nearest(model_type, relatives.clone()).or(most.and(relatives.clone().next())).unwrap_or(usual);
    config.fault(
        format!("ftc does not know the architecture `{model_type}`; the nearest that it has is `{near}`"),
        supported,
    )
}
