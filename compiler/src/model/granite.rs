//! Granite: Llama with constant factors on the embedding, the scores, the branches and the logits.

use ftc_ir::Result;

use super::blocks::{Decoder, GatedMlp, SelfAttention};
use super::{Architecture, Config, llama};

const DEFAULTS: &str = r#"{
    "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1
}"#;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS).with_defaults(llama::DEFAULTS);
    let mut decoder = Decoder::read(config, ["GraniteForCausalLM", "GraniteModel", "GraniteRMSNorm"])?;
    decoder.embedding.factor = config.factor("embedding_multiplier")?;
    decoder.residual.factor = config.factor("residual_multiplier")?;
    decoder.logit_factor = config.factor("logits_scaling")?.recip();
    let mut attention = SelfAttention::read(config, "GraniteAttention")?.biased(config.is_on("attention_bias")?);
    attention.scale = config.factor("attention_multiplier")?;
    let attention = attention.rotated(config)?;
    let mlp = GatedMlp { bias: config.is_on("mlp_bias")?, ..GatedMlp::read(config, "GraniteMLP")? };
    for _ in 0..decoder.depth {
        decoder.layer("GraniteDecoderLayer", attention.clone(), mlp);
    }
    Ok(decoder.finish("granite"))
}
