//! GLM-4.7-Flash: DeepSeek-V3 with a list that says which layers have experts.

use ftc_ir::Result;

use super::blocks::{Decoder, GatedMlp, LatentAttention};
use super::{Architecture, Config, deepseek_v3};

const DEFAULTS: &str = r#"{
    "vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240, "moe_intermediate_size": 1536,
    "num_hidden_layers": 47, "num_attention_heads": 20, "n_shared_experts": 1, "n_routed_experts": 64,
    "routed_scaling_factor": 1.8, "kv_lora_rank": 512, "q_lora_rank": 768, "qk_rope_head_dim": 64, "v_head_dim": 256,
    "qk_nope_head_dim": 192, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 4, "norm_topk_prob": true,
    "max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "rope_interleave": true
}"#;
const LAYER: &str = "Glm4MoeLiteDecoderLayer";

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS);
    let mut decoder = Decoder::read(config, ["Glm4MoeLiteForCausalLM", "Glm4MoeLiteModel", "Glm4MoeLiteRMSNorm"])?;
    let attention = LatentAttention::read(config, &decoder, "Glm4MoeLiteAttention", config.is_on("rope_interleave")?)?;
    let mlp = GatedMlp::read(config, "Glm4MoeLiteMLP")?;
    let experts = deepseek_v3::steered(config, mlp, ["Glm4MoeLiteMoE", "Glm4MoeLiteTopkRouter", "Glm4MoeLiteExperts"])?;
    let mixture = deepseek_v3::mixture(config, mlp, experts)?;
    let listed = config.layer_kinds("mlp_layer_types", decoder.depth, ["dense", "sparse"])?;
    for sparse in listed.unwrap_or_else(|| (0..decoder.depth).map(|layer| layer > 0).collect()) {
        match sparse {
            true => decoder.layer(LAYER, attention.clone(), mixture),
            false => decoder.layer(LAYER, attention.clone(), mlp),
        }
    }
    Ok(decoder.finish("glm4_moe_lite"))
}
