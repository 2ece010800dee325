//! Feed-forward networks.

use ftc_ir::Result;
use ftc_ir::formula::activations::{ACTIVATIONS, Activation, SILU};
use ftc_ir::graph::Value;

use super::Branch;
use crate::model::{Builder, Config, Linear};

/// The activation that a key of the config names.
fn activation(config: &Config, key: &str) -> Result<Option<Activation>> {
    let Some(name) = config.text(key)? else { return Ok(None) };
    ACTIVATIONS.iter().find(|known| known.config_names.contains(&name)).map(|known| Some(*known)).ok_or_else(|| {
        let names = Vec::from_iter(ACTIVATIONS.iter().map(|known| known.config_names)).concat().join(", ");
        let remedy = format!("use a model whose `{key}` is one of: {names}");
        config.fault(format!("ftc does not have the activation `{name}`"), remedy)
    })
}

/// `down(f(gate(x)) · up(x))`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GatedMlp {
    pub name: &'static str,
    pub class: &'static str,
    /// Of the gate, up and down layers. If the first two are the same, one layer gives the gate and then the other.
    pub layers: [&'static str; 3],
    pub inner: usize,
    pub bias: bool,
    pub activation: Activation,
}

impl GatedMlp {
    pub fn read(config: &Config, class: &'static str) -> Result<Self> {
        Self::activated_by(config, class, "hidden_act")
    }

    pub fn activated_by(config: &Config, class: &'static str, key: &str) -> Result<Self> {
        let (activation, inner) = (activation(config, key)?.unwrap_or(SILU), config.width("intermediate_size")?);
        Ok(Self { name: "mlp", class, layers: ["gate_proj", "up_proj", "down_proj"], inner, bias: false, activation })
    }

    /// Its layers, in the module `name`.
    pub fn build_in(&self, b: &mut dyn Builder, name: &str, x: Value) -> Value {
        let (Self { layers: [gate, up, down], inner, bias, .. }, within) =
            (*self, |part: &str| format!("{name}.{part}"));
        let operands = if gate == up {
            let both = b.linear(&within(gate), x, 2 * inner, bias);
            b.split(["gate", "up"].map(within), both, [inner; 2])
        } else {
            [gate, up].map(|part| b.linear(&within(part), x, inner, bias))
        };
        let gated = b.emit(&within("gated"), self.activation.gated(), &operands);
        b.linear(&within(down), gated, x.ty.cols, bias)
    }
}

impl Branch for GatedMlp {
    fn build(&self, b: &mut dyn Builder, x: Value) -> Value {
        b.module(self.name, self.class);
        self.build_in(b, self.name, x)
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
        let activation = config.needed(keys[1], |key| activation(config, key))?;
        Ok(Self { class, linear: Linear::Plain, names, inner, bias: true, activation })
    }
}

impl Branch for Mlp {
    fn build(&self, b: &mut dyn Builder, x: Value) -> Value {
        if let Some(class) = self.class {
            b.module("mlp", class);
        }
        self.build_as(b, self.names, x)
    }
}

impl Mlp {
    /// With these names for its layers.
    pub fn build_as(&self, b: &mut dyn Builder, [up, down]: [&str; 2], x: Value) -> Value {
        let inner = b.project(self.linear, up, x, self.inner, self.bias);
        let activated = b.emit(&format!("{up}.{}", self.activation.name), self.activation.formula(), &[inner]);
        b.project(self.linear, down, activated, x.ty.cols, self.bias)
    }
}
