//! Gemma 4's experts, which run beside the MLP, each behind its own norms.

use ftc_ir::graph::Value;
use ftc_ir::op::{Cast, Map, Scoring};
use ftc_ir::plan::Parameter;
use ftc_ir::{DType, Result};

use crate::model::blocks::{Branch, Decoder, GatedMlp, Norm, Step, Wiring};
use crate::model::{Builder, Config, Linear, Router};

#[derive(Clone, Copy, Debug)]
pub(super) struct Mixture {
    norm: Norm,
    router: Router,
    expert: GatedMlp,
}

impl Mixture {
    pub fn read(config: &Config, decoder: &Decoder, mlp: GatedMlp) -> Result<Self> {
        // `transformers` has no balancing loss for this family.
        let config =
            &config.with("output_router_logits", false).with_synonyms(&[("num_experts_per_tok", "top_k_experts")]);
        let router = Router { scoring: Scoring::ScaledSoftmax, ..Router::read(config, "num_experts", true)? };
        Ok(Self {
            norm: decoder.norm(),
            router,
            expert: GatedMlp { inner: config.width("moe_intermediate_size")?, ..mlp },
        })
    }

    /// The step in which `mlp` would otherwise stand alone, with this `wiring`.
    pub fn beside(self, mlp: GatedMlp, wiring: Wiring) -> Step {
        Step::add("output", Wiring { before: None, ..wiring }, move |b: &mut dyn Builder, x: Value| {
            let normed = wiring.before.map_or(x, |name| self.norm.build(b, name, x));
            let dense = mlp.build(b, normed);
            let dense = self.norm.build(b, "post_feedforward_layernorm_1", dense);

            let scores = self.scores(b, x);
            b.module("experts", "Gemma4TextExperts");
            let normed = self.norm.build(b, "pre_feedforward_layernorm_2", x);
            let expert = format!("experts.{}", Parameter::EVERY_EXPERT);
            let routed = b.routed(self.router, &scores, normed, &|b, rows| self.expert.build_in(b, &expert, rows));
            let routed = self.norm.build(b, "post_feedforward_layernorm_2", routed);
            b.emit("mixed", Map::add(), &[dense, routed])
        })
    }

    /// The logits, and each expert's gain.
    fn scores(self, b: &mut dyn Builder, x: Value) -> [Value; 2] {
        let (width, experts) = (x.ty.cols, self.router.experts);
        b.module("router", "Gemma4TextRouter");
        let scale = b.weight("router", "scale", &[width]);
        let normed = b.emit("router.norm", self.norm.op, &[x, scale]);
        let logits = b.project(Linear::Gate, "router.proj", normed, experts, false);
        let logits = b.scaled("router.logits", logits, (width as f64).sqrt().recip());
        // The router takes f32, and a pass can read a weight that trains only in the compute type.
        let gains = b.weight("router", "per_expert_scale", &[experts]);
        [logits, b.emit("router.gains", Cast(DType::F32), &[gains])]
    }
}
