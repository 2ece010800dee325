//! SmolLM3: Llama with no rope in every fourth layer.

use ftc_ir::Result;

use super::blocks::{Decoder, GatedMlp, SelfAttention};
use super::{Architecture, Config};

const DEFAULTS: &str = r#"{
    "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36,
    "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
    "pad_token_id": 128004, "rope_theta": 2e6, "no_rope_layer_interval": 4, "tie_word_embeddings": true
}"#;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS);
    let mut decoder = Decoder::read(config, ["SmolLM3ForCausalLM", "SmolLM3Model", "SmolLM3RMSNorm"])?;
    let plain = SelfAttention::read(config, "SmolLM3Attention")?.biased(config.is_on("attention_bias")?);
    let rotated = plain.clone().rotated(config)?;
    let mlp = GatedMlp { bias: config.is_on("mlp_bias")?, ..GatedMlp::read(config, "SmolLM3MLP")? };
    let rotates = rotating_layers(config, decoder.depth)?;
    let slides = config.is_on("use_sliding_window")? && config.has("sliding_window");
    let windows = config.windows(decoder.depth, |layer| slides && !rotates[layer])?;
    // The attention kernels of `transformers` disagree on such a config.
    config.require(slides || windows.iter().all(Option::is_none), "`layer_types` asks for a window, but none is on")?;
    for (window, rotates) in windows.into_iter().zip(rotates) {
        decoder.layer("SmolLM3DecoderLayer", if rotates { &rotated } else { &plain }.windowed(window), mlp);
    }
    Ok(decoder.finish("smollm3"))
}

/// Despite its name, `no_rope_layers` has a 1 for each layer that has a rope.
fn rotating_layers(config: &Config, depth: usize) -> Result<Vec<bool>> {
    let listed = config.read("no_rope_layers", &format!("a 0 or 1 for each of {depth} layers"), |value| {
        value.as_array()?.get(..depth)?.iter().map(|flag| Some(flag.as_u64()? != 0)).collect()
    })?;
    let regular =
        || config.width("no_rope_layer_interval").map(|period| (1..=depth).map(|n| n % period != 0).collect());
    listed.map_or_else(regular, Ok)
}
