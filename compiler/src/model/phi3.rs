//! Phi-3 and Phi-4: Llama with one layer for Q, K and V and one for the gate and up, a partial rope, and LongRoPE.

use ftc_ir::Result;
use ftc_ir::dialect::RopeKeys;

use super::blocks::{Decoder, GatedMlp, Qkv, SelfAttention};
use super::{Architecture, Config, Rotary, rotary};

const DEFAULTS: &str = r#"{
    "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 32,
    "num_attention_heads": 32, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5, "pad_token_id": 32000
}"#;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &with_long_rope_named(config.with_defaults(DEFAULTS))?;
    let mut decoder = Decoder::read(config, ["Phi3ForCausalLM", "Phi3Model", "Phi3RMSNorm"])?;
    // `transformers` never applies `embd_pdrop`.
    decoder.residual.dropout = Some(config.rate("resid_pdrop")?);
    decoder.dialect.rope_keys = RopeKeys::Unrelated;
    let attention = SelfAttention::read(config, "Phi3Attention")?.windowed(config.size("sliding_window", usize::MAX)?);
    let rotary = Some(Rotary::partial(config, attention.head_size, ["rope_theta", "partial_rotary_factor"])?);
    let attention = SelfAttention { qkv: Qkv::Thirds("qkv_proj"), rotary, ..attention };
    let mlp = GatedMlp { layers: ["gate_up_proj", "gate_up_proj", "down_proj"], ..GatedMlp::read(config, "Phi3MLP")? };
    for _ in 0..decoder.depth {
        decoder.layer("Phi3DecoderLayer", attention.clone(), mlp);
    }
    Ok(decoder.finish("phi3"))
}

/// This family's first configs called it `su` or `yarn`.
fn with_long_rope_named(config: Config) -> Result<Config> {
    let Some(rope) = rotary::settings(&config)? else { return Ok(config) };
    let is_long = matches!(rope.text("rope_type")?.or(rope.text("type")?), Some("su" | "yarn"));
    Ok(if is_long { config.with("rope_scaling", rope.with("rope_type", "longrope")) } else { config })
}
