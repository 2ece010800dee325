//! Model families. A family reads a config and describes its blocks; it knows nothing of precision, adapters,
//! sharding or back ends.

mod blocks;
mod builder;
mod config;
mod gpt2;
mod gpt_neo;
mod gpt_neox;
mod gptj;
mod jamba;
mod llama;
mod mistral;
mod mixtral;
mod opt;
mod quantization;
mod qwen2;
mod qwen3;
mod qwen3_moe;
mod rotary;

use std::rc::Rc;

use ftc_ir::dialect::Dialect;
use ftc_ir::graph::Value;
use ftc_ir::{Result, nearest};

pub(crate) use builder::{Builder, Expert, Linear, Router};
pub use config::Config;
use rotary::Rotary;

type Family = fn(&Config) -> Result<Architecture>;

/// By `model_type`.
pub(crate) const FAMILIES: &[(&str, Family)] = &[
    ("gpt2", gpt2::describe),
    ("gpt_neo", gpt_neo::describe),
    ("gpt_neox", gpt_neox::describe),
    ("gptj", gptj::describe),
    ("jamba", jamba::describe),
    ("llama", llama::describe),
    ("mistral", mistral::describe),
    ("mixtral", mixtral::describe),
    ("opt", opt::describe),
    ("qwen2", qwen2::describe),
    ("qwen3", qwen3::describe),
    ("qwen3_moe", qwen3_moe::describe),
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
    /// Modules that have another name in checkpoints, each with that name.
    pub renamed: Vec<(&'static str, &'static str)>,
    pub dialect: Dialect,
}

/// Returns the block's result.
type Build = dyn Fn(&mut dyn Builder) -> Value;

pub(crate) struct BlockDefinition {
    /// Blocks of one kind share their code if their graphs are the same.
    pub kind: &'static str,
    /// The module that the block's names are relative to; empty for the model itself.
    pub module: String,
    pub build: Rc<Build>,
}

impl BlockDefinition {
    fn new(kind: &'static str, module: impl Into<String>, build: impl Fn(&mut dyn Builder) -> Value + 'static) -> Self {
        Self { kind, module: module.into(), build: Rc::new(build) }
    }
}

impl Architecture {
    pub fn read(config: &Config) -> Result<Self> {
        let names: Vec<_> = FAMILIES.iter().map(|(name, _)| *name).collect();
        let supported = format!("choose a model whose `model_type` is one of: {}", names.join(", "));
        let Some(model_type) = config.text("model_type")? else {
            return Err(config.fault("the config has no `model_type`", supported));
        };
        let Some((_, describe)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
            let hint = nearest(model_type, names).map(|name| format!("did you mean `{name}`? If not, "));
            let cause = format!("ftc does not know the architecture `{model_type}`");
            return Err(config.fault(cause, hint.unwrap_or_default() + &supported));
        };
        config.refuse(config.flag("is_causal")? == Some(false), "a model whose `is_causal` is false")?;
        describe(config)
    }
}
