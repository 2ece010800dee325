//! gpt-oss: attention with sinks, and experts that have biases and a clamped gate.

use ftc_ir::Result;
use ftc_ir::dialect::{ExpertNames, RopeKeys};
use ftc_ir::formula::Formula;
use ftc_ir::graph::Value;
use ftc_ir::op::{Layout, Product};
use ftc_ir::plan::Parameter;

use super::blocks::{Branch, Decoder, SelfAttention};
use super::{Architecture, Builder, Config, Linear, Router};

const DEFAULTS: &str = r#"{
    "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36, "head_dim": 64,
    "num_attention_heads": 64, "num_key_value_heads": 8, "sliding_window": 128, "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5, "rope_theta": 150000, "num_local_experts": 128, "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702, "swiglu_limit": 7.0, "attention_bias": true
}"#;
const DEFAULT_ROPE: &str =
    r#"{"rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096}"#;

const GATE_UP: &str = "gate_up_proj";
const DOWN: &str = "down_proj";

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let has_rope = config.has("rope_parameters") || config.has("rope_scaling");
    let config = if has_rope { config.clone() } else { config.or("rope_parameters", DEFAULT_ROPE) };
    let config = &config.with_defaults(DEFAULTS).with_synonyms(&[("num_experts", "num_local_experts")]);
    let mut decoder = Decoder::read(config, ["GptOssForCausalLM", "GptOssModel", "GptOssRMSNorm"])?;
    let attention = SelfAttention::read(config, "GptOssAttention")?.biased(config.is_on("attention_bias")?);
    let attention = SelfAttention { sinks: true, ..attention.rotated(config)? };
    let experts = ClampedExperts {
        // The softmax of the `k` largest logits is the whole softmax, renormalized over those.
        router: Router::read(config, "num_experts", true)?,
        inner: config.width("intermediate_size")?,
        alpha: config.factor("swiglu_alpha")?,
        limit: config.factor("swiglu_limit")?,
    };
    for window in config.windows(decoder.depth, |layer| layer % 2 == 0)? {
        decoder.layer("GptOssDecoderLayer", attention.windowed(window), experts);
    }
    let dialect = &mut decoder.dialect;
    let (block, layers) = (["mlp"; 2].map(str::to_owned), [GATE_UP, GATE_UP, DOWN].map(str::to_owned));
    (dialect.experts, dialect.fused_experts) = (Some(ExpertNames { block, layers }), true);
    dialect.transposed = [GATE_UP, DOWN].map(|layer| format!("{layer}.weight")).into();
    if !has_rope {
        // Spelt as a table, a lone `rope_theta` would turn the default scaling off.
        dialect.rope_keys = RopeKeys::Unrelated;
    }
    Ok(Architecture { adapts_experts: false, ..decoder.finish("gpt_oss") })
}

#[derive(Clone, Copy, Debug)]
struct ClampedExperts {
    router: Router,
    inner: usize,
    /// The slope of the gate's sigmoid.
    alpha: f64,
    limit: f64,
}

impl ClampedExperts {
    fn expert(self, b: &mut dyn Builder, x: Value) -> Value {
        let Self { inner, alpha, limit, .. } = self;
        let within = |part: &str| format!("mlp.experts.{}.{part}", Parameter::EVERY_EXPERT);
        let both = b.project(Linear::Transposed, &within(GATE_UP), x, 2 * inner, true);
        let alternate_columns = b.split(["gate", "up"].map(within), both, [1; 2]);
        let clamped = Formula::new("clamped_swiglu", |[gate, up]| {
            let (gate, up) = (gate.at_most(limit), -(-up.at_most(limit)).at_most(limit));
            [gate * (alpha * gate).sigmoid() * (up + 1.0)]
        });
        let gated = b.emit(&within("gated"), clamped, &alternate_columns);
        b.project(Linear::Transposed, &within(DOWN), gated, x.ty.cols, true)
    }
}

impl Branch for ClampedExperts {
    fn build(&self, b: &mut dyn Builder, x: Value) -> Value {
        const ROUTER: &str = "mlp.router";
        b.module("mlp", "GptOssMLP");
        b.module(ROUTER, "GptOssTopKRouter");
        b.module("mlp.experts", "GptOssExperts");
        let weight = b.weight(ROUTER, "weight", &[self.router.experts, x.ty.cols]);
        let bias = b.weight(ROUTER, "bias", &[self.router.experts]);
        // Rounded logits would often tie, and so favour the lower experts.
        let logits =
            b.emit(ROUTER, Product { wide: true, bias: true, ..Product::plain(Layout::Nt) }, &[bias, x, weight]);
        b.routed(self.router, &[logits], x, &|b, rows| self.expert(b, rows))
    }
}
