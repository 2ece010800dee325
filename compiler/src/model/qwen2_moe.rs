//! Qwen2-MoE: Qwen2 with experts, and beside them a shared expert behind a gate.

use ftc_ir::Result;
use ftc_ir::formula::Formula;
use ftc_ir::graph::Value;

use super::blocks::{Branch, Decoder, Experts, GatedMlp, SelfAttention};
use super::{Architecture, Builder, Config, Linear, Router, qwen3_moe};

const DEFAULTS: &str = r#"{
    "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24,
    "num_attention_heads": 16, "num_key_value_heads": 16, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
    "sliding_window": 4096, "max_window_layers": 28, "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632, "num_experts": 60, "num_experts_per_tok": 4, "qkv_bias": true
}"#;
const LAYER: &str = "Qwen2MoeDecoderLayer";

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS);
    let mut decoder = Decoder::read(config, ["Qwen2MoeForCausalLM", "Qwen2MoeModel", "Qwen2MoeRMSNorm"])?;
    let attention = SelfAttention::read(config, "Qwen2MoeAttention")?.rotated(config)?;
    let attention = SelfAttention { qkv_bias: config.is_on("qkv_bias")?, ..attention };
    let (slides, end) = (config.is_on("use_sliding_window")?, config.count("max_window_layers", usize::MAX)?);
    let windows = config.windows(decoder.depth, |layer| slides && layer % 2 == 0 && layer < end)?;
    config.require(slides || windows.iter().all(Option::is_none), "`layer_types` asks for a window, but none is on")?;

    let mlp = GatedMlp::read(config, "Qwen2MoeMLP")?;
    let router = Router::read(config, "num_experts", config.is_on("norm_topk_prob")?)?;
    let classes = ["Qwen2MoeSparseMoeBlock", "Qwen2MoeTopKRouter", "Qwen2MoeExperts"];
    let mixture = mixture(config, mlp, classes, router)?;
    for (window, sparse) in windows.into_iter().zip(qwen3_moe::sparse_layers(config, decoder.depth)?) {
        match sparse {
            true => decoder.layer(LAYER, attention.windowed(window), mixture),
            false => decoder.layer(LAYER, attention.windowed(window), mlp),
        }
    }
    Ok(decoder.finish("qwen2_moe"))
}

/// Routed experts that are like `mlp` but for their width, and a shared one.
pub(super) fn mixture(
    config: &Config,
    mlp: GatedMlp,
    classes: [&'static str; 3],
    router: Router,
) -> Result<impl Branch + Copy + use<>> {
    let experts = Experts::new(GatedMlp { inner: config.width("moe_intermediate_size")?, ..mlp }, classes, router);
    let shared = GatedMlp { name: "mlp.shared_expert", inner: config.width("shared_expert_intermediate_size")?, ..mlp };
    Ok(move |b: &mut dyn Builder, x: Value| {
        let (routed, shared) = (experts.build(b, x), shared.build(b, x));
        let gate = b.project(Linear::Gate, "mlp.shared_expert_gate", x, 1, false);
        let gate = b.repeated("mlp.gates", gate, x.ty.cols);
        let sum = Formula::new("plus_gated", |[routed, gate, shared]| [routed + gate.sigmoid() * shared]);
        b.emit("mlp", sum, &[routed, gate, shared])
    })
}
