//! Gemma 2: a norm before and after each branch, a GELU gate, a window in every other layer, and caps on the scores and
//! the logits.

use ftc_ir::Result;

use super::blocks::{Decoder, GatedMlp, SelfAttention, Wiring};
use super::{Architecture, Config};

/// Those of every Gemma.
pub(super) const SHARED_DEFAULTS: &str = r#"{
    "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6,
    "max_position_embeddings": 131072, "query_pre_attn_scalar": 256, "sliding_window": 4096, "pad_token_id": 0,
    "tie_word_embeddings": true
}"#;
const DEFAULTS: &str = r#"{
    "vocab_size": 256000, "max_position_embeddings": 8192, "attn_logit_softcapping": 50, "final_logit_softcapping": 30
}"#;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS).with_defaults(SHARED_DEFAULTS);
    let mut decoder = skeleton(config, ["Gemma2ForCausalLM", "Gemma2Model", "Gemma2RMSNorm"])?;
    decoder.residual.norm.op.plus_one = true;
    let mut attention = attention(config, "Gemma2Attention")?.rotated(config)?;
    attention.cap = config.positive("attn_logit_softcapping")?;
    let mlp = GatedMlp::activated_by(config, "Gemma2MLP", "hidden_activation")?;
    for window in config.windows(decoder.depth, |layer| layer % 2 == 0)? {
        decoder.layer("Gemma2DecoderLayer", attention.windowed(window), mlp);
    }
    Ok(decoder.finish("gemma2"))
}

/// That of every Gemma.
pub(super) fn skeleton(config: &Config, classes: [&'static str; 3]) -> Result<Decoder> {
    let mut decoder = Decoder::read(config, classes)?;
    decoder.embedding.factor = (decoder.width as f64).sqrt();
    decoder.wiring =
        [["input_layernorm", "post_attention_layernorm"], ["pre_feedforward_layernorm", "post_feedforward_layernorm"]]
            .map(|[before, after]| Wiring { after: Some(after), ..Wiring::pre_norm(before) });
    decoder.logit_cap = config.positive("final_logit_softcapping")?;
    Ok(decoder)
}

/// That of Gemma 2 and 3, without its rope.
pub(super) fn attention(config: &Config, class: &'static str) -> Result<SelfAttention> {
    config.refuse(config.is_on("use_bidirectional_attention")?, "a Gemma with `use_bidirectional_attention`")?;
    let attention = SelfAttention::read(config, class)?.biased(config.is_on("attention_bias")?);
    Ok(SelfAttention { scale: config.factor("query_pre_attn_scalar")?.sqrt().recip(), ..attention })
}
