//! LoRA's keys.

use ftc_ir::Result;
use ftc_ir::dialect::has_ending;

use super::draft::Rule::{Count, Flag, Names, Needless, Number, Only, Refused};
use super::draft::{Draft, Table, list, quoted};
use super::model::Model;
use super::node::Node;
use super::trainer::{OWN_KERNELS, PLANNED_MEMORY};
use ftc_compiler::spec::Lora;

const EXPERT_LAYERS: [&str; 6] = ["gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"];
/// What `all-linear` leaves out.
const TABLES: [&str; 5] = ["embed_tokens", "lm_head", "embed_in", "embed_out", "wte"];

const KEYS: Table = &[
    ("lora_r", Count("adapter.rank")),
    ("lora_alpha", Number("adapter.alpha")),
    ("lora_dropout", Number("adapter.dropout")),
    ("peft_use_rslora use_rslora", Flag("adapter.rslora")),
    ("peft_use_dora use_dora", Flag("adapter.dora")),
    ("lora_modules_to_save", Names("adapter.train_also")),
    ("lora_fan_in_fan_out lora_task_type", Needless("ftc knows it from the model")),
    ("lora_mlp_kernel lora_qkv_kernel lora_o_kernel lora_embedding_kernel", Needless(OWN_KERNELS)),
    ("lora_on_cpu", Needless(PLANNED_MEMORY)),
    ("peft_autocast_adapter_dtype", Needless("ftc's trainable weights are always f32")),
    ("peft_ensure_weight_tying", Needless("tied weights stay tied")),
    ("peft_init_lora_weights", Only("true", "ftc starts a LoRA only as PEFT does by default")),
    ("peft_layers_*", Refused("name such layers in `adapter.targets`, as in `layers.3.self_attn.q_proj`")),
    (
        "peft peft_layer_replication peft_trainable_token_indices lora_rank_pattern \
         lora_alpha_pattern loraplus_* relora*",
        Refused("ftc has LoRA, rsLoRA and DoRA only"),
    ),
];

/// TRL, which both tools use for preferences, sets every dropout rate to 0, the adapter's too.
pub(super) fn without_dropout(draft: &mut Draft, config: &Node) {
    const WHY: &str = "TRL turns all dropout off for preferences";
    config.all("lora_dropout").into_iter().for_each(|node| node.needless(WHY));
    draft.assume("model.dropout", "0.0", WHY);
    if draft.value("adapter") == Some("Lora") {
        draft.assume("adapter.dropout", "0.0", WHY);
    }
}

/// Reads the adapter's keys, once `adapter` itself is settled.
pub(super) fn translate(draft: &mut Draft, config: &Node) -> Result<()> {
    if draft.value("adapter") != Some("Lora") {
        draft.defaults(&[("adapter", "Full")]);
        let keys = KEYS
            .iter()
            .map(|(keys, _)| *keys)
            .chain(["lora_target_modules lora_target_linear lora_target_parameters lora_model_dir"]);
        keys.flat_map(|keys| config.all(keys)).for_each(|node| node.needless("there is no adapter"));
        return Ok(());
    }
    if let Some(node) = config.enabled("lora_model_dir") {
        draft.set("adapter.init_from", quoted(&draft.files.input(node.text()?)), node);
    }
    targets(draft, config, draft.model)?;
    draft.assume("adapter.targets", list(draft.model.usual_targets()), "PEFT's default");
    draft.apply(config, KEYS)
}

fn targets(draft: &mut Draft, config: &Node, model: &Model) -> Result<()> {
    let (all, named) = (config.enabled("lora_target_linear"), config.enabled("lora_target_modules"));
    let mut targets = named.map_or(Ok(Vec::new()), |named| names(named, model))?;
    // In these families PEFT leaves the experts out, whatever the names.
    let reaches_experts = model.has_experts() && !model.is("lfm2 gemma4 gptoss");
    if reaches_experts && targets.iter().any(|target| EXPERT_LAYERS.contains(target)) {
        let why = match model.is_known() {
            true => "the targets name layers of the model's experts",
            false => "by its name, the model has experts",
        };
        draft.assume("adapter.experts", true, why);
    }
    let mut from = Vec::from_iter(named.filter(|_| !targets.is_empty()));
    if let Some(all) = all.filter(|all| all.flag() != Ok(false)) {
        all.flag()?;
        targets.retain(|target| TABLES.iter().any(|table| has_ending(target, table)));
        from.extract_if(.., |_| targets.is_empty()).for_each(|named| named.needless("`lora_target_linear` covers it"));
        targets.insert(0, Lora::ALL_LINEAR);
        from.insert(0, all);
    }
    if let Some(node) = config.enabled("lora_target_parameters") {
        let has = |tensor| node.items().iter().any(|item| item.scalar().is_some_and(|name| has_ending(name, tensor)));
        if node.items().len() == 2 && has("experts.gate_up_proj") && has("experts.down_proj") {
            node.replaced("`experts: true`, which adapts each expert's gate and up layers apart");
            draft.set("adapter.experts", true, node);
            targets.extend((!targets.contains(&Lora::ALL_LINEAR)).then_some(Lora::ALL_EXPERTS));
            from.push(node);
        } else {
            node.refuse("of parameters, ftc adapts only `experts.gate_up_proj` and `experts.down_proj`, both together");
        }
    }
    draft.gather("adapter.targets", list(&targets), &from);
    Ok(())
}

/// To PEFT, one text is a pattern, and a list has names.
fn names<'a>(named: &'a Node, model: &Model) -> Result<Vec<&'a str>> {
    if let Some(pattern) = named.scalar() {
        return Ok(vec![pattern]);
    }
    let is_absent = |name: &str| name != Lora::ALL_LINEAR && model.lacks_module(name);
    // With none of them there PEFT fails, and so will the compiler.
    let skips = !named.texts()?.into_iter().all(is_absent);
    let mut names = Vec::new();
    for item in named.items() {
        match item.text()? {
            name if !name.chars().all(|letter| letter.is_alphanumeric() || "._-".contains(letter)) => {
                item.refuse("PEFT takes no pattern in a list; give one pattern in the list's place");
            }
            name if skips && is_absent(name) => {
                item.replaced("nothing: the model has no such layer, and PEFT skips it too")
            }
            name => names.push(name),
        }
    }
    Ok(names)
}
