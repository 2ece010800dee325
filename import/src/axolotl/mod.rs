//! Axolotl's configs.

mod datasets;
mod formats;
mod keys;
mod templates;
mod unfrozen;

use std::collections::BTreeMap;

use ftc_ir::{Diagnostic, Result};

use super::draft::Pick::Same;
use super::draft::Rule::{Choice, Flag, Names, Needless};
use super::draft::{Draft, list, map, quoted};
use super::node::Node;
use super::trainer::{self, Cadence, EVALUATING, OWN_KERNELS, SAVING};
use super::{Fate, adapter, sharding};

/// The plugins that only swap kernels.
const KERNEL_PLUGINS: [&str; 3] = ["LigerPlugin", "CutCrossEntropyPlugin", "KernelsPlugin"];

pub(super) fn translate(draft: &mut Draft, config: &Node, accelerate: Option<&str>) -> Result<()> {
    trainer::places(draft, config, "base_model")?;
    precision(draft, config)?;
    datasets::translate(draft, config)?;
    tokens(draft, config)?;
    training(draft, config)?;
    plugins(config)?;
    stored_quantization(draft, config)?;
    draft.apply(config, keys::KEYS)?;
    draft.apply(config, trainer::KEYS)?;
    mesh(draft, config)?;
    sharding::translate(draft, config, accelerate)?;

    method(draft, config)?;
    unfrozen::translate(draft, config)?;
    model_config(draft, config)?;
    if draft.value("train.optimizer.lr").is_none() {
        let remedy = "add one, such as `learning_rate: 2e-4`; Axolotl needs it too";
        return Err(Diagnostic::new("the config has no `learning_rate`", remedy).at(&config.file));
    }
    let output = quoted(&draft.files.output("model-out"));
    draft.defaults(&[
        ("precision", "Bf16"),
        ("data.text_files", "Lines"),
        ("data.max_len", "512"),
        ("data.overlong", "Drop"),
        ("train.optimizer", "AdamW"),
        ("output.dir", &output),
        ("output.keep", "4"),
    ]);
    Ok(())
}

fn precision(draft: &mut Draft, config: &Node) -> Result<()> {
    let auto = config.get("bf16").filter(|node| node.is("auto"));
    let switches = [("bf16 bfloat16", "Bf16"), ("fp16 float16", "F16"), ("float32", "F32")];
    for (keys, precision) in switches {
        for node in config.all(keys).into_iter().filter(|node| !node.is("auto")) {
            match (node.is("full") || node.flag()?, draft.value("precision")) {
                (false, _) => node.needless("switched off"),
                (true, Some(other)) if other != precision => node.needless("another type overrules it"),
                (true, _) => draft.set("precision", precision, node),
            }
        }
    }
    match auto {
        Some(node) if draft.value("precision").is_some() => node.needless("another type overrules it"),
        Some(node) => draft.set("precision", "Bf16", node),
        None if config.peek("bf16").is_some() => draft.assume("precision", "F32", "no 16-bit type is switched on"),
        None => {}
    }
    Ok(())
}

fn tokens(draft: &mut Draft, config: &Node) -> Result<()> {
    let special = config.section("special_tokens")?;
    let roles = special.map_or(Vec::new(), |special| special.all("bos_token eos_token pad_token unk_token"));
    let texts = roles.iter().map(|node| Ok((node.key.clone(), node.text()?.to_owned())));
    draft.gather("model.special_tokens", map(&texts.collect::<Result<BTreeMap<_, _>>>()?), &roles);
    let mut from = Vec::new();
    // This is the order in which Axolotl gives ids.
    match config.enabled("tokens") {
        Some(node) if node.is_map() => node.refuse("it takes a list; named tokens go in `special_tokens`"),
        node => from.extend(node),
    }
    from.extend(special.and_then(|special| special.enabled("additional_special_tokens")));
    let mut tokens = Vec::new();
    for token in from.iter().flat_map(|node| node.items()).map(Node::text) {
        tokens.extend(Some(token?).filter(|token| !tokens.contains(token)));
    }
    draft.gather("model.add_tokens", list(&tokens), &from);
    Ok(())
}

fn training(draft: &mut Draft, config: &Node) -> Result<()> {
    trainer::duration(draft, config)?;
    trainer::optimizer(draft, config)?;
    if trainer::schedule(draft, config)? {
        draft.assume("train.warmup", "Ratio(0.03)", "Axolotl's default, which it caps at 100 steps");
    }
    if let Some(setting) = draft.settings.get_mut("train.warmup").filter(|setting| setting.ron == "Steps(1)") {
        (setting.ron, setting.origin) = ("Steps(2)".to_owned(), "warmup_steps, which Axolotl raises to 2".to_owned());
    }
    match config.get("batch_size") {
        Some(node) if config.peek("gradient_accumulation_steps").is_some() => {
            node.needless("`gradient_accumulation_steps` overrules it");
        }
        Some(node) => {
            let micro_batch = config.peek("micro_batch_size").map_or(Ok(1), Node::count)?;
            draft.set("train.accumulate", node.count()? / micro_batch.max(1), node);
        }
        None => {}
    }
    if let Some(node) = config.get("gradient_accumulation_steps").filter(|node| node.count().is_ok_and(|it| it > 1)) {
        node.replaced("`train.accumulate`, whose loss is the mean over a step's tokens, not of its passes' means");
        draft.set("train.accumulate", node.count()?, node);
    }
    if !cadence(draft, config, &SAVING, "saves_per_epoch")? {
        draft.defaults(&[(SAVING.per_epoch, "1")]);
    }
    if trainer::evaluates(draft, config)? && cadence(draft, config, &EVALUATING, "evals_per_epoch")? {
        draft.defaults(&[("train.eval_at_start", "true")]);
    }
    trainer::checkpoints_kept(draft, config)
}

/// Returns whether a key settles it.
fn cadence(draft: &mut Draft, config: &Node, cadence: &Cadence, per_epoch: &'static str) -> Result<bool> {
    let node = match (config.enabled(per_epoch), config.enabled(cadence.steps), config.get(cadence.strategy)) {
        (Some(node), ..) => node.count().map(|count| draft.set(cadence.per_epoch, count, node)).map(|()| node)?,
        (_, Some(node), _) => cadence.by_steps(draft, node).map(|()| node)?,
        (.., Some(node)) => cadence.by_strategy(draft, config, node, 500).map(|()| node)?,
        _ => return Ok(false),
    };
    cadence.dismiss(config, &format!("`{}` overrules it", node.path));
    Ok(true)
}

fn plugins(config: &Node) -> Result<()> {
    let Some(plugins) = config.enabled("plugins") else { return Ok(()) };
    for plugin in plugins.items() {
        match plugin.text()?.rsplit('.').next() {
            Some(name) if KERNEL_PLUGINS.contains(&name) => plugin.needless(OWN_KERNELS),
            Some("SwanLabPlugin") => plugin.replaced(trainer::METRICS),
            _ => plugin.refuse("ftc runs no plugins"),
        }
    }
    Ok(())
}

/// FSDP 2's groups of ranks.
fn mesh(draft: &mut Draft, config: &Node) -> Result<()> {
    let sizes = [config.get("dp_shard_size"), config.get("dp_replicate_size")];
    let [group, copies] = sizes.map(|node| node.map_or(Ok(1), Node::count));
    let (group, copies) = (group?, copies?);
    let from = Vec::from_iter(sizes.into_iter().flatten());
    draft.gather("target.ranks", group.saturating_mul(copies).to_string(), &from);
    match (group, copies) {
        (2.., 2..) => draft.gather("sharding.strategy", format!("Hybrid(group: {group})"), &from),
        (_, 2..) => draft.gather("sharding.strategy", "Replicate".to_owned(), &from),
        _ => {}
    }
    Ok(())
}

fn objective(draft: &mut Draft, config: &Node) -> Result<()> {
    if let Some(node) = config.enabled("rl") {
        draft.choose(
            "objective",
            &[("dpo ipo", Same("Dpo")), ("orpo", Same("Orpo")), ("simpo", Same("Simpo")), ("kto", Same("Kto"))],
            node,
        )?;
        if node.is("ipo") {
            draft.assume("objective.loss", "Ipo", &node.path);
        }
    }
    if draft.value("objective").is_some() {
        adapter::without_dropout(draft, config);
        draft.apply(config, keys::PAIR_KEYS)?;
    }
    if draft.value("objective") == Some("Kto") {
        draft.apply(config, keys::KTO_KEYS)?;
    }
    if draft.value("objective") == Some("Simpo") {
        draft.apply(config, keys::SIMPO_KEYS)?;
        draft.defaults(&[("objective.beta", "0.1"), ("objective.sft_weight", "1.0")]);
    }
    if draft.value("objective") == Some("Dpo") {
        trainer::dpo_loss(draft, config.get("dpo_loss_type"))?;
        draft.apply(config, keys::DPO_KEYS)?;
    }
    draft.apply(
        config,
        &[("rl_beta dpo_* kto_* rpo_alpha orpo_alpha simpo_gamma cpo_alpha", Needless("it is for another objective"))],
    )
}

/// The objective, the adapter and the quantization.
fn method(draft: &mut Draft, config: &Node) -> Result<()> {
    let adapter = config.enabled("adapter");
    if let Some(node) = adapter {
        draft.choose("adapter", &[("lora", Same("Lora")), ("qlora", Same("Lora"))], node)?;
    }
    objective(draft, config)?;
    adapter::translate(draft, config)?;
    if adapter.is_none() && draft.model.is_quantized() {
        draft.assume("quantize", "Off", "the checkpoint's codes cannot train, so they are decoded");
    }

    let (four_bit, settings) = (config.enabled("load_in_4bit"), config.section("bnb_config_kwargs")?);
    let Some(qlora) = adapter.filter(|node| node.is("qlora")) else {
        let by = "unquantized weights, as Axolotl quantizes only for `adapter: qlora`";
        [four_bit, settings].into_iter().flatten().for_each(|node| node.replaced(by));
        return Ok(());
    };
    if draft.model.has_experts() && config.peek("quantize_moe_experts").is_none_or(Node::is_off) {
        draft.absent(
            config,
            "quantize_moe_experts",
            Fate::Replaced,
            "4-bit experts too; Axolotl would keep them in 16 bits",
        );
    }
    if let Some(settings) = settings {
        let keys = &[
            ("bnb_4bit_quant_type", Choice("quantize", &[("nf4", Same("Nf4")), ("fp4", Same("Fp4"))])),
            ("bnb_4bit_use_double_quant", Flag("quantize.double_quant")),
            ("llm_int8_skip_modules", Names("quantize.skip")),
            ("bnb_4bit_quant_storage bnb_4bit_compute_dtype", Needless("ftc derives every type from `precision`")),
            ("llm_int8_threshold llm_int8_has_fp16_weight", Needless("it is for 8 bits")),
        ];
        draft.apply(settings, keys)?;
    }
    match four_bit {
        Some(node) if node.flag()? && draft.value("quantize").is_some() => node.judge(Fate::Translated, "quantize"),
        _ if draft.value("quantize").is_some() => {}
        node => draft.set("quantize", "Nf4", node.unwrap_or(qlora)),
    }
    Ok(())
}

/// What becomes of a checkpoint's MXFP4 experts.
fn stored_quantization(draft: &mut Draft, config: &Node) -> Result<()> {
    let Some(kind) = config.get("model_quantization_config").filter(|kind| kind.is("Mxfp4Config")) else {
        return Ok(());
    };
    match config.section("model_quantization_config_kwargs")?.and_then(|settings| settings.enabled("dequantize")) {
        Some(switch) => draft.gather("quantize", "Off".to_owned(), &[kind, switch]),
        None => kind.needless("ftc keeps MXFP4 weights as they are"),
    }
    Ok(())
}

/// Changes to the model's `config.json`.
fn model_config(draft: &mut Draft, config: &Node) -> Result<()> {
    const FIELD: &str = "model.router_loss";
    let Some(section) = config.section("model_config overrides_of_model_config")? else { return Ok(()) };
    if let Some(switch) = section.get("output_router_logits") {
        match (switch.flag()?, section.get("router_aux_loss_coef"), draft.model.number("router_aux_loss_coef")) {
            (false, weight, _) => {
                weight.inspect(|weight| weight.needless("`output_router_logits` is off"));
                draft.set(FIELD, "0.0", switch);
            }
            (true, Some(weight), _) => draft.gather(FIELD, format!("{:?}", weight.number()?), &[switch, weight]),
            (true, None, Some(weight)) => draft.set(FIELD, format!("{weight:?}"), switch),
            (true, None, None) => {
                switch.replaced("a weight of 0.001; set `router_loss` to the model's own `router_aux_loss_coef`");
                draft.set(FIELD, "0.001", switch);
            }
        }
    }
    draft.apply(section, &[("use_cache use_mamba_kernels", Needless(OWN_KERNELS))])?;
    section.refuse(keys::OWN_CONFIG);
    Ok(())
}
