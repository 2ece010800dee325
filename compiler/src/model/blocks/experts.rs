//! A mixture of experts: a router, and gated MLPs of which each token passes through a few.

use ftc_ir::Result;
use ftc_ir::graph::Value;
use ftc_ir::op::{ExpertGroups, Layout, Product, RouterTopK, Scoring};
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
        Ok(Self { experts, k, scoring: Scoring::Softmax, groups: None, renormalize, balance })
    }

    /// DeepSeek-V3's: a sigmoid, limited to the best groups. [`Experts::steered`] gives it its bias.
    pub fn steered(config: &Config) -> Result<Self> {
        let router = Self::read(config, "n_routed_experts", config.is_on("norm_topk_prob")?)?;
        Self { scoring: Scoring::Sigmoid { eps: 1e-20.into() }, ..router }.in_groups(config)
    }

    /// Limits the choice to the best `topk_group` of `n_group` groups.
    pub fn in_groups(self, config: &Config) -> Result<Self> {
        let count = config.width("n_group")?;
        let kept = config.needed("topk_group", |key| config.size(key, count))?;
        if kept == count {
            return Ok(self);
        }
        let (groups, Self { experts, k, .. }) =
            (ExpertGroups { count: config.limited("n_group", ExpertGroups::MOST)?, kept }, self);
        let fault = format!("a token cannot choose {k} of {experts} experts within {kept} of {count} equal groups");
        config.require(groups.fit(experts, k, self.scoring), fault)?;
        Ok(Self { groups: Some(groups), ..self })
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Experts {
    pub router_name: &'static str,
    /// Of the whole block, of its router and of its experts.
    pub classes: [&'static str; 3],
    /// What each expert is like. Its name is the whole block's.
    pub mlp: GatedMlp,
    pub router: Router,
    /// The buffer that steers a sigmoid router's choice.
    pub bias: Option<&'static str>,
    /// On the result.
    pub factor: f64,
}

impl Experts {
    /// Experts that are each like `mlp`, and stand in its place, behind a router called `gate`.
    pub const fn new(mlp: GatedMlp, classes: [&'static str; 3], router: Router) -> Self {
        Self { router_name: "gate", classes, mlp, router, bias: None, factor: 1.0 }
    }

    /// With the router, bias and factor of DeepSeek-V3.
    pub fn steered(config: &Config, mlp: GatedMlp, classes: [&'static str; 3]) -> Result<Self> {
        let (bias, factor) = (Some("gate.e_score_correction_bias"), config.factor("routed_scaling_factor")?);
        Ok(Self { bias, factor, ..Self::new(mlp, classes, Router::steered(config)?) })
    }
}

impl Branch for Experts {
    fn build(&self, b: &mut dyn Builder, x: Value) -> Value {
        self.build_with(b, x, |b, name, rows| self.mlp.build_in(b, name, rows))
    }
}

impl Experts {
    /// With experts that `build` makes, given their module's name.
    pub fn build_with(
        &self,
        b: &mut dyn Builder,
        x: Value,
        build: impl Fn(&mut dyn Builder, &str, Value) -> Value,
    ) -> Value {
        let ([block, router, experts], count) = (self.classes, self.router.experts);
        let within = |part: &str| format!("{}.{part}", self.mlp.name);
        b.module(self.mlp.name, block);
        b.module(&within("experts"), experts);
        let router_name = &within(self.router_name);
        b.module(router_name, router);
        let weight = b.weight(router_name, "weight", &[count, x.ty.cols]);
        // Rounded logits would often tie, and so favour the lower experts.
        let mut scores = vec![b.emit(router_name, Product { wide: true, ..Product::plain(Layout::Nt) }, &[x, weight])];
        if self.router.scoring.is_sigmoid() {
            scores.push(match self.bias {
                Some(bias) => b.buffer(&within(bias), &[count]),
                None => b.zeros(count),
            });
        }
        let expert = within(&format!("experts.{}", Parameter::EVERY_EXPERT));
        let combined = b.routed(self.router, &scores, x, &|b, rows| build(b, &expert, rows));
        b.scaled(&within("scaled"), combined, self.factor)
    }
}
