//! The parts that families are put together from. Names and classes are those of `transformers`.

mod attention;
mod decoder;
mod mlp;

use ftc_ir::graph::Value;

pub(super) use attention::SelfAttention;
pub(super) use decoder::Decoder;
pub(super) use mlp::GatedMlp;

use crate::passes::lower::Builder;

/// One branch of a layer: a mixer of tokens or a feed-forward network. Its result is as wide as `x`.
pub(super) trait Branch {
    fn build(&self, b: &mut Builder, x: Value) -> Value;
}
