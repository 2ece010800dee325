//! Gemma 3: Gemma 2 with norms on each head's query and key in place of the cap on scores, a window in five layers of
//! six, and a rope for each kind of layer.

use ftc_ir::Result;
use ftc_ir::dialect::RopeKeys;

use super::blocks::{GatedMlp, SelfAttention};
use super::{Architecture, Config, Rotary, gemma2};

const DEFAULTS: &str = r#"{
    "vocab_size": 262208, "rope_theta": 1e6, "rope_local_base_freq": 1e4
}"#;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS).with_defaults(gemma2::SHARED_DEFAULTS);
    let mut decoder = gemma2::skeleton(config, ["Gemma3ForCausalLM", "Gemma3TextModel", "Gemma3RMSNorm"])?;
    decoder.residual.norm.op.plus_one = true;
    // `transformers` caps no scores in this family, whatever the config says, and no logits in its multimodal model.
    decoder.logit_cap = decoder.logit_cap.filter(|_| config.wrapper.is_none());
    decoder.dialect.rope_keys = RopeKeys::Unrelated;
    let attention = gemma2::attention(config, "Gemma3Attention")?.with_head_norms(&decoder);
    let thetas = [config.factor("rope_theta")?, config.factor("rope_local_base_freq")?];
    let ropes = Rotary::for_each_kind(config, [attention.head_size; 2], thetas)?;
    let mlp = GatedMlp::activated_by(config, "Gemma3MLP", "hidden_activation")?;
    let period = config.size("sliding_window_pattern", usize::MAX)?.unwrap_or(6);
    for window in config.windows(decoder.depth, |layer| (layer + 1) % period != 0)? {
        let rotary = Some(ropes[usize::from(window.is_some())].clone());
        decoder.layer("Gemma3DecoderLayer", SelfAttention { rotary, ..attention.windowed(window) }, mlp);
    }
    Ok(decoder.finish("gemma3_text"))
}
