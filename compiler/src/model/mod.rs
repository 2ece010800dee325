//! Model families. A family reads a config and describes its blocks; it knows nothing of precision, adapters,
//! sharding or back ends.

mod config;
mod llama;
mod rotary;

use std::rc::Rc;

use ftc_ir::graph::Value;
use ftc_ir::{Result, nearest};

pub use config::Config;
pub(crate) use rotary::Rotary;

use crate::passes::lower::Builder;

type Family = fn(&Config) -> Result<Architecture>;

/// By `model_type`.
const FAMILIES: [(&str, Family); 1] = [("llama", llama::describe)];

/// A model as a chain of blocks: an embedding, the layers, and a head.
pub(crate) struct Architecture {
    pub family: &'static str,
    pub vocabulary: usize,
    pub blocks: Vec<BlockDefinition>,
    /// The modules that hold the blocks, with their classes.
    pub containers: Vec<(&'static str, &'static str)>,
    /// Modules that use another's weight, each with that other.
    pub ties: Vec<(&'static str, &'static str)>,
}

pub(crate) struct BlockDefinition {
    /// Blocks of one kind have the same `build`.
    pub kind: &'static str,
    /// The module that the block's names are relative to; empty for the model itself.
    pub module: String,
    /// Returns the block's result.
    pub build: Rc<dyn Fn(&mut Builder) -> Value>,
}

impl Architecture {
    pub fn read(config: &Config) -> Result<Self> {
        let names = FAMILIES.map(|(name, _)| name);
        let supported = format!("choose a model whose `model_type` is one of: {}", names.join(", "));
        let Some(model_type) = config.text("model_type")? else {
            return Err(config.fault("the config has no `model_type`", supported));
        };
        let Some((_, describe)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
            let hint = nearest(model_type, names).map(|name| format!("did you mean `{name}`? If not, "));
            let cause = format!("ftc does not know the architecture `{model_type}`");
            return Err(config.fault(cause, hint.unwrap_or_default() + &supported));
        };
        if config.has("quantization_config") {
            let remedy = "use the unquantized model, and set `quantize: Nf4()` in the spec";
            return Err(config.fault("this version of ftc cannot read a checkpoint that is already quantized", remedy));
        }
        describe(config)
    }
}
