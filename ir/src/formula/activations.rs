//! Activation functions. An entry here is all that a new one needs: the op suite tests each on every back end.

use std::f64::consts::PI;

use super::{Expr, Formula};

#[derive(Clone, Copy, Debug)]
pub struct Activation {
    pub name: &'static str,
    /// What a `config.json` may call it.
    pub config_names: &'static [&'static str],
    pub apply: for<'a> fn(Expr<'a>) -> Expr<'a>,
}

pub const ACTIVATIONS: &[Activation] = &[
    Activation { name: "gelu", config_names: &["gelu", "gelu_python"], apply: |x| x * x.normal_cdf() },
    Activation {
        name: "gelu_tanh",
        config_names: &["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"],
        apply: gelu_tanh,
    },
    Activation { name: "relu", config_names: &["relu"], apply: |x| x.relu() },
    Activation { name: "relu2", config_names: &["relu2"], apply: |x| x.relu().square() },
    SILU,
];

pub const SILU: Activation = Activation { name: "silu", config_names: &["silu", "swish"], apply: |x| x * x.sigmoid() };

/// `(1 + tanh(z)) / 2` is `σ(2z)`. It is 0 or 1 long before the limit, which keeps an infinite slope from multiplying 0.
fn gelu_tanh(x: Expr<'_>) -> Expr<'_> {
    let scale = 2.0 * (2.0 / PI).sqrt();
    x * (x * (scale + scale * 0.044_715 * x.square().at_most(256.0))).sigmoid()
}

impl Activation {
    pub fn formula(self) -> Formula {
        Formula::new(self.name, |[x]| [(self.apply)(x)])
    }

    /// `f(gate) · up`. With SiLU that is SwiGLU.
    pub fn gated(self) -> Formula {
        Formula::new(format!("gated_{}", self.name), |[gate, up]| [(self.apply)(gate) * up])
    }
}
