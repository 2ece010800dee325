//! Gemma 4: Gemma 3's layers with plain norms, unscaled scores, normed values, wider heads in the full layers, and a
//! stored factor on each layer's output. Some sizes have experts beside the MLP. Others have an input for each
//! layer, and late layers that use earlier keys and values.

mod experts;
mod inputs;
mod layers;

use ftc_ir::Result;
use ftc_ir::dialect::RopeKeys;
use ftc_ir::graph::Value;

use super::blocks::{GatedMlp, Qkv, Step};
use super::{Architecture, Builder, Config, gemma2};

const DEFAULTS: &str = r#"{
    "vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512, "global_head_dim": 512,
    "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256
}"#;

macro_rules! classes {
    ($family:literal) => {
        [
            concat!($family, "ForCausalLM"),
            concat!($family, "TextModel"),
            concat!($family, "RMSNorm"),
            concat!($family, "TextAttention"),
            concat!($family, "TextMLP"),
            concat!($family, "TextDecoderLayer"),
        ]
    };
}

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    assemble(config, "gemma4_text", classes!("Gemma4"))
}

/// The form that has neither experts nor an embedding for each layer.
pub(super) fn unified(config: &Config) -> Result<Architecture> {
    let config = config.with_defaults(r#"{ "sliding_window": 1024 }"#);
    let config = config.with("enable_moe_block", false).with("hidden_size_per_layer_input", 0);
    assemble(&config, "gemma4_unified_text", classes!("Gemma4Unified"))
}

fn assemble(config: &Config, family: &'static str, classes: [&'static str; 6]) -> Result<Architecture> {
    let [whole, headless, norm, attention, mlp, layer] = classes;
    let config = &config.with_defaults(DEFAULTS).with_defaults(gemma2::SHARED_DEFAULTS);
    let is_bidirectional = config.text("use_bidirectional_attention")? == Some("all");
    config.refuse(is_bidirectional, "a Gemma whose `use_bidirectional_attention` is `all`")?;
    let mut decoder = gemma2::skeleton(config, [whole, headless, norm])?;
    (decoder.dialect.rope_keys, decoder.dialect.fused_experts) = (RopeKeys::Unrelated, true);
    let mlp = GatedMlp::activated_by(config, mlp, "hidden_activation")?;
    let experts =
        config.is_on("enable_moe_block")?.then(|| experts::Mixture::read(config, &decoder, mlp)).transpose()?;
    let inputs = inputs::LayerInputs::read(config, &decoder)?;
    decoder.after_embedding.extend(inputs.map(inputs::LayerInputs::make));
    let ([first, second], widens) = (decoder.wiring, config.is_on("use_double_wide_mlp")?);
    for (number, attention) in layers::attentions(config, &decoder, attention)?.into_iter().enumerate() {
        let mut mlp = mlp;
        if matches!(attention.qkv, Qkv::Shared(_)) {
            mlp.inner *= if widens { 2 } else { 1 };
            let unused =
                ["k_proj", "v_proj", "k_norm"].map(|part| format!("{}.{number}.self_attn.{part}", decoder.stack));
            decoder.dialect.uncalled.extend(unused);
        }
        let mut steps = vec![Step::add("attended", first, attention)];
        steps.push(experts.map_or_else(|| Step::add("output", second, mlp), |experts| experts.beside(mlp, second)));
        steps.extend(inputs.map(|inputs| inputs.take(mlp.activation)));
        steps.push(Step::replace(scaled));
        decoder.layer_of(layer, steps);
        if inputs.is_some() {
            decoder.alias(inputs::OWN, inputs::name_of(number));
        }
    }
    Ok(Architecture { adapts_experts: false, ..decoder.finish(family) })
}

fn scaled(b: &mut dyn Builder, x: Value) -> Value {
    let factor = b.buffer("layer_scalar", &[1]);
    let factors = b.repeated("layer_scalars", factor, x.ty.cols);
    b.product_of("scaled", [x, factors])
}
