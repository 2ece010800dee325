//! The alignment handbook's recipes: the older ones with `dataset_mixer`, and the newer ones, which follow TRL.

use ftc_ir::Result;

use super::data::{self, DataSet};
use super::draft::Pick::Same;
use super::draft::Rule::{Choice, Count, Flag, Needless, Number, Only, Refused, Replaced};
use super::draft::{Draft, Table, quoted};
use super::node::Node;
use super::trainer::{
    self, EVALUATING, METRICS, NO_PADDING, ONLY_LOSS, OWN_KERNELS, OWN_READER, OWN_TOKENIZER, PLAIN_DPO,
    PLANNED_MEMORY, SAVING,
};
use super::{Fate, adapter, sharding};

const NO_EMPTY_SYSTEM: &str = "chats as they are, with no empty system message put first";
/// The `Trainer`'s usual number of steps between checkpoints, and between logs.
const USUAL_STEPS: u64 = 500;

const KEYS: Table = &[
    ("per_device_train_batch_size", Count("train.micro_batch")),
    ("use_flash_attention_2 use_liger_* bf16_full_eval fp16_full_eval use_logits_to_keep", Needless(OWN_KERNELS)),
    ("per_device_eval_batch_size eval_accumulation_steps", Needless(PLANNED_MEMORY)),
    ("preprocessing_num_workers dataset_kwargs eval_packing", Needless(OWN_READER)),
    ("padding_free pad_token padding_value", Needless(NO_PADDING)),
    ("bnb_4bit_quant_storage", Needless("4-bit codes are a group of their own, so there is no storage type")),
    ("model_code_revision base_model_revision", Needless("ftc runs no code from a model, and takes no adapter as one")),
    ("do_train", Only("true", "`ftc run` trains; `ftc eval` only evaluates")),
    ("do_predict generate_during_eval", Refused(ONLY_LOSS)),
    ("auto_insert_empty_system_msg", Replaced(NO_EMPTY_SYSTEM)),
    ("truncation_side truncation_mode", Only("right keep_start", "ftc keeps the start of a long record")),
    ("data_seed", Replaced("`train.seed`")),
    ("dataset_streaming", Refused("ftc does not stream data sets")),
];

const DPO_KEYS: Table = &[
    ("label_smoothing", Number("objective.label_smoothing")),
    ("rpo_alpha", Number("objective.sft_weight")),
    ("ld_alpha use_weighting reference_free sync_ref_model", Refused(PLAIN_DPO)),
];

const PAIR_KEYS: Table = &[
    ("beta", Number("objective.beta")),
    ("max_prompt_length max_completion_length", Replaced("`data.max_len`, which bounds a prompt with its response")),
];

pub(super) fn translate(draft: &mut Draft, config: &Node, accelerate: Option<&str>) -> Result<()> {
    let older = config.peek("dataset_mixer").is_some();
    trainer::places(draft, config, "model_name_or_path")?;
    precision(draft, config)?;
    records(draft, config, older)?;
    training(draft, config)?;
    draft.apply(config, KEYS)?;
    draft.apply(config, trainer::KEYS)?;
    sharding::translate(draft, config, accelerate)?;

    if let Some(node) = config.enabled("use_peft") {
        draft.set("adapter", if node.flag()? { "Lora" } else { "Full" }, node);
    }
    objective(draft, config, older)?;
    adapter::translate(draft, config)?;
    quantization(draft, config)?;
    if draft.value("adapter") == Some("Lora") {
        draft.defaults(&[("adapter.rank", "16"), ("adapter.alpha", "32.0"), ("adapter.dropout", "0.05")]);
    }
    if older && config.peek("auto_insert_empty_system_msg").is_none() {
        draft.absent(config, "auto_insert_empty_system_msg", Fate::Replaced, NO_EMPTY_SYSTEM);
    }
    let switched_off = config.peek("bf16").is_some();
    let output = quoted(&draft.files.output("trainer_output"));
    draft.defaults(&[
        ("precision", if older || switched_off { "F32" } else { "Bf16" }),
        ("data.text_files", "Lines"),
        ("data.max_len", "1024"),
        ("data.overlong", "Truncate"),
        ("data.prompt_format", "Plain"),
        ("train.micro_batch", "8"),
        ("train.optimizer", "AdamW"),
        ("train.schedule", "Linear"),
        ("output.dir", &output),
    ]);
    Ok(())
}

fn precision(draft: &mut Draft, config: &Node) -> Result<()> {
    for (key, precision) in [("bf16", "Bf16"), ("fp16", "F16")] {
        if let Some(node) = config.enabled(key) {
            node.flag().map(|_| draft.set("precision", precision, node))?;
        }
    }
    let types = [("bfloat16", Same("Bf16")), ("float16", Same("F16")), ("float32", Same("F32"))];
    match config.get("dtype torch_dtype") {
        Some(node) if node.is("auto") || draft.value("precision").is_some() => {
            node.needless("`precision` sets every type")
        }
        Some(node) => draft.choose("precision", &types, node)?,
        None => {}
    }
    Ok(())
}

fn records(draft: &mut Draft, config: &Node, older: bool) -> Result<()> {
    let strategy = config.get(EVALUATING.strategy).is_some_and(|node| !node.is_off());
    let at_end = config.enabled("do_eval").inspect(|node| node.needless("ftc evaluates if there are records for it"));
    let evaluates = strategy || (older && at_end.is_some());
    match (config.section("dataset_mixer")?, config.section("dataset_mixture")?) {
        (Some(section), _) => mixer(draft, config, section, evaluates)?,
        (_, Some(section)) => mixture(draft, config, section)?,
        _ => named(draft, config, evaluates)?,
    }
    let unused = "dataset_name dataset_config dataset_train_split dataset_test_split";
    config.all(unused).into_iter().for_each(|node| node.needless("it selects no records here"));
    match config.get("dataset_text_field text_column") {
        Some(node) if node.is("text") => node.needless("ftc finds this column itself"),
        Some(node) => draft.set("data.columns", format!("{{{}: \"text\"}}", quoted(node.text()?)), node),
        None => {}
    }
    if let Some(node) = config.get("max_seq_length max_length") {
        draft.set("data.max_len", node.count()?, node);
    }
    if let Some(node) = config.get("chat_template") {
        draft.set("data.chat_template", quoted(node.text()?), node);
    }
    if let Some(node) = config.get("eos_token") {
        draft.set("model.special_tokens", format!("{{\"eos_token\": {}}}", quoted(node.text()?)), node);
    }
    match config.get("tokenizer_name_or_path") {
        Some(node) if node.scalar() == config.peek("model_name_or_path").and_then(Node::scalar) => {
            node.needless("it is the model");
        }
        Some(node) => node.refuse(OWN_TOKENIZER),
        None => {}
    }
    Ok(())
}

fn data_set<'a>(draft: &Draft, entry: &'a Node, named_by: &'a Node, name: &str) -> DataSet<'a> {
    DataSet::new(entry, named_by, vec![draft.files.input(name)])
}

/// Data sets with their shares, and the splits that they all have.
fn mixer(draft: &mut Draft, config: &Node, mixer: &Node, evaluates: bool) -> Result<()> {
    let listed = config.get("dataset_splits");
    let (mut train, mut test) = (None, None);
    for split in listed.map_or(&[][..], Node::items) {
        match (split.text()?.contains("train"), split.text()?.contains("test")) {
            (true, _) if train.is_none() => train = Some(split),
            (false, true) if !evaluates => split.needless("nothing is evaluated"),
            (false, true) if test.is_none() => test = Some(split),
            _ => split.refuse("a spec has one split to train on, and one to evaluate"),
        }
    }
    let mut configs = config.enabled("dataset_configs").map_or(&[][..], Node::items).iter();
    let mut sets = Vec::new();
    for entry in mixer.pending() {
        let config = configs.next().filter(|node| !node.is_null());
        sets.push(DataSet { config, split: train, share: Some(entry), ..data_set(draft, entry, entry, &entry.key) });
    }
    data::set_sources(draft, config, &sets, &[])?;
    match test {
        Some(node) => draft.set("data.eval_split", quoted(node.text()?), node),
        None if evaluates && listed.is_none() => draft.defaults(&[("data.eval_split", "\"test\"")]),
        None => {}
    }
    Ok(())
}

fn mixture(draft: &mut Draft, config: &Node, mixture: &Node) -> Result<()> {
    let mut sets = Vec::new();
    for entry in mixture.enabled("datasets").map_or(&[][..], Node::items) {
        let id = entry.map()?.get("id").ok_or_else(|| entry.fault("has no `id`", "name a hub data set or a folder"))?;
        let (config, split, share) = (entry.get("config"), entry.get("split"), entry.get("weight"));
        sets.push(DataSet { config, split, share, ..data_set(draft, entry, id, id.text()?) });
    }
    let held_out = mixture.enabled("test_split_size");
    // Recipes pool a data set's splits and draw anew from them. Its own test split serves the same end.
    if let (Some(size), [train, test]) = (held_out, &sets[..])
        && (&train.paths, train.config_name()) == (&test.paths, test.config_name())
        && test.split_name().starts_with("test")
    {
        size.replaced("the data set's own test split, which is then not trained on");
        test.split.inspect(|node| draft.set("data.eval_split", quoted(test.split_name()), node));
        test.entry.needless("it is as in training");
        sets.pop();
    } else if let Some(size) = held_out {
        data::hold_out(draft, size)?;
    }
    data::set_sources(draft, config, &sets, &[])?;
    for set in sets {
        draft.apply(set.entry, &[("columns", Needless("ftc reads only the columns of a record's shape"))])?;
    }
    draft.apply(mixture, &[("seed", Needless("`train.seed` orders the records"))])
}

fn named(draft: &mut Draft, config: &Node, evaluates: bool) -> Result<()> {
    let mut sets = Vec::new();
    if let Some(name) = config.get("dataset_name") {
        let (config, split) = (config.get("dataset_config"), config.get("dataset_train_split"));
        sets.push(DataSet { config, split, ..data_set(draft, name, name, name.text()?) });
    }
    data::set_sources(draft, config, &sets, &[])?;
    match config.get("dataset_test_split") {
        Some(node) if evaluates => draft.set("data.eval_split", quoted(node.text()?), node),
        None if evaluates => draft.defaults(&[("data.eval_split", "\"test\"")]),
        _ => {}
    }
    Ok(())
}

fn training(draft: &mut Draft, config: &Node) -> Result<()> {
    trainer::duration(draft, config)?;
    if draft.value("train.steps").is_none() {
        draft.defaults(&[("train.epochs", "3")]);
    }
    trainer::optimizer(draft, config)?;
    // Here 0 steps of warm-up leave the ratio to decide.
    config.enabled("warmup_steps");
    trainer::schedule(draft, config)?;
    match (config.get(SAVING.strategy), config.enabled(SAVING.steps)) {
        (Some(strategy), _) => SAVING.by_strategy(draft, config, strategy, USUAL_STEPS)?,
        (None, Some(steps)) => SAVING.by_steps(draft, steps)?,
        (None, None) => draft.defaults(&[(SAVING.every, &USUAL_STEPS.to_string())]),
    }
    trainer::checkpoints_kept(draft, config)?;
    if SAVING.is_set(draft) {
        draft.assume("output.keep", 1000, "the handbook keeps every checkpoint");
    }
    if let (true, Some(strategy)) = (trainer::evaluates(draft, config)?, config.get(EVALUATING.strategy)) {
        let logging = config.peek("logging_steps").and_then(|node| node.count().ok());
        EVALUATING.by_strategy(draft, config, strategy, logging.unwrap_or(USUAL_STEPS))?;
    }
    EVALUATING.dismiss(config, "no `eval_strategy` is set");
    match config.get("report_to") {
        Some(node) if node.items().iter().all(|item| item.is("tensorboard none")) => {
            node.needless("ftc does so anyway")
        }
        Some(node) => node.replaced(METRICS),
        None => {}
    }
    Ok(())
}

/// The handbook's script decides the objective, and a recipe only hints at its script.
fn objective(draft: &mut Draft, config: &Node, older: bool) -> Result<()> {
    let loss = config.peek("loss_type").filter(|node| !node.is("nll dft"));
    let Some(hint) = config.peek("beta").or(config.peek("max_prompt_length")).or(loss) else {
        for node in config.all("assistant_only_loss completion_only_loss") {
            match node.flag()? {
                true => draft.set("data.train_on", "Response", node),
                false => node.needless("switched off"),
            }
        }
        draft.apply(config, &[("packing", Flag("data.packing")), ("loss_type", Only("nll", "ftc's SFT is plain"))])?;
        if older {
            draft.assume("data.packing", true, "the handbook's older script always packs");
            draft.assume("data.overlong", "Split", "its packing carries a long text on into the next sequence");
        }
        match config.get("packing_strategy").filter(|node| node.is("bfd_split bfd-requeue wrapped")) {
            Some(node) if draft.value("data.packing") != Some("true") => node.needless("nothing is packed"),
            Some(node) => {
                node.replaced("packs of whole records, in which a long text is split and another long record is cut");
                draft.set("data.overlong", "Split", node);
            }
            None => {}
        }
        draft.apply(config, &[("packing_strategy", Only("ffd bfd", "ftc knows no such way to pack"))])?;
        draft.assume("data.train_on", "All", "the handbook trains all of a chat; `Response` trains only the replies");
        draft.defaults(&[("train.optimizer.lr", "2e-5")]);
        return Ok(());
    };
    let names = ["output_dir", "hub_model_id"].map(|key| config.peek(key).and_then(Node::scalar));
    if names.into_iter().flatten().any(|name| name.to_lowercase().contains("orpo")) {
        draft.assume("objective", "Orpo", "by its output's name, the recipe is for ORPO");
    } else {
        draft.assume("objective", "Dpo", &format!("`{}` marks a DPO recipe", hint.path));
        trainer::dpo_loss(draft, config.get("loss_type"))?;
        draft.apply(config, DPO_KEYS)?;
    }
    match config.get("disable_dropout") {
        Some(node) if !node.flag()? => node.needless("switched off"),
        node => {
            node.inspect(|node| draft.set("model.dropout", "0.0", node));
            adapter::without_dropout(draft, config);
        }
    }
    if older && draft.value("objective") == Some("Dpo") && config.peek("optim").is_none() {
        draft.absent(config, "optim", Fate::Refused, "the handbook's older DPO uses RMSprop; the spec has AdamW");
    }
    draft.defaults(&[("train.optimizer.lr", "1e-6")]);
    draft.apply(config, PAIR_KEYS)
}

fn quantization(draft: &mut Draft, config: &Node) -> Result<()> {
    let Some(node) = config.enabled("load_in_4bit") else {
        return draft.apply(config, &[("bnb_4bit_quant_type use_bnb_nested_quant", Needless("nothing is quantized"))]);
    };
    let keys = &[
        ("bnb_4bit_quant_type", Choice("quantize", &[("nf4", Same("Nf4")), ("fp4", Same("Fp4"))])),
        ("use_bnb_nested_quant", Flag("quantize.double_quant")),
    ];
    node.flag().and_then(|_| draft.apply(config, keys))?;
    draft.set("quantize", draft.value("quantize").unwrap_or("Nf4").to_owned(), node);
    draft.defaults(&[("quantize.double_quant", "false")]);
    Ok(())
}
