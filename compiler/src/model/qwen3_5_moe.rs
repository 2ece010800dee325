//! Qwen 3.5 with Qwen2-MoE's experts in every layer.

use ftc_ir::Result;

use super::blocks::GatedMlp;
use super::qwen3_5::Parts;
use super::{Architecture, Config, Router, qwen2_moe};

const DEFAULTS: &str = r#"{
    "vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2,
    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_experts": 256, "num_experts_per_tok": 8
}"#;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS);
    let classes = ["Qwen3_5MoeForCausalLM", "Qwen3_5MoeTextModel", "Qwen3_5MoeRMSNorm"];
    let mut parts =
        Parts::read(config, classes, ["Qwen3_5MoeAttention", "Qwen3_5MoeGatedDeltaNet", "Qwen3_5MoeRMSNormGated"])?;
    // As the published multimodal checkpoints have them.
    parts.decoder.dialect.fused_experts = config.wrapper.is_some();
    let mlp =
        GatedMlp::read(&config.with("intermediate_size", config.width("moe_intermediate_size")?), "Qwen3_5MoeMLP")?;
    let classes = ["Qwen3_5MoeSparseMoeBlock", "Qwen3_5MoeTopKRouter", "Qwen3_5MoeExperts"];
    let mixture = qwen2_moe::mixture(config, mlp, classes, Router::read(config, "num_experts", true)?)?;
    (0..parts.decoder.depth).for_each(|layer| parts.layer(layer, "Qwen3_5MoeDecoderLayer", mixture));
    Ok(Architecture { adapts_experts: false, ..parts.decoder.finish("qwen3_5_moe_text") })
}
