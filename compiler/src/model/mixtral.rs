//! Mixtral: Mistral with experts in place of every MLP.

use ftc_ir::Result;
use ftc_ir::dialect::ExpertNames;

use super::blocks::{Decoder, Experts, GatedMlp, SelfAttention};
use super::{Architecture, Config, Router};

const DEFAULTS: &str = r#"{
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
    "num_local_experts": 8, "num_experts_per_tok": 2
}"#;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS).with_synonyms(&[("num_experts", "num_local_experts")]);
    if config.number("router_jitter_noise")?.is_some_and(|noise| noise > 0.0) {
        let remedy =
            "set `router_jitter_noise` to 0 in config.json; it changes only training, never the model's replies";
        return Err(config.fault("ftc cannot add noise to the routers' inputs", remedy));
    }
    let mut decoder = Decoder::read(config, ["MixtralForCausalLM", "MixtralModel", "MixtralRMSNorm"])?;
    let attention = SelfAttention::read(config, "MixtralAttention")?.rotated(config)?;
    let window = config.size("sliding_window", usize::MAX)?;
    let classes = ["MixtralSparseMoeBlock", "MixtralTopKRouter", "MixtralExperts"];
    let mlp = GatedMlp { name: "block_sparse_moe", layers: ["w1", "w3", "w2"], ..GatedMlp::read(config, classes[2])? };
    let experts = Experts::new(mlp, classes, Router::read(config, "num_experts", true)?);
    let names = ExpertNames { block: ["mlp", mlp.name].map(str::to_owned), layers: mlp.layers.map(str::to_owned) };
    decoder.dialect.experts = Some(names);
    for _ in 0..decoder.depth {
        decoder.layer("MixtralDecoderLayer", attention.windowed(window), experts);
    }
    Ok(decoder.finish("mixtral"))
}
