//! Ministral: Mistral with a window in only some layers.

use ftc_ir::Result;

use super::blocks::{Decoder, GatedMlp, SelfAttention};
use super::{Architecture, Config, mistral};

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(mistral::DEFAULTS);
    let mut decoder = Decoder::read(config, ["MinistralForCausalLM", "MinistralModel", "MinistralRMSNorm"])?;
    let attention = SelfAttention::read(config, "MinistralAttention")?.rotated(config)?;
    let mlp = GatedMlp::read(config, "MinistralMLP")?;
    for window in config.windows(decoder.depth, |_| config.has("sliding_window"))? {
        decoder.layer("MinistralDecoderLayer", attention.windowed(window), mlp);
    }
    Ok(decoder.finish("ministral"))
}
