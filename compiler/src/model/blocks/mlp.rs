//! Feed-forward networks.

use ftc_ir::Result;
use ftc_ir::graph::Value;

use super::Branch;
use crate::model::Config;
use crate::passes::lower::Builder;

/// `down(silu(gate(x)) · up(x))`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GatedMlp {
    pub name: &'static str,
    pub class: &'static str,
    pub inner: usize,
    pub bias: bool,
}

impl GatedMlp {
    pub fn read(config: &Config, class: &'static str) -> Result<Self> {
        if let Some(activation) = config.text("hidden_act")?.filter(|name| !["silu", "swish"].contains(name)) {
            let cause = format!("ftc has no gated MLP with the activation `{activation}`");
            return Err(config.fault(cause, "use a model whose `hidden_act` is `silu`"));
        }
        Ok(Self { name: "mlp", class, inner: config.width("intermediate_size")?, bias: false })
    }
}

impl Branch for GatedMlp {
    fn build(&self, b: &mut Builder, x: Value) -> Value {
        let within = |part: &str| format!("{}.{part}", self.name);
        b.container(self.name, self.class);
        let [gate, up] = ["gate_proj", "up_proj"].map(|part| b.linear(&within(part), x, self.inner, self.bias));
        let gated = b.silu_gate(&within("gated"), gate, up);
        b.linear(&within("down_proj"), gated, x.ty.cols, self.bias)
    }
}
