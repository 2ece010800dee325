//! LoRA's keys, and what they depend on in the model.

use ftc_ir::{Result, python_json};
use serde_json::Value;

use super::draft::Rule::{Count, Flag, Names, Needless, Number, Only, Refused};
use super::draft::{Draft, Table, list, quoted};
use super::node::Node;
use super::trainer::{OWN_KERNELS, PLANNED_MEMORY};
use ftc_compiler::spec::Lora;

const EXPERT_LAYERS: [&str; 7] = [Lora::ALL_LINEAR, "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"];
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
    ("lora_target_parameters", Refused("ftc reaches experts by `adapter.targets` and `experts: true`")),
    ("peft_layers_*", Refused("name such layers in `adapter.targets`, as in `layers.3.self_attn.q_proj`")),
    (
        "peft peft_layer_replication peft_trainable_token_indices lora_rank_pattern \
         lora_alpha_pattern loraplus_* relora*",
        Refused("ftc has LoRA, rsLoRA and DoRA only"),
    ),
];

/// What is known of the model without the network.
pub(super) struct Model {
    config: Option<Value>,
    /// Its name and the classes that the config mentions, in lower case, to guess from.
    hints: String,
}

impl Model {
    pub fn find(draft: &Draft, config: &Node) -> Self {
        let text = |keys: [&str; 2]| keys.iter().find_map(|key| config.peek(key)?.scalar());
        let source = text(["base_model", "model_name_or_path"]).unwrap_or_default();
        let found = draft.files.model_config(source, text(["revision_of_model", "model_revision"]));
        let name = source.trim_end_matches('/').rsplit('/').next();
        let hints = [name, text(["model_type", "type_of_model"]), draft.value("sharding.wrap")];
        Self {
            config: found.and_then(|text| serde_json::from_str(&python_json::to_standard(&text)).ok()),
            hints: Vec::from_iter(hints.into_iter().flatten()).join(" ").to_lowercase(),
        }
    }

    pub fn number(&self, key: &str) -> Option<f64> {
        self.config.as_ref()?[key].as_f64()
    }

    pub fn has_experts(&self) -> bool {
        // As in `30B-A3B`: the parameters that a token uses.
        let is_active_size = |word: &str| {
            word.strip_prefix('a')
                .and_then(|rest| rest.strip_suffix('b'))
                .is_some_and(|size| size.parse::<f64>().is_ok())
        };
        match self.config {
            Some(_) => {
                ["num_experts", "num_local_experts", "n_routed_experts"].iter().any(|key| self.number(key) > Some(1.0))
            }
            None => self.is(&["jamba", "mixtral", "moe"]) || self.hints.split(['-', ' ']).any(is_active_size),
        }
    }

    fn is(&self, words: &[&str]) -> bool {
        let family = self.config.as_ref().and_then(|config| config["model_type"].as_str());
        words.iter().any(|word| family.unwrap_or(&self.hints).contains(word))
    }

    /// What PEFT adapts where a config names nothing.
    fn usual_targets(&self) -> &'static [&'static str] {
        match (self.is(&["gpt2"]), self.is(&["neox", "pythia"])) {
            (true, _) => &["c_attn"],
            (_, true) => &["query_key_value"],
            _ => &["q_proj", "v_proj"],
        }
    }
}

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
pub(super) fn translate(draft: &mut Draft, config: &Node, model: &Model) -> Result<()> {
    if draft.value("adapter") != Some("Lora") {
        draft.defaults(&[("adapter", "Full")]);
        let keys = KEYS.iter().map(|(keys, _)| *keys).chain(["lora_target_modules lora_target_linear lora_model_dir"]);
        keys.flat_map(|keys| config.all(keys)).for_each(|node| node.needless("there is no adapter"));
        return Ok(());
    }
    if let Some(node) = config.enabled("lora_model_dir") {
        draft.set("adapter.init_from", quoted(&draft.files.input(node.text()?)), node);
    }
    let targets = targets(draft, config)?;
    draft.assume("adapter.targets", list(model.usual_targets()), "PEFT's default");
    // In these families PEFT leaves the experts out, whatever the targets.
    let reaches_experts = model.has_experts() && !model.is(&["lfm2", "gemma4", "gemma-4", "gpt_oss", "gpt-oss"]);
    if reaches_experts && targets.iter().any(|target| EXPERT_LAYERS.contains(target)) {
        let why = match model.config {
            Some(_) => "the targets name layers of the model's experts",
            None => "by its name, the model has experts",
        };
        draft.assume("adapter.experts", true, why);
    }
    draft.apply(config, KEYS)
}

fn targets<'a>(draft: &mut Draft, config: &'a Node) -> Result<Vec<&'a str>> {
    let (all, named) = (config.enabled("lora_target_linear"), config.enabled("lora_target_modules"));
    let mut targets = Vec::new();
    for item in named.map_or(&[][..], Node::items) {
        let name = item.text()?;
        if !name.chars().all(|letter| letter.is_alphanumeric() || "._-".contains(letter)) {
            item.refuse("ftc matches names, not patterns; list the layers in `adapter.targets`");
        } else {
            targets.push(name);
        }
    }
    match (all, named) {
        (Some(all), _) if all.flag()? => {
            targets.retain(|target| TABLES.contains(target));
            targets.insert(0, Lora::ALL_LINEAR);
            match named {
                Some(named) if targets.len() > 1 => draft.set("adapter.targets", list(&targets), named),
                Some(named) => named.needless("`lora_target_linear` covers it"),
                None => {}
            }
            draft.set("adapter.targets", list(&targets), all);
        }
        (_, Some(named)) if !targets.is_empty() => draft.set("adapter.targets", list(&targets), named),
        _ => {}
    }
    Ok(targets)
}
