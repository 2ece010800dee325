//! Feed-forward networks.

use ftc_ir::Result;
use ftc_ir::graph::Value;
use ftc_ir::op::{Activation, Pointwise};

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
        if let Some(activation) = config.text("hidden_act")?.filter(|name| !["silu", "swish"].contains(name)) {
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
        let gated = b.silu_gate(&within("gated"), gate, up);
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

/// By their names in `transformers`.
const ACTIVATIONS: [(&str, Activation); 10] = [
    ("gelu", Activation::Gelu),
    ("gelu_python", Activation::Gelu),
    ("gelu_new", Activation::GeluTanh),
    ("gelu_fast", Activation::GeluTanh),
    ("gelu_accurate", Activation::GeluTanh),
    ("gelu_pytorch_tanh", Activation::GeluTanh),
    ("gelu_python_tanh", Activation::GeluTanh),
    ("relu", Activation::Relu),
    ("silu", Activation::Silu),
    ("swish", Activation::Silu),
];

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
        let Some(&(_, activation)) = ACTIVATIONS.iter().find(|(known, _)| *known == name) else {
            let remedy = format!(
                "use a model whose `{}` is one of: {}",
                keys[1],
                ACTIVATIONS.map(|(known, _)| known).join(", ")
            );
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
        let activated = b.emit(&format!("{up}.{}", self.activation), Pointwise::Activate(self.activation), &[inner]);
        b.project(self.linear, down, activated, x.ty.cols, self.bias)
    }
}
