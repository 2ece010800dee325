//! OLMo 3: OLMo 2 with a window in three layers of four, and a rope for each kind of layer.

use ftc_ir::Result;
use ftc_ir::dialect::RopeKeys;

use super::blocks::{GatedMlp, SelfAttention};
use super::{Architecture, Config, Rotary, olmo2};

const THETA: f64 = 500_000.0;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(olmo2::DEFAULTS).with_defaults(r#"{ "sliding_window": 4096 }"#);
    let classes = ["Olmo3ForCausalLM", "Olmo3Model", "Olmo3RMSNorm"];
    let (mut decoder, attention) = olmo2::parts(config, classes, "Olmo3Attention")?;
    decoder.dialect.rope_keys = RopeKeys::Unrelated;
    let mlp = GatedMlp::read(config, "Olmo3MLP")?;
    // `transformers` takes `rope_theta` for the full layers only.
    let ropes = Rotary::for_each_kind(
        config,
        [attention.head_size; 2],
        [config.positive("rope_theta")?.unwrap_or(THETA), THETA],
    )?;
    for window in config.windows(decoder.depth, |layer| layer % 4 != 3)? {
        let rotary = Some(ropes[usize::from(window.is_some())].clone());
        decoder.layer("Olmo3DecoderLayer", SelfAttention { rotary, ..attention.windowed(window) }, mlp);
    }
    Ok(decoder.finish("olmo3"))
}
