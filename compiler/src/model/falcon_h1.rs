//! Falcon-H1: Mamba-2 and attention side by side in each layer, with a constant factor at nearly every step.

use ftc_ir::Result;
use ftc_ir::formula::Formula;

use super::blocks::{Branch, Decoder, GatedMlp, Mamba2, SelfAttention, Step, Wiring};
use super::{Architecture, Builder, Config, Linear};

const DEFAULTS: &str = r#"{
    "vocab_size": 128000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "max_position_embeddings": 8192,
    "pad_token_id": 0, "mamba_d_ssm": 1024, "mamba_n_heads": 128, "mamba_d_head": "auto", "mamba_n_groups": 1,
    "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2, "mamba_conv_bias": true, "mamba_norm_before_gate": true
}"#;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS);
    let factor = |name: &str| config.positive(&format!("{name}_multiplier")).map(|factor| factor.unwrap_or(1.0));
    let mut decoder = Decoder::read(config, ["FalconH1ForCausalLM", "FalconH1Model", "FalconH1RMSNorm"])?;
    (decoder.embedding.factor, decoder.logit_factor) = (factor("embedding")?, factor("lm_head")?);
    decoder.last_norm = Some("model.final_layernorm");

    let mut attention = SelfAttention::read(config, "FalconH1Attention")?.biased(config.is_on("attention_bias")?);
    attention.scale *= factor("key")?;
    let attention =
        scaled("self_attn", attention.rotated(config)?, [factor("attention_in")?, factor("attention_out")?]);

    let expanded = decoder.width * config.limited("mamba_expand", Config::MAX_WIDTH / decoder.width)?;
    let channels = config.size("mamba_d_ssm", Config::MAX_WIDTH)?.unwrap_or(expanded);
    let classes = ["FalconH1Mixer", "FalconH1RMSNormGated"];
    let mut mamba = Mamba2::read(config, Some(channels), classes, config.factor("rms_norm_eps")?)?;
    let (has_norm, before_gate) = (config.is_on("mamba_rms_norm")?, config.is_on("mamba_norm_before_gate")?);
    mamba.norm = mamba.norm.filter(|_| has_norm).map(|(norm, _)| (norm, before_gate));
    (mamba.biases[1], mamba.output) = (config.is_on("projectors_bias")?, Linear::Bypassed);
    mamba.factors = factors(config, "ssm_multipliers")?;
    let mamba = scaled("mamba", mamba, [factor("ssm_in")?, factor("ssm_out")?]);

    let (mlp, bias) = (GatedMlp::read(config, "FalconH1MLP")?, config.is_on("mlp_bias")?);
    let [on_gate, on_result] = factors(config, "mlp_multipliers")?;
    let feed_forward = move |b: &mut dyn Builder, x| {
        b.module("feed_forward", mlp.class);
        let operands = ["gate", "up"].map(|part| b.linear(&format!("feed_forward.{part}_proj"), x, mlp.inner, bias));
        let gated = Formula::new("scaled_gated", |[gate, up]| [(mlp.activation.apply)(on_gate * gate) * up]);
        let gated = b.emit("feed_forward.gated", gated, &operands);
        let result = b.linear("feed_forward.down_proj", gated, x.ty.cols, bias);
        b.scaled("feed_forward.scaled", result, on_result)
    };
    for _ in 0..decoder.depth {
        let steps = vec![
            Step::add("with_mamba", Wiring::pre_norm("input_layernorm"), mamba.clone()),
            Step::add("attended", Wiring { parallel: true, ..Wiring::pre_norm("input_layernorm") }, attention.clone()),
            Step::add("output", Wiring::pre_norm("pre_ff_layernorm"), feed_forward),
        ];
        decoder.layer_of("FalconH1DecoderLayer", steps);
    }
    Ok(decoder.finish("falcon_h1"))
}

fn factors<const N: usize>(config: &Config, key: &str) -> Result<[f64; N]> {
    let numbers = |value: &serde_json::Value| value.as_array()?.iter().map(|x| x.as_f64()).collect::<Option<Vec<_>>>();
    Ok(config.read(key, &format!("{N} numbers"), |value| numbers(value)?.try_into().ok())?.unwrap_or([1.0; N]))
}

/// With factors on its input and on its result.
fn scaled(name: &'static str, branch: impl Branch + Clone, [before, after]: [f64; 2]) -> impl Branch + Clone {
    move |b: &mut dyn Builder, x| {
        let x = b.scaled(&format!("{name}.input"), x, before);
        let result = branch.build(b, x);
        b.scaled(&format!("{name}.scaled"), result, after)
    }
}
