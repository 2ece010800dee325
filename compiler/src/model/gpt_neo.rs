//! GPT-Neo: GPT-2 with plain linear layers, unscaled scores, and a window in its local layers.

use ftc_ir::Result;
use ftc_ir::graph::Value;

use super::blocks::{Branch, Decoder, Mlp, Positions, SelfAttention};
use super::{Architecture, Builder, Config};

const DEFAULTS: &str = r#"{
    "vocab_size": 50257, "max_position_embeddings": 2048, "hidden_size": 2048, "num_layers": 24, "num_heads": 16,
    "attention_types": [[["global", "local"], 12]], "window_size": 256, "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true
}"#;

const SYNONYMS: &[(&str, &str)] = &[("num_attention_heads", "num_heads"), ("num_hidden_layers", "num_layers")];

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS).with_synonyms(SYNONYMS);
    let mut decoder = Decoder::gpt(config, ["GPTNeoForCausalLM", "GPTNeoModel"], ["embed_dropout", "resid_dropout"])?;
    decoder.embedding.positions = Some(Positions::read(config)?);

    let attention = SelfAttention::ungrouped(config, "GPTNeoSelfAttention", "attention_dropout")?;
    let attention =
        SelfAttention { name: "attn.attention", output: "out_proj", output_bias: true, scale: 1.0, ..attention };
    decoder.dialect.ignored = attention.saved_masks();
    let keys = ["intermediate_size", "activation_function"];
    let mlp = Mlp::read(config, Some("GPTNeoMLP"), ["mlp.c_fc", "mlp.c_proj"], keys)?;
    let window = config.width("window_size")?;
    for local in local_layers(config, decoder.depth)? {
        decoder.layer("GPTNeoBlock", Held(attention.windowed(local.then_some(window))), mlp);
    }
    Ok(decoder.finish("gpt_neo"))
}

/// `attention_types` is runs of a pattern and a count. `attention_layers` spells them out, and takes precedence.
fn local_layers(config: &Config, depth: usize) -> Result<Vec<bool>> {
    if let Some(local) = config.layer_kinds("attention_layers", depth, ["global", "local"])? {
        return Ok(local);
    }
    let wanted = format!("runs such as [[\"global\", \"local\"], 12] that make {depth} layers");
    config.needed("attention_types", |key| {
        config.read(key, &wanted, |value| {
            let runs: Vec<(Vec<String>, usize)> = serde_json::from_value(value.clone()).ok()?;
            let kinds =
                runs.iter().flat_map(|(kinds, count)| kinds.iter().cycle().take(kinds.len().saturating_mul(*count)));
            let local =
                kinds.take(depth + 1).map(|kind| (kind == "local" || kind == "global").then(|| kind == "local"));
            local.collect::<Option<Vec<_>>>().filter(|local| local.len() == depth)
        })
    })
}

/// The attention, in a module that only holds it.
struct Held(SelfAttention);

impl Branch for Held {
    fn build(&self, b: &mut dyn Builder, x: Value) -> Value {
        b.module("attn", "GPTNeoAttention");
        self.0.build(b, x)
    }
}
