//! Jamba: Mamba layers with an attention layer now and then, and no positions. Some layers have experts.

use ftc_ir::Result;

use super::blocks::{Decoder, Experts, GatedMlp, Mamba, SelfAttention};
use super::{Architecture, Config, Router};

const DEFAULTS: &str = r#"{
    "vocab_size": 65536, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "rms_norm_eps": 1e-6, "pad_token_id": 0,
    "num_experts": 16, "num_experts_per_tok": 2, "expert_layer_period": 2, "expert_layer_offset": 1,
    "attn_layer_period": 8, "attn_layer_offset": 4, "mamba_d_state": 16, "mamba_d_conv": 4, "mamba_expand": 2,
    "mamba_dt_rank": "auto", "mamba_conv_bias": true
}"#;

const ATTENTION_LAYER: &str = "JambaAttentionDecoderLayer";
const MAMBA_LAYER: &str = "JambaMambaDecoderLayer";

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS);
    let mut decoder = Decoder::read(config, ["JambaForCausalLM", "JambaModel", "JambaRMSNorm"])?;
    (decoder.wiring[1].before, decoder.last_norm) = (Some("pre_ff_layernorm"), Some("model.final_layernorm"));
    let attention = SelfAttention::read(config, "JambaAttention")?;
    let mamba = Mamba::read(config, "JambaMambaMixer", &decoder)?;
    let mlp = GatedMlp { name: "feed_forward", ..GatedMlp::read(config, "JambaMLP")? };
    let count_key = if config.has("num_local_experts") { "num_local_experts" } else { "num_experts" };
    let router = (config.width(count_key)? > 1).then(|| Router::read(config, count_key, false)).transpose()?;
    let classes = ["JambaSparseMoeBlock", "JambaTopKRouter", "JambaExperts"];
    let experts = router.map(|router| Experts { router_name: "router", ..Experts::new(mlp, classes, router) });
    let (attends, routes) = (periodic(config, "attn_layer")?, periodic(config, "expert_layer")?);
    for layer in 0..decoder.depth {
        match (attends(layer), experts.filter(|_| routes(layer))) {
            (true, None) => decoder.layer(ATTENTION_LAYER, attention.clone(), mlp),
            (true, Some(experts)) => decoder.layer(ATTENTION_LAYER, attention.clone(), experts),
            (false, None) => decoder.layer(MAMBA_LAYER, mamba, mlp),
            (false, Some(experts)) => decoder.layer(MAMBA_LAYER, mamba, experts),
        }
    }
    Ok(decoder.finish("jamba"))
}

/// Whether a layer is among those that the config picks by a period and an offset.
fn periodic(config: &Config, prefix: &str) -> Result<impl Fn(usize) -> bool + use<>> {
    let period = config.width(&format!("{prefix}_period"))?;
    let wanted = format!("a whole number below the period of {period}");
    let offset = config.needed(&format!("{prefix}_offset"), |key| {
        config.read(key, &wanted, |value| value.as_u64().filter(|offset| *offset < period as u64))
    })?;
    Ok(move |layer| layer % period == offset as usize)
}
