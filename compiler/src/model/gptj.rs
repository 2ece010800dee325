//! GPT-J: attention and MLP side by side behind one norm, a rope over neighbouring channels, and a head with a bias.

use ftc_ir::Result;

use super::blocks::{Decoder, Mlp, SelfAttention, Wiring};
use super::{Architecture, Config, Rotary, gpt2};

const DEFAULTS: &str = r#"{
    "vocab_size": 50400, "n_embd": 4096, "n_layer": 28, "n_head": 16, "rotary_dim": 64,
    "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5
}"#;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS).with_synonyms(gpt2::SYNONYMS);
    config.refuse(config.is_on("tie_word_embeddings")?, "a GPT-J with `tie_word_embeddings`")?;
    let mut decoder = Decoder::gpt(config, ["GPTJForCausalLM", "GPTJModel"], ["embd_pdrop", "resid_pdrop"])?;
    (decoder.wiring[1], decoder.head_bias) = (Wiring { parallel: true, ..decoder.wiring[0] }, true);

    let attention = SelfAttention::ungrouped(config, "GPTJAttention", "attn_pdrop")?;
    let rotary = Rotary::interleaved(config, attention.head_size, config.width("rotary_dim")?)?;
    let attention = SelfAttention { name: "attn", output: "out_proj", rotary: Some(rotary), ..attention };
    decoder.dialect.ignored = attention.saved_masks();
    let mlp = Mlp::read(config, Some("GPTJMLP"), ["mlp.fc_in", "mlp.fc_out"], ["n_inner", "activation_function"])?;
    for _ in 0..decoder.depth {
        decoder.layer("GPTJBlock", attention.clone(), mlp);
    }
    Ok(decoder.finish("gptj"))
}
