//! DeepSpeed's JSON, and its part of an accelerate config.

use ftc_ir::Result;

use super::draft::Pick::{Near, Same};
use super::draft::Rule::{Choice, Count, Needless, Number, Only, Refused, Replaced};
use super::draft::{Draft, Rule, Table};
use super::node::Node;
use super::trainer::{METRICS, OWN_KERNELS, OWN_LAUNCHER, PLANNED_MEMORY};

const AS_NEEDED: &str = "`sharding.offload`, which moves optimizer state to the host where the device has no room";

const STAGE: Rule = Choice(
    "sharding.strategy",
    &[
        ("0", Same("Replicate")),
        ("1", Near("GradOp", "`GradOp`, which shards the gradients too")),
        ("2", Same("GradOp")),
        ("3", Same("Full")),
    ],
);

const PARAMETER_DEVICE: Rule = Choice(
    "sharding.offload",
    &[("none", Same("Auto")), ("cpu", Same("Params")), ("nvme", Near("Params", "offloading to host memory"))],
);

const KEYS: Table = &[
    ("gradient_accumulation_steps", Count("train.accumulate")),
    ("gradient_clipping", Number("train.clip")),
    ("train_micro_batch_size_per_gpu", Count("train.micro_batch")),
    ("train_batch_size", Replaced("ranks × `micro_batch` × `accumulate`")),
    ("scheduler", Refused("ftc takes the schedule from the training config")),
    (
        "activation_checkpointing aio zero_force_ds_cpu_optimizer zero_allow_untested_optimizer",
        Needless(PLANNED_MEMORY),
    ),
    ("compile communication_data_type data_types prescale_gradients", Needless(OWN_KERNELS)),
    ("steps_per_print wall_clock_breakdown flops_profiler comms_logger dump_state", Needless("ftc logs every step")),
    ("tensorboard wandb csv_monitor", Replaced(METRICS)),
];

const ZERO_KEYS: Table = &[
    ("stage", STAGE),
    ("cpu_offload", Replaced(AS_NEEDED)),
    ("zero_quantized_*", Replaced("transfers that are not quantized")),
    (
        "stage3_* allgather_* reduce_* overlap_comm contiguous_gradients sub_group_size round_robin_gradients \
         max_live_parameters max_reuse_distance gather_16bit_weights_on_model_save memory_efficient_linear \
         zero_hpz_partition_size ignore_unused_parameters",
        Needless(PLANNED_MEMORY),
    ),
];

const ACCELERATE_KEYS: Table = &[
    ("zero_stage", STAGE),
    ("offload_param_device", PARAMETER_DEVICE),
    ("offload_optimizer_device", Replaced(AS_NEEDED)),
    ("gradient_accumulation_steps", Count("train.accumulate")),
    ("gradient_clipping", Number("train.clip")),
    ("zero3_* offload_param_nvme_path offload_optimizer_nvme_path", Needless(PLANNED_MEMORY)),
    ("deepspeed_multinode_launcher deepspeed_hostfile", Needless(OWN_LAUNCHER)),
];

/// `node` holds DeepSpeed's config, or names its file.
pub(super) fn translate(draft: &mut Draft, node: &Node) -> Result<()> {
    let Some(file) = node.scalar() else { return read(draft, node.map()?) };
    // Axolotl's own files, which a user fetches apart from the config, have their stage in their name.
    let stages = [("zero1", "GradOp"), ("zero2", "GradOp"), ("zero3", "Full")];
    let name = file.rsplit('/').next().unwrap_or(file);
    match stages.iter().find(|(stage, _)| name.starts_with(stage)) {
        Some((_, strategy)) if !draft.files.exists(file) => {
            node.replaced("the strategy that the file's name suggests, as the file itself was not found");
            draft.set("sharding.strategy", strategy, node);
            Ok(())
        }
        _ => draft.attached(node, read),
    }
}

pub(super) fn in_accelerate(draft: &mut Draft, section: &Node) -> Result<()> {
    dismiss_auto(section);
    section.get("deepspeed_config_file").map_or(Ok(()), |node| translate(draft, node))?;
    draft.apply(section, ACCELERATE_KEYS)
}

fn dismiss_auto(node: &Node) {
    if node.is("auto") {
        node.needless("`auto` follows the training config");
    }
    node.children().iter().for_each(dismiss_auto);
}

fn read(draft: &mut Draft, config: &Node) -> Result<()> {
    dismiss_auto(config);
    if let Some(zero) = config.section("zero_optimization")? {
        if let Some(offload) = zero.section("offload_param")? {
            draft.apply(offload, &[("device", PARAMETER_DEVICE), ("*", Needless(PLANNED_MEMORY))])?;
        }
        if let Some(offload) = zero.section("offload_optimizer")? {
            draft.apply(offload, &[("device", Replaced(AS_NEEDED)), ("*", Needless(PLANNED_MEMORY))])?;
        }
        draft.apply(zero, ZERO_KEYS)?;
    }
    for (key, precision) in [("bf16 bfloat16", "Bf16"), ("fp16", "F16")] {
        let Some(section) = config.section(key)? else { continue };
        if let Some(enabled) = section.enabled("enabled") {
            enabled.flag()?;
            draft.set("precision", precision, enabled);
        }
        section.needless("ftc scales the loss itself, where the precision needs it");
    }
    if let Some(optimizer) = config.section("optimizer")? {
        draft.apply(optimizer, &[("type", Only("adamw adam fusedadam", "ftc takes AdamW or SGD"))])?;
        optimizer.section("params")?.map_or(Ok(()), |settings| adam(draft, settings))?;
    }
    draft.apply(config, KEYS)
}

fn adam(draft: &mut Draft, settings: &Node) -> Result<()> {
    if draft.value("train.optimizer") == Some("Sgd") {
        settings.refuse("the training config asks for SGD");
        return Ok(());
    }
    if let Some(node) = settings.get("betas") {
        let [first, second] = node.items() else { return Err(node.fault("is not a pair", "write `[0.9, 0.999]`")) };
        draft.set("train.optimizer.betas", format!("{:?}", (first.number()?, second.number()?)), node);
    }
    let keys = &[
        ("lr", Number("train.optimizer.lr")),
        ("eps", Number("train.optimizer.eps")),
        ("weight_decay", Number("train.optimizer.weight_decay")),
        ("torch_adam", Needless(OWN_KERNELS)),
        ("adam_w_mode", Only("true", "ftc's weight decay is AdamW's")),
    ];
    draft.apply(settings, keys)
}
