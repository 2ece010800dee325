//! Qwen3-Next: Qwen 3.5 with the DeltaNet's input layers fused, and experts in some or all layers.

use ftc_ir::Result;

use super::blocks::GatedMlp;
use super::qwen3_5::Parts;
use super::{Architecture, Config, Router, qwen2_moe, qwen3_moe};

const DEFAULTS: &str = r#"{
    "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 48,
    "num_key_value_heads": 2, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_experts": 512,
    "num_experts_per_tok": 10, "norm_topk_prob": true
}"#;
const LAYER: &str = "Qwen3NextDecoderLayer";

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS);
    let classes = ["Qwen3NextForCausalLM", "Qwen3NextModel", "Qwen3NextRMSNorm"];
    let mut parts =
        Parts::read(config, classes, ["Qwen3NextAttention", "Qwen3NextGatedDeltaNet", "Qwen3NextRMSNormGated"])?;
    parts.delta_net.fused = true;
    let mlp = GatedMlp::read(config, "Qwen3NextMLP")?;
    let router = Router::read(config, "num_experts", config.is_on("norm_topk_prob")?)?;
    let mixture = qwen2_moe::mixture(
        config,
        mlp,
        ["Qwen3NextSparseMoeBlock", "Qwen3NextTopKRouter", "Qwen3NextExperts"],
        router,
    )?;
    for (layer, sparse) in qwen3_moe::sparse_layers(config, parts.decoder.depth)?.into_iter().enumerate() {
        if sparse { parts.layer(layer, LAYER, mixture) } else { parts.layer(layer, LAYER, mlp) }
    }
    Ok(parts.decoder.finish("qwen3_next"))
}
