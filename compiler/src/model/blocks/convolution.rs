//! Short causal convolutions, in which each channel has its own filter.

use ftc_ir::Result;
use ftc_ir::formula::activations::SILU;
use ftc_ir::graph::Value;
use ftc_ir::op::Convolve;
use ftc_ir::plan::Port;

use super::Branch;
use crate::model::{Builder, Config};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Convolution {
    taps: usize,
    op: Convolve,
}

impl Convolution {
    /// The keys are those of its length and of whether it has a bias.
    pub fn read(config: &Config, [taps, bias]: [&str; 2], silu: bool) -> Result<Self> {
        Ok(Self { taps: config.limited(taps, Convolve::MAX_TAPS)?, op: Convolve { bias: config.is_on(bias)?, silu } })
    }

    /// One with SiLU. The last key names the activation, and the one before it may be empty, for no bias.
    pub fn activated(config: &Config, [taps, bias, activation]: [&str; 3]) -> Result<Self> {
        let activation = config.text(activation)?.unwrap_or(SILU.name);
        config.refuse(!SILU.config_names.contains(&activation), &format!("a convolution with `{activation}`"))?;
        Self::read(config, [taps, bias], true)
    }

    pub fn build(self, b: &mut dyn Builder, name: &str, x: Value) -> Value {
        b.module(name, "Conv1d");
        let weight = b.weight(name, "weight", &[x.ty.cols, 1, self.taps]);
        let mut operands = vec![x, b.port(Port::Positions), weight];
        operands.extend(self.op.bias.then(|| b.weight(name, "bias", &[x.ty.cols])));
        b.emit(name, self.op, &operands)
    }
}

/// LFM2's mixer: a convolution with a gate before it and another after. Its layers have biases if that has one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GatedConvolution {
    pub class: &'static str,
    pub convolution: Convolution,
}

impl Branch for GatedConvolution {
    fn build(&self, b: &mut dyn Builder, input: Value) -> Value {
        let (width, bias, within) = (input.ty.cols, self.convolution.op.bias, |part: &str| format!("conv.{part}"));
        b.module("conv", self.class);
        let all = b.linear(&within("in_proj"), input, 3 * width, bias);
        let [before, after, x] = b.split(["b", "c", "x"].map(within), all, [width; 3]);
        let x = b.product_of(&within("gated_input"), [before, x]);
        let x = self.convolution.build(b, &within("conv"), x);
        let x = b.product_of(&within("gated"), [after, x]);
        b.linear(&within("out_proj"), x, width, bias)
    }
}
