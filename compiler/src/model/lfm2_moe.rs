//! LFM2 with experts behind a sigmoid router, in all but its first layers.

use ftc_ir::Result;
use ftc_ir::dialect::ExpertNames;
use ftc_ir::op::Scoring;

use super::blocks::{Experts, GatedMlp};
use super::{Architecture, Config, Router, lfm2};

const DEFAULTS: &str = r#"{
    "hidden_size": 2048, "intermediate_size": 7168, "moe_intermediate_size": 1792, "num_dense_layers": 2,
    "num_experts": 32, "num_experts_per_tok": 4, "use_expert_bias": true, "routed_scaling_factor": 1,
    "norm_topk_prob": true
}"#;
const CLASSES: [&str; 7] = [
    "Lfm2MoeForCausalLM",
    "Lfm2MoeModel",
    "Lfm2MoeRMSNorm",
    "Lfm2MoeAttention",
    "Lfm2MoeShortConv",
    "Lfm2MoeMLP",
    "Lfm2MoeDecoderLayer",
];

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS).with_defaults(lfm2::DEFAULTS);
    let mut parts = lfm2::Parts::read(config, CLASSES)?;
    let (mlp, router) = (parts.mlp, Router::read(config, "num_experts", config.is_on("norm_topk_prob")?)?);
    let router = Router { scoring: Scoring::Sigmoid { eps: 1e-6.into() }, ..router };
    let expert = GatedMlp { inner: config.width("moe_intermediate_size")?, ..mlp };
    let experts = Experts {
        bias: config.is_on("use_expert_bias")?.then_some("expert_bias"),
        factor: config.factor("routed_scaling_factor")?,
        ..Experts::new(expert, ["Lfm2MoeSparseMoeBlock", "Lfm2MoeTopKRouter", "Lfm2MoeExperts"], router)
    };
    let names = ExpertNames { block: [mlp.name; 2].map(str::to_owned), layers: mlp.layers.map(str::to_owned) };
    parts.decoder.dialect.experts = Some(names);
    let dense = config.count("num_dense_layers", usize::MAX)?;
    for layer in 0..parts.decoder.depth {
        if layer < dense { parts.layer(layer, mlp) } else { parts.layer(layer, experts) }
    }
    Ok(Architecture { adapts_experts: false, ..parts.decoder.finish("lfm2_moe") })
}
