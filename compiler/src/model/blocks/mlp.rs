//! Feed-forward networks.

use ftc_ir::Result;
use ftc_ir::formula::activations::{ACTIVATIONS, Activation, SILU};
use ftc_ir::graph::Value;

use super::Branch;
use crate::model::{Builder, Config, Linear};

/// `down(silu(gate(x)) · up(x))`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GatedMlp {
    pub name: &'static str,
    pub class: &'static str,
    pub inner: usize,
    pub bias: bool,
}

impl GatedMlp {
    pub const LAYERS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

    pub fn read(config: &Config, class: &'static str) -> Result<Self> {
        if let Some(activation) = config.text("hidden_act")?.filter(|name| !SILU.config_names.contains(name)) {
            let cause = format!("ftc has no gated MLP with the activation `{activation}`");
            return Err(config.fault(cause, "use a model whose `hidden_act` is `silu`"));
        }
        Ok(Self { name: "mlp", class, inner: config.width("intermediate_size")?, bias: false })
    }

    /// The gate, up and down layers, under these names in the module `name`.
    pub fn layers(
        b: &mut dyn Builder,
        name: &str,
        [gate, up, down]: [&str; 3],
        x: Value,
        inner: usize,
        bias: bool,
    ) -> Value {
        let within = |part: &str| format!("{name}.{part}");
        let [gate, up] = [gate, up].map(|part| b.linear(&within(part), x, inner, bias));
        let gated = b.emit(&within("gated"), SILU.gated(), &[gate, up]);
        b.linear(&within(down), gated, x.ty.cols, bias)
    }
}

impl Branch for GatedMlp {
    fn build(&self, b: &mut dyn Builder, x: Value) -> Value {
        b.module(self.name, self.class);
        Self::layers(b, self.name, Self::LAYERS, x, self.inner, self.bias)
    }
}

/// `down(f(up(x)))`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mlp {
    /// That of the module `mlp`, if the two layers lie in one.
    pub class: Option<&'static str>,
    pub linear: Linear,
    pub names: [&'static str; 2],
    pub inner: usize,
    pub bias: bool,
    pub activation: Activation,
}

impl Mlp {
    /// With biases. The keys are those of the inner width, which is otherwise four times the model's, and of `f`.
    pub fn read(
        config: &Config,
        class: Option<&'static str>,
        names: [&'static str; 2],
        keys: [&str; 2],
    ) -> Result<Self> {
        let inner = config.size(keys[0], Config::MAX_WIDTH)?.unwrap_or(4 * config.width("hidden_size")?);
        let name = config.needed(keys[1], |key| config.text(key))?;
        let Some(&activation) = ACTIVATIONS.iter().find(|known| known.config_names.contains(&name)) else {
            let names = Vec::from_iter(ACTIVATIONS.iter().map(|known| known.config_names)).concat().join(", ");
            let remedy = format!("use a model whose `{}` is one of: {names}", keys[1]);
            return Err(config.fault(format!("ftc does not have the activation `{name}`"), remedy));
        };
        Ok(Self { class, linear: Linear::Plain, names, inner, bias: true, activation })
    }
}

impl Branch for Mlp {
    fn build(&self, b: &mut dyn Builder, x: Value) -> Value {
        if let Some(class) = self.class {
            b.module("mlp", class);
        }
        let [up, down] = self.names;
        let inner = b.project(self.linear, up, x, self.inner, self.bias);
        let activated = b.emit(&format!("{up}.{}", self.activation.name), self.activation.formula(), &[inner]);
        b.project(self.linear, down, activated, x.ty.cols, self.bias)
    }
}
