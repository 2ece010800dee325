//! LoRA adapters as PEFT saves and loads them.

use std::path::Path;

use ftc_ir::job::{Adapter, ModelSource};
use ftc_ir::{Diagnostic, Result};
use serde_json::{Value, json};

use crate::files::{self, Object};
use crate::tensors::TensorFiles;

pub const CONFIG_FILE: &str = "adapter_config.json";
pub const WEIGHTS_FILE: &str = "adapter_model.safetensors";

/// Keys that, when set, make an adapter something other than plain LoRA of one rank; so does any `*_config`.
/// `exclude_modules` and `layers_to_transform` are not among them: they only decide which tensors the file holds.
const VARIANTS: [&str; 10] = [
    "use_dora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
];
/// The ways to start an adapter that are known to leave the base weights alone.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
/// What PEFT takes for a missing `r` or `lora_alpha`.
const DEFAULT_RANK_AND_ALPHA: f64 = 8.0;

/// The name in an adapter's file of a parameter such as `model.layers.0.mlp.up_proj.lora_A.weight`.
pub fn key(parameter_name: &str) -> String {
    format!("base_model.model.{parameter_name}")
}

/// Writes `adapter_config.json` into `dir`. `ties_saved_modules` says that `modules_to_save` holds a tied embedding
/// or head, which PEFT would otherwise untie.
pub fn write_config(dir: &Path, adapter: &Adapter, base: &ModelSource, ties_saved_modules: bool) -> Result<()> {
    let (name, revision) = match base {
        ModelSource::Folder(folder) => (folder, None),
        ModelSource::Hub { id, revision } => (id, Some(revision)),
    };
    // Some readers take only an integer here.
    let whole_alpha = adapter.alpha as i64;
    let mut config = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision,
        "r": adapter.rank,
        "lora_alpha": if whole_alpha as f64 == adapter.alpha { json!(whole_alpha) } else { json!(adapter.alpha) },
        "lora_dropout": adapter.dropout,
        "use_rslora": adapter.rslora,
        "fan_in_fan_out": adapter.fan_in_fan_out,
        "bias": "none",
        "target_modules": adapter.target_modules,
        "modules_to_save": Some(&adapter.modules_to_save).filter(|modules| !modules.is_empty()),
        "inference_mode": true,
    });
    if ties_saved_modules {
        config["ensure_weight_tying"] = true.into();
    }
    files::write_json(&dir.join(CONFIG_FILE), &config)
}

/// Opens the adapter in `dir` as the starting values of `adapter`, if its tensors mean the same there. The caller
/// matches their names and shapes against its parameters.
pub fn open(dir: &Path, adapter: &Adapter) -> Result<TensorFiles> {
    let config = dir.join(CONFIG_FILE);
    let weights = dir.join(WEIGHTS_FILE);
    let opened = files::read_object(&config).and_then(|settings| {
        (check_plain_lora(&settings).and_then(|()| check_scale(&settings, adapter)))
            .map_err(|error| error.at(config.display()))?;
        if !weights.exists() && dir.join("adapter_model.bin").exists() {
            return Err(Diagnostic::new(
                format!("{} has no {WEIGHTS_FILE}, only adapter_model.bin", dir.display()),
                "ftc does not read pickles: load the adapter in PEFT, and `save_pretrained` writes safetensors",
            ));
        }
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
        Some((key, value)) => Err(Diagnostic::new(
            format!("the adapter to start from has `{key}: {value}`, and ftc trains plain LoRA only"),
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
    let scale = |alpha: f64, rslora: bool| alpha / if rslora { rank.sqrt() } else { rank };
    let (saved, wanted) = (scale(alpha, rslora), scale(adapter.alpha, adapter.rslora));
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
