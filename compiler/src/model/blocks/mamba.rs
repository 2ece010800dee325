//! Mamba's mixer: a causal convolution, then a selective scan, behind a gate.

use ftc_ir::Result;
use ftc_ir::formula::activations::SILU;
use ftc_ir::graph::Value;
use ftc_ir::op::Scan;
use ftc_ir::plan::Port;

use super::{Branch, Convolution, Decoder, Norm};
use crate::model::{Builder, Config, Linear};

const NAME: &str = "mamba";

/// Jamba's form of it, which normalizes what steers the scan.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mamba {
    class: &'static str,
    norm: Norm,
    channels: usize,
    states: usize,
    convolution: Convolution,
    /// The width from which each channel's step is projected.
    step_rank: usize,
    projection_bias: bool,
}

impl Mamba {
    pub fn read(config: &Config, class: &'static str, decoder: &Decoder) -> Result<Self> {
        let automatic = matches!(config.text("mamba_dt_rank"), Ok(Some("auto")));
        Ok(Self {
            class,
            norm: decoder.norm(),
            channels: decoder.width * config.limited("mamba_expand", Config::MAX_WIDTH / decoder.width)?,
            states: config.limited("mamba_d_state", Scan::MAX_STATES)?,
            convolution: Convolution::read(config, ["mamba_d_conv", "mamba_conv_bias"], true)?,
            step_rank: if automatic { decoder.width.div_ceil(16) } else { config.width("mamba_dt_rank")? },
            projection_bias: config.is_on("mamba_proj_bias")?,
        })
    }
}

impl Branch for Mamba {
    fn build(&self, b: &mut dyn Builder, input: Value) -> Value {
        let (Self { channels, states, step_rank, .. }, within) = (*self, |part: &str| format!("{NAME}.{part}"));
        b.module(NAME, self.class);
        let both = b.linear(&within("in_proj"), input, 2 * channels, self.projection_bias);
        let [x, gate] = b.split(["x", "gate"].map(within), both, [channels; 2]);
        let x = self.convolution.build(b, &within("conv1d"), x);

        let names = ["dt", "b", "c"].map(within);
        let steering = b.linear(&within("x_proj"), x, step_rank + 2 * states, false);
        let parts = b.split(names.clone(), steering, [step_rank, states, states]);
        let [dt, into_state, out_of_state] =
            [0, 1, 2].map(|part| self.norm.build(b, &format!("{}_layernorm", names[part]), parts[part]));
        let dt = b.project(Linear::Bypassed, &within("dt_proj"), dt, channels, true);

        let decays = b.weight(NAME, "A_log", &[channels, states]);
        let (positions, skip) = (b.port(Port::Positions), b.weight(NAME, "D", &[channels]));
        let scanned = b.emit(&within("scanned"), Scan, &[x, dt, into_state, out_of_state, positions, decays, skip]);
        let gated = b.emit(&within("gated"), SILU.gated(), &[gate, scanned]);
        b.linear(&within("out_proj"), gated, input.ty.cols, self.projection_bias)
    }
}
