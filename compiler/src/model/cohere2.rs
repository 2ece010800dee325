//! Cohere 2: parallel branches behind one layer norm, and an interleaved rope in the layers that have a window.

use ftc_ir::Result;

use super::blocks::{Decoder, GatedMlp, Norm, SelfAttention, Wiring};
use super::{Architecture, Config, Rotary};

const DEFAULTS: &str = r#"{
    "vocab_size": 256000, "hidden_size": 8192, "intermediate_size": 22528, "num_hidden_layers": 40,
    "num_attention_heads": 64, "max_position_embeddings": 8192, "layer_norm_eps": 1e-5, "logit_scale": 0.0625,
    "pad_token_id": 0, "sliding_window": 4096, "tie_word_embeddings": true
}"#;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS);
    let norm = Norm::layer("Cohere2LayerNorm", config.factor("layer_norm_eps")?, false);
    let mut decoder = Decoder::with_norm(config, ["Cohere2ForCausalLM", "Cohere2Model"], norm)?;
    decoder.wiring[1] = Wiring { parallel: true, ..decoder.wiring[0] };
    decoder.logit_factor = config.factor("logit_scale")?;
    let full = SelfAttention::read(config, "Cohere2Attention")?.biased(config.is_on("attention_bias")?);
    let mut rotary = Rotary::read(config, full.head_size)?;
    rotary.interleaved = true;
    let sliding = SelfAttention { rotary: Some(rotary), ..full.clone() };
    let (mlp, period) =
        (GatedMlp::read(config, "Cohere2MLP")?, config.size("sliding_window_pattern", usize::MAX)?.unwrap_or(4));
    for window in config.windows(decoder.depth, |layer| (layer + 1) % period != 0)? {
        decoder.layer("Cohere2DecoderLayer", if window.is_some() { &sliding } else { &full }.windowed(window), mlp);
    }
    Ok(decoder.finish("cohere2"))
}
