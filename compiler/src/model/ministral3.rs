//! Ministral 3: Mistral with a factor on the queries that grows with the position.

use ftc_ir::Result;

use super::blocks::{Decoder, GatedMlp, SelfAttention};
use super::{Architecture, Config, Rotary};

const DEFAULTS: &str = r#"{
    "vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 34,
    "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5, "pad_token_id": 11
}"#;
const ROPE: &str = r#"{
    "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384, "mscale": 1,
    "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1
}"#;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS).or("rope_parameters", ROPE);
    let mut decoder = Decoder::read(config, ["Ministral3ForCausalLM", "Ministral3Model", "Ministral3RMSNorm"])?;
    let mut attention = SelfAttention::read(config, "Ministral3Attention")?;
    attention.rotary = Some(Rotary::read(config, attention.head_size)?.with_growing_queries(config)?);
    let (window, mlp) = (config.size("sliding_window", usize::MAX)?, GatedMlp::read(config, "Ministral3MLP")?);
    for _ in 0..decoder.depth {
        decoder.layer("Ministral3DecoderLayer", attention.windowed(window), mlp);
    }
    Ok(decoder.finish("ministral3"))
}
