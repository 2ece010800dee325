//! Llama: pre-norm layers of grouped-query attention with rotary positions, and a SwiGLU MLP.

use ftc_ir::Result;

use super::blocks::{Decoder, GatedMlp, SelfAttention};
use super::{Architecture, Config};

pub(super) const DEFAULTS: &str = r#"{
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "rms_norm_eps": 1e-6
}"#;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS);
    let mut decoder = Decoder::read(config, ["LlamaForCausalLM", "LlamaModel", "LlamaRMSNorm"])?;
    let attention =
        SelfAttention::read(config, "LlamaAttention")?.rotated(config)?.biased(config.is_on("attention_bias")?);
    let mlp = GatedMlp { bias: config.is_on("mlp_bias")?, ..GatedMlp::read(config, "LlamaMLP")? };
    for _ in 0..decoder.depth {
        decoder.layer("LlamaDecoderLayer", attention.clone(), mlp);
    }
    Ok(decoder.finish("llama"))
}
