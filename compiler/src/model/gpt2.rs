//! GPT-2: learned positions, layer norms, and `Conv1D` layers, of which one gives Q, K and V.

use ftc_ir::Result;

use super::blocks::{Decoder, Mlp, Positions, Qkv, SelfAttention};
use super::{Architecture, Config, Linear};

const DEFAULTS: &str = r#"{
    "vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
    "activation_function": "gelu_new", "resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1,
    "layer_norm_epsilon": 1e-5, "scale_attn_weights": true, "tie_word_embeddings": true
}"#;

pub(super) const SYNONYMS: &[(&str, &str)] = &[
    ("hidden_size", "n_embd"),
    ("max_position_embeddings", "n_positions"),
    ("num_attention_heads", "n_head"),
    ("num_hidden_layers", "n_layer"),
];

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS).with_synonyms(SYNONYMS);
    config.refuse(config.is_on("add_cross_attention")?, "a GPT-2 with `add_cross_attention`")?;
    let mut decoder = Decoder::gpt(config, ["GPT2LMHeadModel", "GPT2Model"], ["embd_pdrop", "resid_pdrop"])?;
    decoder.embedding.positions = Some(Positions::read(config)?);

    let linear = Linear::Conv1D;
    let attention = SelfAttention::ungrouped(config, "GPT2Attention", "attn_pdrop")?.biased(true);
    let attention = SelfAttention { name: "attn", linear, qkv: Qkv::Thirds("c_attn"), output: "c_proj", ..attention };
    let mlp = Mlp::read(config, Some("GPT2MLP"), ["mlp.c_fc", "mlp.c_proj"], ["n_inner", "activation_function"])?;
    decoder.dialect.ignored = attention.saved_masks();
    decoder.dialect.transposed = ["c_attn.weight", "c_proj.weight", "c_fc.weight"].map(str::to_owned).into();
    let scale = if config.is_on("scale_attn_weights")? { attention.scale } else { 1.0 };
    let fades = config.is_on("scale_attn_by_inverse_layer_idx")?;
    for layer in 1..=decoder.depth {
        let scale = if fades { scale / layer as f64 } else { scale };
        decoder.layer("GPT2Block", SelfAttention { scale, ..attention.clone() }, Mlp { linear, ..mlp });
    }
    Ok(decoder.finish("gpt2"))
}
