//! Where a chat template's text comes from.

use std::collections::BTreeMap;
use std::path::Path;

use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use crate::file_names::{PROCESSOR_TEMPLATE_FILE, SETTINGS_FILE, TEMPLATE_FILE, TOOL_TEMPLATE_FILE};
use crate::files::{self, Object};
use crate::model::ModelFiles;

const BUILT_IN: [(&str, &str); 6] = [
    ("chatml", include_str!("templates/chatml.jinja")),
    ("llama3", include_str!("templates/llama3.jinja")),
    ("mistral", include_str!("templates/mistral.jinja")),
    ("gemma", include_str!("templates/gemma.jinja")),
    ("phi3", include_str!("templates/phi3.jinja")),
    ("jamba", include_str!("templates/jamba.jinja")),
];

/// The setting for plain text, whether or not the model has a template.
pub const NONE: &str = "none";

/// A job's template for chats, and the one for chats with tools if it has a separate one.
pub type Templates = [Option<String>; 2];

pub fn is_none(setting: &str) -> bool {
    setting.eq_ignore_ascii_case(NONE)
}

/// Those of `data.chat_template`, or else the model's.
pub fn templates(model: &ModelFiles, root: &Path, setting: Option<&str>) -> Result<Templates> {
    match setting {
        Some(setting) if is_none(setting) => Ok([None, None]),
        Some(setting) => Ok([Some(from_setting(root, setting)?), None]),
        None => from_model(model, &model.settings(SETTINGS_FILE)?).map(Into::into),
    }
}

/// `source`, with `arguments` as the values of the variables that its caller leaves undefined. They become a part of the
/// template so that an export renders as training did.
pub fn with_defaults(source: &str, arguments: &BTreeMap<String, String>) -> String {
    let default = |(name, json): (&String, &String)| {
        let value = literal(&serde_json::from_str(json).unwrap_or_default());
        format!("{{% if {name} is not defined %}}{{% set {name} = {value} %}}{{% endif %}}\n")
    };
    arguments.iter().map(default).chain([source.to_owned()]).collect()
}

/// Jinja spells values as JSON does, but for `none`.
pub fn literal(value: &Value) -> String {
    match value {
        Value::Null => "none".to_owned(),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(literal)).join(", ")),
        Value::Object(entries) => {
            let entry = |(key, value): (&String, &Value)| format!("{}: {}", Value::from(key.as_str()), literal(value));
            format!("{{ {} }}", Vec::from_iter(entries.iter().map(entry)).join(", "))
        }
        scalar => scalar.to_string(),
    }
}

/// The template that `data.chat_template` gives or names.
pub fn from_setting(root: &Path, setting: &str) -> Result<String> {
    let source = if setting.contains("{{") || setting.contains("{%") {
        Ok(setting.to_owned())
    } else if let Some((_, source)) = BUILT_IN.iter().find(|(name, _)| name.eq_ignore_ascii_case(setting)) {
        Ok((*source).to_owned())
    } else if setting.ends_with(".jinja") {
        files::read_text(&root.join(setting))
    } else {
        let names = [&BUILT_IN.map(|(name, _)| name)[..], &[NONE]].concat();
        let hint =
            ftc_ir::nearest(setting, names.iter().copied()).map(|near| format!("did you mean `{near}`? Otherwise "));
        Err(Diagnostic::new(
            format!("`{setting}` is not a chat template"),
            format!(
                "{}give Jinja text, the path of a .jinja file, or one of {}",
                hint.unwrap_or_default(),
                names.join(", ")
            ),
        ))
    };
    source.map_err(|error| error.in_field("data.chat_template"))
}

/// The model's own template for chats, and the one for chats with tools if it has a separate one.
fn from_model(model: &ModelFiles, settings: &Object) -> Result<(Option<String>, Option<String>)> {
    if let Some(path) = model.file(TEMPLATE_FILE)? {
        let for_tools = model.file(TOOL_TEMPLATE_FILE)?.map(|path| files::read_text(&path)).transpose()?;
        return Ok((Some(files::read_text(&path)?), for_tools));
    }
    Ok(match settings.get("chat_template") {
        Some(Value::String(source)) => (Some(source.clone()), None),
        Some(Value::Array(named)) => {
            let find =
                |name: &str| Some(named.iter().find(|entry| entry["name"] == name)?["template"].as_str()?.to_owned());
            (find("default"), find("tool_use"))
        }
        _ if model.is_multimodal()? => {
            let processor = model.settings(PROCESSOR_TEMPLATE_FILE)?;
            (processor.get("chat_template").and_then(Value::as_str).map(str::to_owned), None)
        }
        _ => (None, None),
    })
}
