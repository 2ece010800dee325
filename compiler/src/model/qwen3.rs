//! Qwen3: Qwen2 with an RMS norm on each head's query and key in place of the biases.

use ftc_ir::Result;

use super::blocks::{Decoder, GatedMlp, SelfAttention};
use super::{Architecture, Config, qwen2};

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(qwen2::DEFAULTS).with_defaults(r#"{ "head_dim": 128 }"#);
    let mut decoder = Decoder::read(config, ["Qwen3ForCausalLM", "Qwen3Model", "Qwen3RMSNorm"])?;
    let attention = SelfAttention::read(config, "Qwen3Attention")?.with_head_norms(&decoder);
    let attention = attention.rotated(config)?.biased(config.is_on("attention_bias")?);
    let mlp = GatedMlp::read(config, "Qwen3MLP")?;
    for window in qwen2::windows(config, decoder.depth)? {
        decoder.layer("Qwen3DecoderLayer", attention.windowed(window), mlp);
    }
    Ok(decoder.finish("qwen3"))
}
