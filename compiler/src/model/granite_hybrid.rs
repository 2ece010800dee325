//! Granite 4: Granite with Mamba-2 in some layers, and perhaps experts beside an MLP whose gate and up layers are fused.

use ftc_ir::Result;
use ftc_ir::op::Map;

use super::blocks::{Branch, Experts, GatedMlp, Mamba2};
use super::{Architecture, Builder, Config, Router, granite};

const DEFAULTS: &str = r#"{
    "num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024, "mamba_n_heads": 128,
    "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_head": "auto", "mamba_d_conv": 4, "mamba_expand": 2,
    "mamba_conv_bias": true
}"#;
const LAYER: &str = "GraniteMoeHybridDecoderLayer";
const MIXTURE: &str = "block_sparse_moe";
/// As the ends of names are in memory, and in checkpoints.
const RENAMED: [[&str; 2]; 3] = [
    ["experts.gate_up_proj", "input_linear.weight"],
    ["experts.down_proj", "output_linear.weight"],
    ["router.weight", "router.layer.weight"],
];

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &granite::with_defaults(&config.with_defaults(DEFAULTS));
    let classes = ["GraniteMoeHybridForCausalLM", "GraniteMoeHybridModel", "GraniteMoeHybridRMSNorm"];
    let (mut decoder, attention) = granite::skeleton(config, classes, "GraniteMoeHybridAttention")?;
    let attention =
        if config.text("position_embedding_type")? == Some("rope") { attention.rotated(config)? } else { attention };
    let kinds = config.mixer_kinds("layer_types", decoder.depth)?.unwrap_or_else(|| vec![false; decoder.depth]);
    let channels = decoder.width * config.limited("mamba_expand", Config::MAX_WIDTH / decoder.width)?;
    let (classes, eps) =
        (["GraniteMoeHybridMambaLayer", "GraniteMoeHybridRMSNormGated"], config.factor("rms_norm_eps")?);
    let mamba = kinds.contains(&false).then(|| Mamba2::read(config, Some(channels), classes, eps)).transpose()?;

    let expert = GatedMlp { name: MIXTURE, ..GatedMlp::read(config, "GraniteMoeHybridMLP")? };
    let (layers, inner) =
        (["input_linear", "input_linear", "output_linear"], config.width("shared_intermediate_size")?);
    let shared = GatedMlp { name: "shared_mlp", layers, inner, ..expert };
    let has_experts = config.count("num_local_experts", usize::MAX)? > 0;
    let router = has_experts.then(|| Router::read(config, "num_local_experts", true)).transpose()?;
    let classes = ["GraniteMoeHybridMoE", "GraniteMoeHybridTopKRouter", "GraniteMoeHybridExperts"];
    let experts = router.map(|router| Experts { router_name: "router", ..Experts::new(expert, classes, router) });
    let feed_forward = move |b: &mut dyn Builder, x| {
        let (routed, shared) = (experts.map(|experts| experts.build(b, x)), shared.build(b, x));
        routed.map_or(shared, |routed| b.emit("mixture", Map::add(), &[routed, shared]))
    };
    decoder.dialect.renamed_ends = RENAMED.map(|ends| ends.map(|end| format!("{MIXTURE}.{end}"))).into();
    decoder.dialect.fused_experts = true;
    for attends in kinds {
        match mamba.filter(|_| !attends) {
            Some(mamba) => decoder.layer(LAYER, mamba, feed_forward),
            None => decoder.layer(LAYER, attention.clone(), feed_forward),
        }
    }
    Ok(Architecture { adapts_experts: false, ..decoder.finish("granitemoehybrid") })
}
