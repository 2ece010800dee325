//! FSDP 1 and 2, as a training config or an accelerate config sets them up.

use ftc_ir::{Diagnostic, Result};

use super::draft::Pick::Same;
use super::draft::Rule::{Choice, Count, Needless, Only, Refused, Replaced};
use super::draft::{Draft, Pick, Table, list};
use super::node::Node;
use super::trainer::{OWN_KERNELS, OWN_LAUNCHER, PLANNED_MEMORY};
use super::{deepspeed, yaml};

const STRATEGY: &str = "sharding.strategy";
const HYBRIDS: &str = "hybrid_shard hybrid_shard_zero2 _hybrid_shard_zero2 4 5";
const DERIVED_UNITS: &str = "units that ftc derives from the model";

/// By FSDP 1's names and numbers, and by FSDP 2's `reshard_after_forward`.
const STRATEGIES: &[(&str, Pick)] = &[
    ("full_shard 1 true", Same("Full")),
    ("shard_grad_op 2 false", Same("GradOp")),
    ("no_shard 3", Same("Replicate")),
];

/// Each may also start with `fsdp_`.
const FSDP_KEYS: Table = &[
    (
        "offload_params cpu_offload",
        Choice("sharding.offload", &[("true yes on", Same("Params")), ("false no off", Same("Activations"))]),
    ),
    ("min_num_params", Replaced(DERIVED_UNITS)),
    ("version use_orig_params", Needless("ftc has its own sharding")),
    (
        "limit_all_gathers sync_module_states cpu_ram_efficient_loading backward_prefetch* forward_prefetch \
         cpu_offload_pin_memory",
        Needless(PLANNED_MEMORY),
    ),
    ("state_dict_type final_state_dict_type", Needless("ftc's checkpoints are sharded, and its result is whole")),
    ("mixed_precision_policy", Needless("`precision` sets every type")),
    ("xla*", Refused("ftc does not run on TPUs")),
];

const ACCELERATE_KEYS: Table = &[
    ("num_processes", Count("target.ranks")),
    ("num_machines", Count("target.nodes")),
    ("gpu_ids", Only("all", "choose GPUs with CUDA_VISIBLE_DEVICES")),
    (
        "compute_environment debug machine_rank main_* rdzv_* same_network enable_cpu_affinity \
         num_cpu_threads_per_process",
        Needless(OWN_LAUNCHER),
    ),
    ("dynamo_*", Needless(OWN_KERNELS)),
    ("downcast_bf16 tpu_*", Refused("ftc does not run on TPUs")),
    ("megatron_lm_config parallelism_config", Refused("ftc splits a job by data only")),
];

/// Reads `fsdp`, `fsdp_config` and `deepspeed` in a training config, and then the accelerate config in `launcher`.
pub(super) fn translate(draft: &mut Draft, config: &Node, launcher: Option<&str>) -> Result<()> {
    let switch = config.enabled("fsdp");
    match config.enabled("fsdp_config") {
        Some(node) if node.is_map() => fsdp(draft, node)?,
        Some(node) => draft.attached(node, fsdp)?,
        None => {}
    }
    if let Some(node) = switch {
        for option in node.texts()?.iter().flat_map(|text| text.split_whitespace()) {
            match option.to_lowercase().as_str() {
                "full_shard" => draft.assume(STRATEGY, "Full", &node.path),
                "shard_grad_op" => draft.assume(STRATEGY, "GradOp", &node.path),
                "no_shard" => draft.assume(STRATEGY, "Replicate", &node.path),
                "hybrid_shard" | "hybrid_shard_zero2" => hybrid(draft, node),
                "offload" => draft.assume("sharding.offload", "Params", &node.path),
                "auto_wrap" | "true" => {}
                _ => node.refuse("it has an option that FSDP does not know"),
            }
        }
        match draft.settings.get(STRATEGY) {
            Some(setting) if setting.origin != node.path => {
                node.needless("`fsdp_config` says the same, or overrules it")
            }
            _ => draft.set(STRATEGY, draft.value(STRATEGY).unwrap_or("Full").to_owned(), node),
        }
    }
    if config.peek("fsdp_config").is_some_and(|node| !node.is_off()) {
        draft.assume(STRATEGY, "Full", "FSDP's default");
    }
    config.enabled("deepspeed").map_or(Ok(()), |node| deepspeed::translate(draft, node))?;
    launcher.map_or(Ok(()), |file| accelerate(draft, file))
}

fn fsdp(draft: &mut Draft, section: &Node) -> Result<()> {
    section.allow_prefix("fsdp_");
    match section.get("sharding_strategy reshard_after_forward") {
        Some(node) if node.is(HYBRIDS) => hybrid(draft, node),
        Some(node) if draft.value(STRATEGY).is_some_and(|set| set.starts_with("Hybrid")) && node.is("true") => {
            node.needless("ftc does so anyway");
        }
        Some(node) => draft.choose(STRATEGY, STRATEGIES, node)?,
        None => {}
    }
    let (policy, classes) = (section.get("auto_wrap_policy"), section.enabled("transformer_layer_cls_to_wrap"));
    let by_class = policy.is_none_or(|policy| policy.is("transformer_based_wrap"));
    if let Some(classes) = classes.filter(|_| by_class) {
        let names = Vec::from_iter(classes.texts()?.into_iter().flat_map(|text| text.split(',')).map(str::trim));
        if names.iter().any(|name| draft.model.lacks_class(name)) {
            classes.replaced(format!("{DERIVED_UNITS}, as it has no such class"));
        } else {
            draft.set("sharding.wrap", format!("Classes({})", list(&names)), classes);
            policy.inspect(|policy| policy.needless("the classes say as much"));
        }
    }
    [policy, classes].into_iter().flatten().for_each(|node| node.replaced(DERIVED_UNITS));
    if let Some(node) = section.enabled("activation_checkpointing") {
        // Configs switch the Trainer's checkpointing off to use FSDP's.
        draft.settings.remove("train.recompute");
        draft.set("train.recompute", if node.flag()? { "Layers" } else { "Never" }, node);
    }
    draft.apply(section, FSDP_KEYS)
}

/// FSDP shards within each node, which takes knowing the nodes.
fn hybrid(draft: &mut Draft, node: &Node) {
    let known = |field| draft.value(field).and_then(|count| count.parse::<usize>().ok());
    match known("target.ranks").and_then(|ranks| ranks.checked_div(known("target.nodes").unwrap_or(1))) {
        Some(group) => draft.set(STRATEGY, format!("Hybrid(group: {group})"), node),
        None => {
            node.replaced("`Auto`, as a node's GPUs are not known; for eight, write `Hybrid(group: 8)`");
            draft.set(STRATEGY, "Auto", node);
        }
    }
}

/// Reads the config that `accelerate launch` would have been given.
fn accelerate(draft: &mut Draft, file: &str) -> Result<()> {
    let config = yaml::parse(&draft.files.read(file)?, file)?;
    let Some(kind) = config.get("distributed_type") else {
        let remedy = "give `--accelerate` the file of `accelerate launch --config_file`";
        return Err(Diagnostic::new("the accelerate config has no `distributed_type`", remedy).at(file));
    };
    draft.apply(&config, ACCELERATE_KEYS)?;
    match config.enabled("mixed_precision") {
        Some(node) if draft.value("precision").is_some() => node.needless("the training config sets the precision"),
        Some(node) => draft.choose("precision", &[("bf16", Same("Bf16")), ("fp16", Same("F16"))], node)?,
        None => {}
    }
    if let Some(node) = config.enabled("use_cpu") {
        draft.set("target.device", if node.flag()? { "Cpu" } else { "Auto" }, node);
    }
    if let Some(section) = config.section("fsdp_config")?.filter(|_| kind.is("fsdp")) {
        fsdp(draft, section)?;
    }
    if let Some(section) = config.section("deepspeed_config")?.filter(|_| kind.is("deepspeed")) {
        deepspeed::in_accelerate(draft, section)?;
    }
    config.all("fsdp_config deepspeed_config").into_iter().for_each(|section| {
        if !section.key.starts_with(&kind.scalar().unwrap_or_default().to_lowercase()) {
            section.needless("`distributed_type` overrules it");
        }
    });
    match kind.text()?.to_lowercase().as_str() {
        "fsdp" | "deepspeed" | "multi_gpu" | "multi_cpu" | "no" if draft.value(STRATEGY).is_some() => {
            kind.needless("other keys set the strategy");
        }
        "fsdp" => draft.set(STRATEGY, "Full", kind),
        "deepspeed" => draft.set(STRATEGY, "GradOp", kind),
        "multi_gpu" | "multi_cpu" | "no" => draft.set(STRATEGY, "Replicate", kind),
        _ => kind.refuse("ftc runs on CPUs and NVIDIA GPUs, and splits a job by data only"),
    }
    config.account(None, &mut draft.entries);
    Ok(())
}
