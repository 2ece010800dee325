//! The keys that both tools pass on to the `Trainer` of transformers.

use ftc_ir::Result;

use super::draft::Pick::{Far, Near, Same};
use super::draft::Rule::{Choice, Count, Flag, Needless, Number, Only, Refused, Replaced};
use super::draft::{Draft, Pick, Table, quoted};
use super::node::Node;

pub(super) const OWN_KERNELS: &str = "ftc has its own kernels";
pub(super) const PLANNED_MEMORY: &str = "ftc plans its memory and its transfers";
pub(super) const NO_PADDING: &str = "ftc never pads";
pub(super) const OWN_READER: &str = "ftc reads, tokenizes and caches data itself";
pub(super) const METRICS: &str = "metrics.jsonl and TensorBoard files in the output folder";
pub(super) const OWN_TOKENIZER: &str = "ftc uses the tokenizer in the model's folder";
pub(super) const ONLY_LOSS: &str = "ftc evaluates the loss alone";
pub(super) const OWN_LAUNCHER: &str = "ftc starts and connects its own ranks";
pub(super) const PLAIN_DPO: &str = "ftc's DPO has one loss, a fixed reference and no weights on records";
const PLAIN_SCHEDULE: &str = "ftc's schedules take no setting but `min_lr_ratio`";

const DPO_LOSSES: &[(&str, Pick)] =
    &[("sigmoid", Same("Sigmoid")), ("hinge", Same("Hinge")), ("ipo", Same("Ipo")), ("apo_zero", Same("ApoZero"))];

const EIGHT_BIT: &str = "adamw_8bit adamw_bnb_8bit paged_adamw_8bit adamw_torch_8bit ao_adamw_8bit";
const FEWER_BITS: &str = "adamw_torch_4bit ao_adamw_4bit ao_adamw_fp8";

const OPTIMIZERS: &[(&str, Pick)] = &[
    ("adamw_torch adamw_torch_fused adamw_hf adamw_apex_fused adamw_torch_xla paged_adamw_32bit", Same("AdamW")),
    (EIGHT_BIT, Same("AdamW")),
    (FEWER_BITS, Near("AdamW", "AdamW with 8-bit state")),
    ("adamw_anyprecision optimi_adamw flash_adamw", Near("AdamW", "AdamW with f32 state")),
    ("muon", Same("Muon")),
    ("sgd", Same("Sgd")),
];

const SCHEDULES: &[(&str, Pick)] = &[
    ("cosine cosine_with_min_lr", Same("Cosine")),
    ("linear", Same("Linear")),
    ("constant constant_with_warmup", Same("Constant")),
    ("cosine_warmup_with_min_lr cosine_with_restarts", Far("Cosine", PLAIN_SCHEDULE)),
];

pub(super) const KEYS: Table = &[
    ("learning_rate", Number("train.optimizer.lr")),
    ("weight_decay", Number("train.optimizer.weight_decay")),
    ("adam_epsilon", Number("train.optimizer.eps")),
    ("max_grad_norm", Number("train.clip")),
    ("gradient_accumulation_steps", Count("train.accumulate")),
    ("seed", Count("train.seed")),
    (
        "gradient_checkpointing",
        Choice(
            "train.recompute",
            &[
                ("true yes on", Same("Layers")),
                ("false no off", Same("Never")),
                (
                    "offload offload_disk unsloth",
                    Near("Layers", "`recompute: Layers`, with the inputs on the host if they must be"),
                ),
            ],
        ),
    ),
    ("gradient_checkpointing_* torch_empty_cache_steps low_cpu_mem_usage", Needless(PLANNED_MEMORY)),
    ("ddp ddp_* local_rank", Needless(OWN_LAUNCHER)),
    ("activation_offloading", Replaced("`sharding.offload`, which offloads as many layers as need it")),
    ("attn_implementation tf32 torch_compile* use_cache", Needless(OWN_KERNELS)),
    ("trust_remote_code", Needless("ftc runs no code from a model or a data set")),
    ("auto_find_batch_size", Replaced("the batch as it is given; `ftc compile` says if that does not fit")),
    ("pad_to_multiple_of", Needless(NO_PADDING)),
    ("group_by_length", Replaced("a random order, since with no padding to save, sorting only skews the steps")),
    ("accelerator_config", Replaced("ftc's own order of records, and its own division of them among the ranks")),
    ("dataloader_drop_last", Refused("an epoch's last step takes what is left")),
    ("dataloader_* dataset_num_proc remove_unused_columns", Needless(OWN_READER)),
    ("logging_* log_* debug disable_tqdm include_tokens_per_second run_name", Needless("ftc logs every step")),
    ("push_to_hub hub_*", Replaced("the output folder, which `hf upload` can publish")),
    ("resume_from_checkpoint auto_resume_from_checkpoints", Replaced("`ftc run --resume`, for ftc's own checkpoints")),
    ("overwrite_output_dir", Replaced("`ftc run --overwrite`")),
    ("save_safetensors save_only_model save_on_each_node", Needless("ftc saves resumable state, then safetensors")),
    ("load_best_model_at_end", Replaced("`ftc export --checkpoint best`")),
    ("metric_for_best_model", Only("loss eval_loss", "ftc ranks checkpoints by their evaluation loss")),
    ("greater_is_better", Only("false", "ftc ranks checkpoints by their evaluation loss")),
    ("cosine_constant_lr_ratio lr_quadratic_warmup", Refused(PLAIN_SCHEDULE)),
    ("optim_args optim_target_modules", Refused("ftc's optimizers take no such settings")),
    ("neftune_noise_alpha noisy_embedding_alpha", Refused("ftc adds no noise to embeddings")),
    ("label_smoothing_factor", Refused("ftc smooths only DPO's labels")),
    ("average_tokens_across_devices", Only("true", "ftc's loss is the mean over all the tokens of a step")),
    ("precompute_ref_*", Needless("ftc scores the reference once, before the first step")),
    ("load_in_8bit", Replaced("unquantized weights; `quantize: Nf4()` takes less memory than 8 bits")),
];

/// The model's source and the output folder.
pub(super) fn places(draft: &mut Draft, config: &Node, model: &'static str) -> Result<()> {
    if let Some(node) = config.get(model) {
        draft.set("model.source", quoted(&draft.files.input(node.text()?)), node);
    }
    match config.get("revision_of_model model_revision") {
        Some(node) if node.is("main") => node.needless("ftc does so anyway"),
        Some(node) => draft.set("model.revision", quoted(node.text()?), node),
        None => {}
    }
    if let Some(node) = config.get("output_dir") {
        draft.set("output.dir", quoted(&draft.files.output(node.text()?)), node);
    }
    Ok(())
}

pub(super) fn duration(draft: &mut Draft, config: &Node) -> Result<()> {
    match config.get("max_steps") {
        Some(node) if node.number()? <= 0.0 => node.needless("switched off"),
        Some(node) => draft.set("train.steps", node.count()?, node),
        None => {}
    }
    match config.get("num_epochs num_train_epochs") {
        Some(node) if draft.value("train.steps").is_some() => node.needless("`max_steps` overrules it"),
        Some(node) if node.number()?.fract() > 0.0 => {
            node.refuse("ftc counts whole epochs, so the spec rounds up; `train.steps` can stop sooner");
            draft.set("train.epochs", node.number()?.ceil(), node);
        }
        Some(node) => draft.set("train.epochs", node.count()?, node),
        None => {}
    }
    Ok(())
}

pub(super) fn optimizer(draft: &mut Draft, config: &Node) -> Result<()> {
    if let Some(node) = config.get("optimizer optim") {
        draft.choose("train.optimizer", OPTIMIZERS, node)?;
        if [EIGHT_BIT, FEWER_BITS].into_iter().flat_map(str::split_whitespace).any(|name| node.is(name)) {
            draft.assume("train.optimizer.bits", 8, &node.path);
        }
    }
    if draft.value("train.optimizer") == Some("Sgd") {
        let keys = &[("adam_*", Needless("the optimizer is SGD")), ("weight_decay", Refused("ftc's SGD has no decay"))];
        return draft.apply(config, keys);
    }
    let betas = [config.get("adam_beta1"), config.get("adam_beta2")];
    let [first, second] =
        [(betas[0], 0.9), (betas[1], 0.999)].map(|(node, usual)| node.map_or(Ok(usual), Node::number));
    let from = Vec::from_iter(betas.into_iter().flatten());
    draft.gather("train.optimizer.betas", format!("{:?}", (first?, second?)), &from);
    Ok(())
}

/// The rate that the schedule ends at: Axolotl's share, or the share or the rate that `Trainer` takes.
fn floor(draft: &mut Draft, config: &Node) -> Result<()> {
    const FIELD: &str = "train.min_lr_ratio";
    draft.apply(config, &[("cosine_min_lr_ratio", Number(FIELD))])?;
    let Some(settings) = config.section("lr_scheduler_kwargs")? else { return Ok(()) };
    if let Some((least, rate)) = settings.get("min_lr").zip(config.peek("learning_rate")) {
        draft.set(FIELD, format!("{:?}", least.number()? / rate.number()?), least);
    }
    draft.apply(settings, &[("min_lr_rate", Number(FIELD)), ("*", Refused(PLAIN_SCHEDULE))])
}

/// DPO's `loss_type`, which may be a list of one.
pub(super) fn dpo_loss(draft: &mut Draft, node: Option<&Node>) -> Result<()> {
    match node.map(Node::items) {
        Some([loss]) => draft.choose("objective.loss", DPO_LOSSES, loss),
        _ => {
            node.inspect(|node| node.refuse(PLAIN_DPO));
            Ok(())
        }
    }
}

/// Returns whether the schedule has room for a warm-up.
pub(super) fn schedule(draft: &mut Draft, config: &Node) -> Result<bool> {
    if let Some(node) = config.get("lr_scheduler lr_scheduler_type") {
        draft.choose("train.schedule", SCHEDULES, node)?;
        if node.is("constant") {
            let keys = "warmup_steps warmup_ratio cosine_min_lr_ratio lr_scheduler_kwargs";
            config.all(keys).into_iter().for_each(|node| node.needless("`constant` has no warm-up and no floor"));
            return Ok(false);
        }
    }
    floor(draft, config)?;
    if let Some(node) = config.get("warmup_steps warmup_ratio") {
        let number = node.number()?;
        let is_ratio = node.key == "warmup_ratio" || (number > 0.0 && number < 1.0);
        let ron = if is_ratio { format!("Ratio({number:?})") } else { format!("Steps({})", node.count()?) };
        draft.set("train.warmup", ron, node);
    }
    Ok(true)
}

/// The keys that say how often something happens, and the spec's fields for it.
pub(super) struct Cadence {
    pub strategy: &'static str,
    pub steps: &'static str,
    pub every: &'static str,
    pub per_epoch: &'static str,
}

pub(super) const SAVING: Cadence = Cadence {
    strategy: "save_strategy",
    steps: "save_steps",
    every: "output.save_every",
    per_epoch: "output.saves_per_epoch",
};

pub(super) const EVALUATING: Cadence = Cadence {
    strategy: "eval_strategy evaluation_strategy",
    steps: "eval_steps",
    every: "train.eval_every",
    per_epoch: "train.evals_per_epoch",
};

impl Cadence {
    pub fn is_set(&self, draft: &Draft) -> bool {
        draft.value(self.every).or(draft.value(self.per_epoch)).is_some()
    }

    /// Marks the keys that are left as having no effect.
    pub fn dismiss(&self, config: &Node, why: &str) {
        [self.strategy, self.steps].into_iter().flat_map(|keys| config.all(keys)).for_each(|node| node.needless(why));
    }

    /// A number of steps, or below 1 a share of all the steps.
    pub fn by_steps(&self, draft: &mut Draft, node: &Node) -> Result<()> {
        let known = |field| draft.value(field).and_then(|count| count.parse::<f64>().ok());
        match (node.number()?, known("train.steps"), known("train.epochs")) {
            (share, ..) if share <= 0.0 || share >= 1.0 => draft.set(self.every, node.count()?, node),
            (share, Some(steps), _) => draft.set(self.every, (share * steps).ceil(), node),
            (share, None, epochs) => {
                node.replaced(format!("the nearest whole `{}`", self.per_epoch));
                draft.set(self.per_epoch, (1.0 / (share * epochs.unwrap_or(1.0))).round().clamp(1.0, 1e9), node);
            }
        }
        Ok(())
    }

    /// Follows a strategy as the `Trainer` does. `usual` is the number of steps where no key gives one.
    pub fn by_strategy(&self, draft: &mut Draft, config: &Node, strategy: &Node, usual: u64) -> Result<()> {
        match config.enabled(self.steps) {
            Some(steps) if strategy.is("steps") => {
                self.by_steps(draft, steps)?;
                strategy.needless(format!("`{}` says as much", steps.path));
            }
            None if strategy.is("steps") => draft.set(self.every, usual, strategy),
            _ if strategy.is("epoch") => draft.set(self.per_epoch, 1, strategy),
            _ if strategy.is_off() => strategy.needless("switched off"),
            _ => strategy.refuse("ftc has the strategies no, steps and epoch"),
        }
        self.dismiss(config, &format!("`{}` overrules it", strategy.path));
        Ok(())
    }
}

pub(super) fn checkpoints_kept(draft: &mut Draft, config: &Node) -> Result<()> {
    if let Some(node) = config.enabled("save_total_limit") {
        draft.set("output.keep", node.count()?, node);
    }
    Ok(())
}

/// Leaves no key about evaluation unjudged in a job that has no records for it.
pub(super) fn evaluates(draft: &mut Draft, config: &Node) -> Result<bool> {
    const WHY: &str = "there are no evaluation records";
    let has_records = ["data.eval_source", "data.eval_split", "data.eval_fraction"].map(|field| draft.value(field));
    if has_records == [None; 3] {
        EVALUATING.dismiss(config, WHY);
        return draft
            .apply(config, &[("evals_per_epoch eval_on_start early_stopping_patience", Needless(WHY))])
            .map(|()| false);
    }
    if let Some(node) = config.enabled("early_stopping_patience") {
        draft.set("train.patience", node.count()?, node);
    }
    draft.apply(config, &[("eval_on_start", Flag("train.eval_at_start"))]).map(|()| true)
}
