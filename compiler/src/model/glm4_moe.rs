//! GLM-4.5: DeepSeek-V3's experts, with grouped queries and a rope on half of each head.

use ftc_ir::Result;

use super::blocks::{Decoder, GatedMlp, SelfAttention};
use super::{Architecture, Config, Rotary, deepseek_v3};

const DEFAULTS: &str = r#"{
    "vocab_size": 151552, "hidden_size": 4096, "intermediate_size": 10944, "moe_intermediate_size": 1408,
    "num_hidden_layers": 46, "num_attention_heads": 96, "num_key_value_heads": 8, "n_shared_experts": 1,
    "n_routed_experts": 128, "routed_scaling_factor": 1, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 8,
    "first_k_dense_replace": 1, "norm_topk_prob": true, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5
}"#;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS);
    let mut decoder = Decoder::read(config, ["Glm4MoeForCausalLM", "Glm4MoeModel", "Glm4MoeRMSNorm"])?;
    let attention = SelfAttention::read(config, "Glm4MoeAttention")?;
    let rotary = Some(Rotary::partial(config, attention.head_size, ["rope_theta", "partial_rotary_factor"])?);
    let attention = SelfAttention { rotary, qkv_bias: config.is_on("attention_bias")?, ..attention };
    let attention = if config.is_on("use_qk_norm")? { attention.with_head_norms(&decoder) } else { attention };
    let mlp = GatedMlp::read(config, "Glm4MoeMLP")?;
    let experts = deepseek_v3::steered(config, mlp, ["Glm4MoeMoE", "Glm4MoeTopkRouter", "Glm4MoeExperts"])?;
    deepseek_v3::add_layers(config, &mut decoder, "Glm4MoeDecoderLayer", attention, mlp, experts)?;
    Ok(decoder.finish("glm4_moe"))
}
