//! Granite: Llama with constant factors on the embedding, the scores, the branches and the logits.

use ftc_ir::Result;

use super::blocks::{Decoder, GatedMlp, SelfAttention};
use super::{Architecture, Config, llama};

const DEFAULTS: &str = r#"{
    "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1
}"#;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &with_defaults(config);
    let classes = ["GraniteForCausalLM", "GraniteModel", "GraniteRMSNorm"];
    let (mut decoder, attention) = skeleton(config, classes, "GraniteAttention")?;
    let attention = attention.rotated(config)?;
    let mlp = GatedMlp { bias: config.is_on("mlp_bias")?, ..GatedMlp::read(config, "GraniteMLP")? };
    for _ in 0..decoder.depth {
        decoder.layer("GraniteDecoderLayer", attention.clone(), mlp);
    }
    Ok(decoder.finish("granite"))
}

pub(super) fn with_defaults(config: &Config) -> Config {
    config.with_defaults(DEFAULTS).with_defaults(llama::DEFAULTS)
}

/// The decoder and the attention, with their factors.
pub(super) fn skeleton(
    config: &Config,
    classes: [&'static str; 3],
    class: &'static str,
) -> Result<(Decoder, SelfAttention)> {
    let mut decoder = Decoder::read(config, classes)?;
    decoder.embedding.factor = config.factor("embedding_multiplier")?;
    decoder.residual.factor = config.factor("residual_multiplier")?;
    decoder.logit_factor = config.factor("logits_scaling")?.recip();
    let attention = SelfAttention::read(config, class)?.biased(config.is_on("attention_bias")?);
    Ok((decoder, SelfAttention { scale: config.factor("attention_multiplier")?, ..attention }))
}
