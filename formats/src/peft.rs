//! LoRA adapters as PEFT saves and loads them.

use std::path::Path;

use ftc_ir::dialect::Dialect;
use ftc_ir::job::{Adapter, ModelSource};
use ftc_ir::{Diagnostic, Result};
use serde_json::{Value, json};

use crate::files::{self, Object};
use crate::model::experts::{self, router_in_memory};
use crate::tensors::TensorFiles;

pub const CONFIG_FILE: &str = crate::file_names::ADAPTER_CONFIG;
pub const WEIGHTS_FILE: &str = "adapter_model.safetensors";

const TRAINABLE_TOKENS: &str = "trainable_token_indices";
/// Keys that, when set, make an adapter something other than LoRA or DoRA of one rank; so does any `*_config`.
/// `exclude_modules` and `layers_to_transform` are not among them: they only decide which tensors the file holds.
const VARIANTS: [&str; 8] = [
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
];
/// The ways to start an adapter that are known to leave the base weights alone.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
/// What PEFT takes for a missing `r` or `lora_alpha`.
const DEFAULT_RANK_AND_ALPHA: f64 = 8.0;

/// The name in an adapter's file of a parameter such as `model.layers.0.mlp.up_proj.lora_A.weight`.
///
/// PEFT converts the names of experts' factors as it loads them, but takes a router saved whole as it is in memory.
pub fn key(dialect: &Dialect, parameter_name: &str) -> String {
    format!("base_model.model.{}", router_in_memory(dialect, parameter_name))
}

/// The settings under which PEFT loads the factors of experts, which it joins into adapters of its fused tensors.
/// Such an adapter can have no dropout, which matters only to further training in PEFT.
fn expert_settings(dialect: &Dialect, adapter: &Adapter) -> Object {
    let is_adapted = |(_, layers): &(_, Vec<&str>)| adapter.expert_layers.iter().any(|layer| layer == layers[0]);
    let fused = experts::fused(dialect).into_iter().filter(is_adapted).map(|(name, layers)| (name, layers.len()));
    if fused.clone().count() == 0 {
        return Object::new();
    }
    let joined = fused.clone().filter(|(_, layers)| *layers > 1);
    let pattern = |one: f64| joined.clone().map(|(name, layers)| (name, number(one * layers as f64))).collect();
    let settings = [
        ("lora_dropout", json!(0.0)),
        ("target_parameters", fused.map(|(name, _)| format!("experts.{name}")).collect()),
        ("rank_pattern", pattern(adapter.rank as f64)),
        ("alpha_pattern", pattern(plain_alpha(adapter))),
    ];
    settings.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

/// A list would match a multimodal model's towers too, so there it is a pattern that stays in the language model.
fn targets(dialect: &Dialect, adapter: &Adapter) -> Value {
    let Some(module) = &dialect.language_model else { return json!(adapter.target_modules) };
    let [module, ends] = [module.clone(), adapter.target_modules.join("|")].map(|names| names.replace('.', r"\."));
    json!(format!(r"(?={module}\.|lm_head$)(.*\.)?({ends})"))
}

/// The alpha that gives the adapter's scale as `alpha / rank`, which is the only rule that llama.cpp knows.
fn plain_alpha(adapter: &Adapter) -> f64 {
    adapter.alpha * if adapter.rslora { (adapter.rank as f64).sqrt() } else { 1.0 }
}

/// An integer if it is whole, since some readers take nothing else.
fn number(value: f64) -> Value {
    if (value as i64) as f64 == value { json!(value as i64) } else { json!(value) }
}

/// The rows of added and of unlearned tokens that train beside an adapter.
#[derive(Clone, Debug, Default)]
pub struct TrainedRows<'a> {
    /// The embedding, an untied head, both or neither.
    pub modules: Vec<&'a str>,
    pub ids: Vec<usize>,
}

impl TrainedRows<'_> {
    fn setting(&self) -> Option<Value> {
        let entries = self.modules.iter().map(|module| (*module, Value::from_iter(self.ids.clone())));
        (!self.modules.is_empty()).then(|| entries.collect())
    }

    /// Checks the ids of a saved adapter. Its tensors' names tell the modules.
    fn admit(&self, setting: &Value) -> Result<()> {
        let wanted = Value::from_iter(self.ids.clone());
        let mut lists = setting.as_object().map_or(vec![setting], |lists| lists.values().collect()).into_iter();
        let Some(other) = lists.find(|ids| is_set(ids) && **ids != wanted) else { return Ok(()) };
        Err(Diagnostic::new(
            format!("the adapter to start from trains the tokens {other}, and the spec's would be {wanted}"),
            "give `model.add_tokens` the tokens that were added for it, in the same order",
        ))
    }
}

/// The ids whose rows the adapter in `dir` trains. `None` if there is no adapter to read.
pub fn trained_ids(dir: &Path) -> Option<Vec<u32>> {
    let config = files::read_object(&dir.join(CONFIG_FILE)).ok()?;
    let setting = config.get(TRAINABLE_TOKENS).unwrap_or(&Value::Null);
    let ids = setting.as_object().and_then(|lists| lists.values().next()).unwrap_or(setting);
    Some(serde_json::from_value(ids.clone()).unwrap_or_default())
}

/// Writes `adapter_config.json` into `dir`. `ties_saved_modules` says that `modules_to_save` holds a tied embedding
/// or head, which PEFT would otherwise untie.
pub fn write_config(
    dir: &Path,
    dialect: &Dialect,
    adapter: &Adapter,
    rows: &TrainedRows,
    base: &ModelSource,
    ties_saved_modules: bool,
) -> Result<()> {
    let (name, revision) = match base {
        ModelSource::Folder(folder) => (folder, None),
        ModelSource::Hub { id, revision } => (id, Some(revision)),
    };
    let saved: Vec<_> = adapter.modules_to_save.iter().map(|module| router_in_memory(dialect, module)).collect();
    let mut config = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision,
        "r": adapter.rank,
        "lora_alpha": number(plain_alpha(adapter)),
        "lora_dropout": adapter.dropout,
        "use_rslora": false,
        "use_dora": adapter.dora,
        "fan_in_fan_out": adapter.fan_in_fan_out,
        "bias": "none",
        "target_modules": targets(dialect, adapter),
        "modules_to_save": Some(saved).filter(|modules| !modules.is_empty()),
        "inference_mode": true,
    });
    if let Some(setting) = rows.setting() {
        config[TRAINABLE_TOKENS] = setting;
    }
    if ties_saved_modules {
        config["ensure_weight_tying"] = true.into();
    }
    expert_settings(dialect, adapter).into_iter().for_each(|(key, value)| config[key] = value);
    files::write_json(&dir.join(CONFIG_FILE), &config)
}

/// Opens the adapter in `dir` as the starting values of `adapter`, if its tensors mean the same there. The caller
/// matches their names and shapes against its parameters.
pub fn open(dir: &Path, dialect: &Dialect, adapter: &Adapter, rows: &TrainedRows) -> Result<TensorFiles> {
    let config = dir.join(CONFIG_FILE);
    let (newer, older) = (dir.join(WEIGHTS_FILE), dir.join("adapter_model.bin"));
    let weights = if !newer.exists() && older.exists() { older } else { newer };
    let opened = files::read_object(&config).and_then(|mut settings| {
        // These tell PEFT how to join plain factors, and change nothing of what they mean.
        for (key, value) in expert_settings(dialect, adapter) {
            if VARIANTS.contains(&key.as_str()) && settings.get(&key) == Some(&value) {
                settings.shift_remove(&key);
            }
        }
        (check_plain_lora(&settings).and_then(|()| check_scale(&settings, adapter)))
            .and_then(|()| settings.get(TRAINABLE_TOKENS).map_or(Ok(()), |ids| rows.admit(ids)))
            .map_err(|error| error.at(config.display()))?;
        TensorFiles::open([weights])
    });
    opened.map_err(|error| error.in_field("adapter.init_from"))
}

fn check_plain_lora(config: &Object) -> Result<()> {
    let peft_type = config.get_key_value("peft_type").ok_or_else(|| {
        Diagnostic::new("the adapter's config has no `peft_type`", "name a folder that PEFT or ftc saved")
    })?;
    let unsupported = |(key, value): &(&String, &Value)| match key.as_str() {
        "peft_type" => *value != "LORA",
        "bias" => is_set(value) && *value != "none",
        "init_lora_weights" => {
            value.as_str().is_some_and(|start| !PLAIN_STARTS.contains(&start.to_lowercase().as_str()))
        }
        // It says where PEFT puts tensors, not what they mean.
        "runtime_config" => false,
        key => (VARIANTS.contains(&key) || key.ends_with("_config")) && is_set(value),
    };
    match std::iter::once(peft_type).chain(config).find(unsupported) {
        None => Ok(()),
        Some((key, _)) if config.get("target_parameters").is_some_and(is_set) && VARIANTS.contains(&key.as_str()) => {
            Err(Diagnostic::new(
                "the adapter to start from has `target_parameters`, and not as the spec would adapt experts",
                "if ftc trained it, give `experts: true` and its `targets`, `rank` and `alpha`; if PEFT did, merge it \
                 into its base model with PEFT and train on the result",
            ))
        }
        Some((key, value)) => Err(Diagnostic::new(
            format!("the adapter to start from has `{key}: {value}`, which ftc lacks"),
            "merge that adapter into its base model with PEFT and train on the result, or remove `init_from`",
        )),
    }
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => true,
    }
}

fn check_scale(config: &Object, adapter: &Adapter) -> Result<()> {
    let number = |key: &str| {
        config
            .get(key)
            .map_or(Some(DEFAULT_RANK_AND_ALPHA), Value::as_f64)
            .ok_or_else(|| Diagnostic::new(format!("the adapter's `{key}` is {}", config[key]), "make it a number"))
    };
    let (rank, alpha, rslora) = (number("r")?, number("lora_alpha")?, config.get("use_rslora").is_some_and(is_set));
    let (saved, wanted) = (Adapter::scale(alpha, rank, rslora), Adapter::scale(adapter.alpha, rank, adapter.rslora));
    let dora = config.get("use_dora").is_some_and(is_set);
    if dora != adapter.dora {
        let cause = format!("the adapter to start from has `use_dora: {dora}`, unlike the spec");
        return Err(Diagnostic::new(cause, format!("write `dora: {dora}` in the spec")));
    }
    let cause = if rank != adapter.rank as f64 {
        format!("the adapter to start from has rank {rank}, and the spec has rank {}", adapter.rank)
    } else if (saved - wanted).abs() > 1e-6 * saved.abs() {
        format!(
            "the adapter to start from has scale {saved} (alpha {alpha}), and the spec has scale {wanted} (alpha {})",
            adapter.alpha
        )
    } else {
        return Ok(());
    };
    Err(Diagnostic::new(cause, format!("write `rank: {rank}, alpha: {alpha:?}, rslora: {rslora}` in the spec")))
}
