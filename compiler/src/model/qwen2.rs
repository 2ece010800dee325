//! Qwen2: Llama with biases on Q, K and V, and optionally a sliding window in the upper layers.

use ftc_ir::Result;

use super::blocks::{Decoder, GatedMlp, SelfAttention};
use super::{Architecture, Config};

pub(super) const DEFAULTS: &str = r#"{
    "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 32, "rms_norm_eps": 1e-6, "sliding_window": 4096,
    "max_window_layers": 28
}"#;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS);
    let mut decoder = Decoder::read(config, ["Qwen2ForCausalLM", "Qwen2Model", "Qwen2RMSNorm"])?;
    let attention = SelfAttention { qkv_bias: true, ..SelfAttention::read(config, "Qwen2Attention")?.rotated(config)? };
    let mlp = GatedMlp::read(config, "Qwen2MLP")?;
    for window in windows(config, decoder.depth)? {
        decoder.layer("Qwen2DecoderLayer", attention.windowed(window), mlp);
    }
    Ok(decoder.finish("qwen2"))
}

/// The window of each layer.
pub(super) fn windows(config: &Config, depth: usize) -> Result<Vec<Option<usize>>> {
    let window = if config.is_on("use_sliding_window")? { config.size("sliding_window", usize::MAX)? } else { None };
    if let Some(sliding) = config.layer_kinds("layer_types", depth, ["full_attention", "sliding_attention"])? {
        config
            .require(window.is_some() || !sliding.contains(&true), "`layer_types` asks for a window, but none is on")?;
        return Ok(sliding.into_iter().map(|sliding| window.filter(|_| sliding)).collect());
    }
    let first = config.number("max_window_layers")?.unwrap_or(0.0);
    Ok((0..depth).map(|layer| window.filter(|_| layer as f64 >= first)).collect())
}
