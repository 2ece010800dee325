//! DeepSeek-V2: V3 with a softmax router, whose weights are not renormalized.

use ftc_ir::Result;

use super::blocks::{Decoder, Experts, GatedMlp, LatentAttention};
use super::{Architecture, Config, Router, deepseek_v3};

const DEFAULTS: &str = r#"{
    "vocab_size": 102400, "hidden_size": 4096, "intermediate_size": 11008, "moe_intermediate_size": 1407,
    "num_hidden_layers": 32, "num_attention_heads": 32, "n_shared_experts": 2, "n_routed_experts": 64,
    "routed_scaling_factor": 1, "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "qk_nope_head_dim": 128, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6
}"#;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS).with_synonyms(&[("num_experts", "n_routed_experts")]);
    let mut decoder = Decoder::read(config, ["DeepseekV2ForCausalLM", "DeepseekV2Model", "DeepseekV2RMSNorm"])?;
    let attention = LatentAttention::read(config, &decoder, "DeepseekV2Attention", true)?;
    let mlp = GatedMlp { bias: config.is_on("mlp_bias")?, ..GatedMlp::read(config, "DeepseekV2MLP")? };

    // DeepSeek's own code honours these two and `transformers` does not, so no one result is right.
    config.refuse(config.is_on("norm_topk_prob")?, "a DeepSeek-V2 with `norm_topk_prob`")?;
    deepseek_v3::only(config, "scoring_func", "softmax")?;
    // `transformers` has no balancing loss for this family.
    let router = Router { balance: 0.0, ..Router::read(config, "num_experts", false)? };
    let router = match config.text("topk_method")? {
        Some("group_limited_greedy") => router.in_groups(config)?,
        _ => deepseek_v3::only(config, "topk_method", "greedy").map(|()| router)?,
    };
    let expert = GatedMlp { inner: config.width("moe_intermediate_size")?, bias: false, ..mlp };
    let experts = Experts::new(expert, ["DeepseekV2Moe", "DeepseekV2TopkRouter", "DeepseekV2Experts"], router);
    let experts = Experts { factor: config.factor("routed_scaling_factor")?, ..experts };
    deepseek_v3::add_layers(config, &mut decoder, "DeepseekV2DecoderLayer", attention, mlp, experts)?;
    Ok(decoder.finish("deepseek_v2"))
}
