//! Nemotron-H: each layer is one branch, of Mamba-2, attention with no positions, an MLP with no gate, or experts.

use ftc_ir::Result;
use ftc_ir::graph::Value;
use ftc_ir::op::Map;

use super::blocks::{Decoder, Experts, GatedMlp, Mamba2, Mlp, Norm, SelfAttention, Step, Wiring};
use super::{Architecture, Builder, Config, Linear};

const DEFAULTS: &str = r#"{
    "vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 21504, "num_attention_heads": 32,
    "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5,
    "hybrid_override_pattern": "ME*-", "mlp_hidden_act": "relu2", "ssm_state_size": 128,
    "mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "conv_kernel": 4, "use_conv_bias": true,
    "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 7688, "n_group": 1, "topk_group": 1,
    "moe_shared_expert_intermediate_size": 7688, "routed_scaling_factor": 1, "norm_topk_prob": true
}"#;
/// The other families' keys for Mamba-2, each with this one's.
const MAMBA_KEYS: &[(&str, &str)] = &[
    ("mamba_n_heads", "mamba_num_heads"),
    ("mamba_d_head", "mamba_head_dim"),
    ("mamba_d_state", "ssm_state_size"),
    ("mamba_n_groups", "n_groups"),
    ("mamba_d_conv", "conv_kernel"),
    ("mamba_conv_bias", "use_conv_bias"),
    ("hidden_act", "mamba_hidden_act"),
    ("time_step_limit", "mamba_dt_limit"),
];
/// Each kind of layer's letter in a pattern, and its names in a list.
const KINDS: [(char, &[&str]); 4] =
    [('M', &["linear_attention", "mamba"]), ('*', &["full_attention", "attention"]), ('-', &["mlp"]), ('E', &["moe"])];
const MIXER: &str = "mixer";

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let pattern = pattern(&config.with_defaults(DEFAULTS))?;
    let config = &config.with_defaults(DEFAULTS).with("num_hidden_layers", pattern.len()).with_synonyms(MAMBA_KEYS);
    let eps = config.factor("layer_norm_epsilon")?;
    let mut decoder =
        Decoder::with_norm(config, ["NemotronHForCausalLM", "NemotronHModel"], Norm::rms("NemotronHRMSNorm", eps))?;
    (decoder.embedding.name, decoder.last_norm) = ("model.embeddings", Some("model.norm_f"));
    decoder.embedding.padding = None;
    decoder.dialect.renamed = vec![["model", "backbone"].map(str::to_owned)];

    let attention = SelfAttention { name: MIXER, ..SelfAttention::read(config, "NemotronHAttention")? };
    let mut mamba = Mamba2::read(config, None, ["NemotronHMamba2Mixer", "NemotronHRMSNormGated"], eps)?;
    (mamba.name, mamba.biases, mamba.output) = (MIXER, [config.is_on("use_bias")?; 2], Linear::Bypassed);
    let mlp = Mlp::read(config, None, ["up_proj", "down_proj"], ["intermediate_size", "mlp_hidden_act"])?;
    let mlp = Mlp { bias: config.is_on("mlp_bias")?, ..mlp };
    let mixture = pattern.contains('E').then(|| mixture(config, mlp)).transpose()?;
    for kind in pattern.chars() {
        let wiring = Wiring::pre_norm("norm");
        let step = match (kind, mixture) {
            ('M', _) => Step::add("output", wiring, mamba),
            ('*', _) => Step::add("output", wiring, attention.clone()),
            ('E', Some(mixture)) => Step::add("output", wiring, mixture),
            _ => Step::add("output", wiring, move |b: &mut dyn Builder, x| in_module(b, mlp, MIXER, x)),
        };
        decoder.layer_of("NemotronHBlock", vec![step]);
    }
    Ok(Architecture { adapts_experts: false, ..decoder.finish("nemotron_h") })
}

/// A letter for each layer.
fn pattern(config: &Config) -> Result<String> {
    let letter = |name: &str| KINDS.iter().find(|(_, names)| names.contains(&name)).map(|(letter, _)| *letter);
    let key = if config.has("layer_types") { "layer_types" } else { "layers_block_type" };
    let wanted = "a list of \"linear_attention\", \"full_attention\", \"mlp\" and \"moe\"";
    let listed =
        config.read(key, wanted, |value| value.as_array()?.iter().map(|name| letter(name.as_str()?)).collect())?;
    let is_known = |letter| KINDS.iter().any(|(known, _)| *known == letter);
    let spelled = |key: &str| {
        config.read(key, "a text of the letters M, *, - and E", |value| {
            value.as_str().filter(|text| text.chars().all(is_known))
        })
    };
    listed.map_or_else(|| config.needed("hybrid_override_pattern", spelled).map(str::to_owned), Ok)
}

fn layers(b: &mut dyn Builder, mlp: Mlp, module: &str, x: Value) -> Value {
    let names = mlp.names.map(|layer| format!("{module}.{layer}"));
    mlp.build_as(b, [&names[0], &names[1]], x)
}

fn in_module(b: &mut dyn Builder, mlp: Mlp, module: &str, x: Value) -> Value {
    b.module(module, "NemotronHMLP");
    layers(b, mlp, module, x)
}

/// Routed experts and a shared one, all like `mlp`.
fn mixture(config: &Config, mlp: Mlp) -> Result<impl Fn(&mut dyn Builder, Value) -> Value + Copy + use<>> {
    config.refuse(config.size("moe_latent_size", usize::MAX)?.is_some(), "a `moe_latent_size`")?;
    let expert = Mlp { inner: config.width("moe_intermediate_size")?, bias: false, ..mlp };
    let shared = Mlp { inner: config.width("moe_shared_expert_intermediate_size")?, ..mlp };
    let block = GatedMlp { name: MIXER, ..GatedMlp::activated_by(config, "NemotronHMLP", "mlp_hidden_act")? };
    let classes = ["NemotronHMoE", "NemotronHTopkRouter", "NemotronHExperts"];
    let experts = Experts::steered(config, block, classes)?;
    Ok(move |b: &mut dyn Builder, x| {
        let routed = experts.build_with(b, x, |b, name, rows| layers(b, expert, name, rows));
        let operands = [routed, in_module(b, shared, "mixer.shared_experts", x)];
        b.emit(MIXER, Map::add(), &operands)
    })
}
