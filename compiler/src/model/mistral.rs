//! Mistral: Llama with a sliding window in every layer.

use ftc_ir::Result;

use super::blocks::{Decoder, GatedMlp, SelfAttention};
use super::{Architecture, Config, ministral};

pub(super) const DEFAULTS: &str = r#"{
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "rms_norm_eps": 1e-6, "sliding_window": 4096
}"#;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS);
    // With this key, `transformers` loads the model as another family, unless it lies within a multimodal one.
    if config.has("layer_types") && config.wrapper.is_none() {
        return ministral::describe(config);
    }
    let mut decoder = Decoder::read(config, ["MistralForCausalLM", "MistralModel", "MistralRMSNorm"])?;
    let attention = SelfAttention::read(config, "MistralAttention")?.rotated(config)?;
    let (window, mlp) = (config.size("sliding_window", usize::MAX)?, GatedMlp::read(config, "MistralMLP")?);
    for _ in 0..decoder.depth {
        decoder.layer("MistralDecoderLayer", attention.windowed(window), mlp);
    }
    Ok(decoder.finish("mistral"))
}
