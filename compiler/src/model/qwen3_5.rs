//! Qwen 3.5: a Gated DeltaNet in three layers of four, and gated attention with a partial rope in the rest.

use ftc_ir::Result;

use super::blocks::{Branch, Decoder, GatedDeltaNet, GatedMlp, Qkv, SelfAttention};
use super::{Architecture, Config, Rotary};

const DEFAULTS: &str = r#"{
    "vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
    "num_key_value_heads": 4
}"#;
/// With Qwen3-Next.
const SHARED_DEFAULTS: &str = r#"{
    "num_attention_heads": 16, "head_dim": 256, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
    "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32
}"#;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS);
    let classes = ["Qwen3_5ForCausalLM", "Qwen3_5TextModel", "Qwen3_5RMSNorm"];
    let mut parts = Parts::read(config, classes, ["Qwen3_5Attention", "Qwen3_5GatedDeltaNet", "Qwen3_5RMSNormGated"])?;
    let mlp = GatedMlp::read(config, "Qwen3_5MLP")?;
    (0..parts.decoder.depth).for_each(|layer| parts.layer(layer, "Qwen3_5DecoderLayer", mlp));
    Ok(parts.decoder.finish("qwen3_5_text"))
}

pub(super) struct Parts {
    pub decoder: Decoder,
    attention: SelfAttention,
    pub delta_net: GatedDeltaNet,
    /// For each layer.
    attends: Vec<bool>,
}

impl Parts {
    /// The classes are the decoder's, then those of the attention, the DeltaNet and its norm.
    pub fn read(
        config: &Config,
        classes: [&'static str; 3],
        [attention, delta_net @ ..]: [&'static str; 3],
    ) -> Result<Self> {
        let config = &config.with_defaults(SHARED_DEFAULTS);
        let mut decoder = Decoder::read(config, classes)?;
        decoder.residual.norm.op.plus_one = true;
        let attention = SelfAttention::read(config, attention)?.with_head_norms(&decoder);
        // The sections of a multimodal rope all have the same positions in text.
        let rotary = Some(Rotary::partial(config, attention.head_size, ["rope_theta", "partial_rotary_factor"])?);
        let attention =
            SelfAttention { qkv: Qkv::GatedQueries, rotary, ..attention.biased(config.is_on("attention_bias")?) };
        let period = config.size("full_attention_interval", usize::MAX)?.unwrap_or(4);
        let listed = config.mixer_kinds("layer_types", decoder.depth)?;
        let attends = listed.unwrap_or_else(|| (1..=decoder.depth).map(|layer| layer.is_multiple_of(period)).collect());
        Ok(Self { decoder, attention, delta_net: GatedDeltaNet::read(config, delta_net)?, attends })
    }

    pub fn layer(&mut self, number: usize, class: &'static str, feed_forward: impl Branch + 'static) {
        match self.attends[number] {
            true => self.decoder.layer(class, self.attention.clone(), feed_forward),
            false => self.decoder.layer(class, self.delta_net, feed_forward),
        }
    }
}
