//! GPT-NeoX and Pythia: a rope on part of each head, Q, K and V from one layer, and usually parallel branches.

use ftc_ir::Result;
use ftc_ir::dialect::RopeKeys;

use super::blocks::{Decoder, Embedding, HEAD, Mlp, Qkv, SelfAttention};
use super::{Architecture, Config, Rotary};

const DEFAULTS: &str = r#"{
    "vocab_size": 50432, "hidden_size": 6144, "num_hidden_layers": 44, "num_attention_heads": 64,
    "intermediate_size": 24576, "hidden_act": "gelu", "layer_norm_eps": 1e-5, "use_parallel_residual": true,
    "attention_bias": true, "rotary_pct": 0.25
}"#;
const ROPE_KEYS: [&str; 2] = ["rotary_emb_base", "rotary_pct"];

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS);
    let eps = config.factor("layer_norm_eps")?;
    let mut decoder = Decoder::with_layer_norms(config, "GPTNeoXForCausalLM", ("gpt_neox", "GPTNeoXModel"), eps)?;
    let dropout = Some(config.rate("hidden_dropout")?);
    decoder.embedding = Embedding { name: "gpt_neox.embed_in", dropout, ..decoder.embedding };
    (decoder.stack, decoder.last_norm) = ("gpt_neox.layers", Some("gpt_neox.final_layer_norm"));
    decoder.wiring[1].parallel = config.is_on("use_parallel_residual")?;
    decoder.residual.dropout = dropout;

    let attention = SelfAttention::ungrouped(config, "GPTNeoXAttention", "attention_dropout")?;
    let rotary = Some(Rotary::partial(config, attention.head_size, ROPE_KEYS)?);
    let attention =
        SelfAttention { name: "attention", qkv: Qkv::ByHead("query_key_value"), output: "dense", rotary, ..attention };
    let attention = attention.biased(config.is_on("attention_bias")?);
    decoder.dialect.ignored = attention.saved_masks();
    decoder.dialect.rope_keys = RopeKeys::Renamed(ROPE_KEYS.map(str::to_owned));
    decoder.dialect.renamed = vec![[HEAD, "embed_out"].map(str::to_owned)];
    let names = ["mlp.dense_h_to_4h", "mlp.dense_4h_to_h"];
    let mlp = Mlp::read(config, Some("GPTNeoXMLP"), names, ["intermediate_size", "hidden_act"])?;
    for _ in 0..decoder.depth {
        decoder.layer("GPTNeoXLayer", attention.clone(), mlp);
    }
    Ok(decoder.finish("gpt_neox"))
}
