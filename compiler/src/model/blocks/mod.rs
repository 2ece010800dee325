//! The parts that families are put together from. Names and classes are those of `transformers`.

mod attention;
mod decoder;
mod embedding;
mod experts;
mod mamba;
mod mlp;

use ftc_ir::graph::Value;

use super::Builder;

pub(super) use attention::{Qkv, SelfAttention};
pub(super) use decoder::{Decoder, HEAD, Norm, Wiring};
pub(super) use embedding::{Embedding, Narrow, Positions};
pub(super) use experts::Experts;
pub(super) use mamba::Mamba;
pub(super) use mlp::{GatedMlp, Mlp};

/// One branch of a layer: a mixer of tokens or a feed-forward network. Its result is as wide as `x`.
pub(super) trait Branch {
    fn build(&self, b: &mut dyn Builder, x: Value) -> Value;
}
