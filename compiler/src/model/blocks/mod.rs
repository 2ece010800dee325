//! The parts that families are put together from. Names and classes are those of `transformers`.

mod attention;
mod convolution;
mod decoder;
mod delta_net;
mod embedding;
mod experts;
mod latent;
mod layer;
mod mamba;
mod mamba2;
mod mlp;
mod norm;

use ftc_ir::graph::Value;

use super::Builder;

pub(super) use attention::{QkNorm, Qkv, SelfAttention};
pub(super) use convolution::{Convolution, GatedConvolution};
pub(super) use decoder::{Decoder, HEAD};
pub(super) use delta_net::GatedDeltaNet;
pub(super) use embedding::{Embedding, Narrow, Positions};
pub(super) use experts::Experts;
pub(super) use latent::LatentAttention;
pub(super) use layer::{Residual, Step, Wiring};
pub(super) use mamba::Mamba;
pub(super) use mamba2::Mamba2;
pub(super) use mlp::{GatedMlp, Mlp};
pub(super) use norm::Norm;

/// One branch of a layer: a mixer of tokens or a feed-forward network. Its result is as wide as `x`.
pub(super) trait Branch {
    fn build(&self, b: &mut dyn Builder, x: Value) -> Value;

    fn attention(&self) -> Option<ftc_ir::shape::AttentionShape> {
        None
    }
}

impl<F: Fn(&mut dyn Builder, Value) -> Value> Branch for F {
    fn build(&self, b: &mut dyn Builder, x: Value) -> Value {
        self(b, x)
    }
}
