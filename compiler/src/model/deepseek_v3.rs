//! DeepSeek-V3: latent attention, and in all but the first layers a shared expert beside those of a sigmoid router.

use ftc_ir::Result;
use ftc_ir::graph::Value;
use ftc_ir::op::Map;

use super::blocks::{Branch, Decoder, Experts, GatedMlp, LatentAttention};
use super::{Architecture, Builder, Config};

const DEFAULTS: &str = r#"{
    "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048,
    "num_hidden_layers": 61, "num_attention_heads": 128, "n_shared_experts": 1, "n_routed_experts": 256,
    "routed_scaling_factor": 2.5, "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "qk_nope_head_dim": 128, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8, "first_k_dense_replace": 3,
    "norm_topk_prob": true, "max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "rope_interleave": true
}"#;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS);
    let mut decoder = Decoder::read(config, ["DeepseekV3ForCausalLM", "DeepseekV3Model", "DeepseekV3RMSNorm"])?;
    let attention = LatentAttention::read(config, &decoder, "DeepseekV3Attention", config.is_on("rope_interleave")?)?;
    let mlp = GatedMlp::read(config, "DeepseekV3MLP")?;
    let experts = steered(config, mlp, ["DeepseekV3MoE", "DeepseekV3TopkRouter", "DeepseekV3Experts"])?;
    add_layers(config, &mut decoder, "DeepseekV3DecoderLayer", attention, mlp, experts)?;
    Ok(decoder.finish("deepseek_v3"))
}

/// Routed experts that are like `mlp` but for their width.
pub(super) fn steered(config: &Config, mlp: GatedMlp, classes: [&'static str; 3]) -> Result<Experts> {
    only(config, "scoring_func", "sigmoid")?;
    only(config, "topk_method", "noaux_tc")?;
    let expert = GatedMlp { inner: config.width("moe_intermediate_size")?, ..mlp };
    match config.size("num_local_experts", usize::MAX)? {
        Some(count) => Experts::steered(&config.with("n_routed_experts", count), expert, classes),
        None => Experts::steered(config, expert, classes),
    }
}

/// Refuses another value of a key that DeepSeek's own code reads, and `transformers` does not.
pub(super) fn only(config: &Config, key: &str, usual: &str) -> Result<()> {
    let found = config.text(key)?.unwrap_or(usual);
    config.refuse(found != usual, &format!("a model of this family whose `{key}` is `{found}`"))
}

/// `experts` plus the shared ones, which are one MLP like `mlp`.
pub(super) fn mixture(config: &Config, mlp: GatedMlp, experts: Experts) -> Result<impl Branch + Copy + use<>> {
    let inner = experts.mlp.inner * config.width("n_shared_experts")?;
    config.require(inner <= Config::MAX_WIDTH, format!("the shared experts have {inner} channels"))?;
    let shared = GatedMlp { name: "mlp.shared_experts", inner, ..mlp };
    Ok(move |b: &mut dyn Builder, x: Value| {
        let operands = [experts.build(b, x), shared.build(b, x)];
        b.emit("mlp", Map::add(), &operands)
    })
}

/// The first `first_k_dense_replace` layers have `mlp`, and the rest the mixture.
pub(super) fn add_layers(
    config: &Config,
    decoder: &mut Decoder,
    class: &'static str,
    attention: impl Branch + Clone + 'static,
    mlp: GatedMlp,
    experts: Experts,
) -> Result<()> {
    let skips = config.size("moe_layer_freq", usize::MAX)?.is_some_and(|period| period > 1);
    config.refuse(skips, "a model whose `moe_layer_freq` is above 1")?;
    let (dense, mixture) = (config.count("first_k_dense_replace", usize::MAX)?, mixture(config, mlp, experts)?);
    for layer in 0..decoder.depth {
        match layer < dense {
            true => decoder.layer(class, attention.clone(), mlp),
            false => decoder.layer(class, attention.clone(), mixture),
        }
    }
    Ok(())
}
