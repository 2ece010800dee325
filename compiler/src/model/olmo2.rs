//! OLMo 2: Llama with its norms after the branches, and a norm across all heads of the queries and of the keys.

use ftc_ir::Result;

use super::blocks::{Decoder, GatedMlp, QkNorm, SelfAttention, Wiring};
use super::{Architecture, Config};

pub(super) const DEFAULTS: &str = r#"{
    "vocab_size": 50304, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "pad_token_id": 1
}"#;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS);
    let (mut decoder, attention) = parts(config, ["Olmo2ForCausalLM", "Olmo2Model", "Olmo2RMSNorm"], "Olmo2Attention")?;
    let (attention, mlp) = (attention.rotated(config)?, GatedMlp::read(config, "Olmo2MLP")?);
    for _ in 0..decoder.depth {
        decoder.layer("Olmo2DecoderLayer", attention.clone(), mlp);
    }
    Ok(decoder.finish("olmo2"))
}

/// The skeleton, and the attention without its rope.
pub(super) fn parts(
    config: &Config,
    classes: [&'static str; 3],
    attention: &'static str,
) -> Result<(Decoder, SelfAttention)> {
    let mut decoder = Decoder::read(config, classes)?;
    decoder.wiring = ["post_attention_layernorm", "post_feedforward_layernorm"].map(Wiring::post_norm);
    let mut attention = SelfAttention::read(config, attention)?.biased(config.is_on("attention_bias")?);
    attention.qk_norm = Some(QkNorm { by_head: false, ..QkNorm::by_head(decoder.norm()) });
    Ok((decoder, attention))
}
