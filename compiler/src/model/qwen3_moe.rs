//! Qwen3-MoE: Qwen3 with experts in place of some or all of the MLPs, and any window in every layer.

use ftc_ir::Result;

use super::blocks::{Decoder, Experts, GatedMlp, SelfAttention};
use super::{Architecture, Config, Router};

const DEFAULTS: &str = r#"{
    "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
    "num_attention_heads": 32, "num_key_value_heads": 4, "rms_norm_eps": 1e-6, "sliding_window": 4096,
    "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8
}"#;
const LAYER: &str = "Qwen3MoeDecoderLayer";

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS).with_synonyms(&[("num_local_experts", "num_experts")]);
    let mut decoder = Decoder::read(config, ["Qwen3MoeForCausalLM", "Qwen3MoeModel", "Qwen3MoeRMSNorm"])?;
    let attention = SelfAttention::read(config, "Qwen3MoeAttention")?.with_head_norms(&decoder);
    let attention = attention.rotated(config)?.biased(config.is_on("attention_bias")?);
    let window = if config.is_on("use_sliding_window")? { config.size("sliding_window", usize::MAX)? } else { None };

    let mlp = GatedMlp::read(config, "Qwen3MoeMLP")?;
    let router = Router::read(config, "num_local_experts", config.is_on("norm_topk_prob")?)?;
    let expert = GatedMlp { inner: config.width("moe_intermediate_size")?, ..mlp };
    let experts = Experts::new(expert, ["Qwen3MoeSparseMoeBlock", "Qwen3MoeTopKRouter", "Qwen3MoeExperts"], router);
    for sparse in sparse_layers(config, decoder.depth)? {
        match sparse {
            true => decoder.layer(LAYER, attention.windowed(window), experts),
            false => decoder.layer(LAYER, attention.windowed(window), mlp),
        }
    }
    Ok(decoder.finish("qwen3_moe"))
}

/// Whether each layer has experts.
pub(super) fn sparse_layers(config: &Config, depth: usize) -> Result<Vec<bool>> {
    let period = config.size("decoder_sparse_step", usize::MAX)?.unwrap_or(1);
    let dense = config.layer_numbers("mlp_only_layers")?.unwrap_or_default();
    Ok((0..depth).map(|layer| (layer + 1).is_multiple_of(period) && !dense.contains(&(layer as i64))).collect())
}
