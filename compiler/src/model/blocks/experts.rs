//! A mixture of experts: a router, and gated MLPs of which each token passes through a few.

use ftc_ir::Result;
use ftc_ir::graph::Value;
use ftc_ir::op::RouterTopK;
use ftc_ir::plan::Parameter;

use super::{Branch, GatedMlp};
use crate::model::{Builder, Config, Router};

impl Router {
    /// `count_key` holds the number of experts.
    pub fn read(config: &Config, count_key: &str, renormalize: bool) -> Result<Self> {
        let experts = config.needed(count_key, |key| config.size(key, RouterTopK::MAX_EXPERTS))?;
        let k = config.needed("num_experts_per_tok", |key| config.size(key, experts))?;
        // `transformers` adds the loss only if asked for the routers' logits.
        let balance = match config.is_on("output_router_logits")? {
            true => config.number("router_aux_loss_coef")?.unwrap_or(0.001),
            false => 0.0,
        };
        config.require((0.0..1e37).contains(&balance), format!("`router_aux_loss_coef` is {balance}"))?;
        Ok(Self { experts, k, renormalize, balance })
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Experts {
    pub name: &'static str,
    pub router_name: &'static str,
    /// Of the whole block, of its router and of its experts.
    pub classes: [&'static str; 3],
    /// Of an expert's gate, up and down layers.
    pub layers: [&'static str; 3],
    pub inner: usize,
    pub router: Router,
}

impl Experts {
    /// Experts that are each like `mlp`, and stand in its place, behind a router called `gate`.
    pub const fn new(mlp: GatedMlp, classes: [&'static str; 3], router: Router) -> Self {
        Self { name: mlp.name, router_name: "gate", classes, layers: GatedMlp::LAYERS, inner: mlp.inner, router }
    }
}

impl Branch for Experts {
    fn build(&self, b: &mut dyn Builder, x: Value) -> Value {
        let ([block, router, experts], name) = (self.classes, self.name);
        b.module(name, block);
        b.module(&format!("{name}.experts"), experts);
        let expert = format!("{name}.experts.{}", Parameter::EVERY_EXPERT);
        let router_name = format!("{name}.{}", self.router_name);
        b.module(&router_name, router);
        b.routed(&router_name, self.router, x, &|b, rows| {
            GatedMlp::layers(b, &expert, self.layers, rows, self.inner, false)
        })
    }
}
