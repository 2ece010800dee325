//! LFM2: a gated short convolution in most layers, and attention in the rest.

use ftc_ir::Result;

use super::blocks::{Branch, Convolution, Decoder, GatedConvolution, GatedMlp, Norm, QkNorm, SelfAttention, Wiring};
use super::{Architecture, Config};

pub(super) const DEFAULTS: &str = r#"{
    "vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 128000, "norm_eps": 1e-5,
    "rope_theta": 1e6, "pad_token_id": 0, "conv_L_cache": 3, "block_auto_adjust_ff_dim": true,
    "block_ffn_dim_multiplier": 1, "block_multiple_of": 256, "tie_word_embeddings": true
}"#;
const CLASSES: [&str; 7] =
    ["Lfm2ForCausalLM", "Lfm2Model", "Lfm2RMSNorm", "Lfm2Attention", "Lfm2ShortConv", "Lfm2MLP", "Lfm2DecoderLayer"];

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS);
    let mut parts = Parts::read(config, CLASSES)?;
    let mlp = GatedMlp { inner: inner_width(config)?, ..parts.mlp };
    for layer in 0..parts.decoder.depth {
        parts.layer(layer, mlp);
    }
    Ok(parts.decoder.finish("lfm2"))
}

/// The config gives that of an MLP with no gate, which has the same number of weights.
fn inner_width(config: &Config) -> Result<usize> {
    let stated = config.width(if config.has("block_ff_dim") { "block_ff_dim" } else { "intermediate_size" })?;
    let inner = match (config.is_on("block_auto_adjust_ff_dim")?, config.positive("block_ffn_dim_multiplier")?) {
        (false, _) => stated,
        (true, None) => 2 * stated / 3,
        (true, Some(factor)) => {
            let scaled = (factor * (2 * stated / 3) as f64) as u32;
            (scaled as usize).next_multiple_of(config.width("block_multiple_of")?)
        }
    };
    config.require((1..=Config::MAX_WIDTH).contains(&inner), format!("the MLP would have {inner} channels"))?;
    Ok(inner)
}

/// What the family shares with its form that has experts.
pub(super) struct Parts {
    pub decoder: Decoder,
    pub mlp: GatedMlp,
    class: &'static str,
    attention: SelfAttention,
    convolution: GatedConvolution,
    attends: Vec<bool>,
}

impl Parts {
    pub fn read(config: &Config, classes: [&'static str; 7]) -> Result<Self> {
        let [whole, headless, norm, attention, convolution, mlp, class] = classes;
        // `transformers` reads neither key.
        let config = &config.with("hidden_act", "silu").with("attention_dropout", 0.0);
        let norm = Norm::rms(norm, config.factor("norm_eps")?);
        let mut decoder = Decoder::with_norm(config, [whole, headless], norm)?;
        decoder.tied = config.flag("tie_embedding")?.unwrap_or(decoder.tied);
        decoder.wiring = ["operator_norm", "ffn_norm"].map(Wiring::pre_norm);
        decoder.last_norm = Some("model.embedding_norm");

        let qk_norm = Some(QkNorm { names: ["q_layernorm", "k_layernorm"], ..QkNorm::by_head(norm) });
        let attention =
            SelfAttention { output: "out_proj", qk_norm, ..SelfAttention::read(config, attention)?.rotated(config)? };
        let filter = Convolution::read(config, ["conv_L_cache", "conv_bias"], false)?;
        let mlp = GatedMlp { name: "feed_forward", layers: ["w1", "w3", "w2"], ..GatedMlp::read(config, mlp)? };
        let numbers = config.layer_numbers("full_attn_idxs")?;
        let numbered = (0..decoder.depth as i64).map(|layer| numbers.as_ref().is_none_or(|it| it.contains(&layer)));
        let listed = config.layer_kinds("layer_types", decoder.depth, ["conv", "full_attention"])?;
        let (attends, convolution) = (
            listed.unwrap_or_else(|| numbered.collect()),
            GatedConvolution { class: convolution, convolution: filter },
        );
        Ok(Self { decoder, mlp, class, attention, convolution, attends })
    }

    /// Appends the layer of this number.
    pub fn layer(&mut self, number: usize, feed_forward: impl Branch + 'static) {
        match self.attends[number] {
            true => self.decoder.layer(self.class, self.attention.clone(), feed_forward),
            false => self.decoder.layer(self.class, self.convolution, feed_forward),
        }
    }
}
