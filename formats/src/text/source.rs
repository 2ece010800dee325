//! Where a chat template's text comes from.

use std::path::Path;

use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use crate::file_names::{TEMPLATE_FILE, TOOL_TEMPLATE_FILE};
use crate::files::{self, Object};
use crate::model::ModelFiles;

const BUILT_IN: [(&str, &str); 4] = [
    ("chatml", include_str!("templates/chatml.jinja")),
    ("llama3", include_str!("templates/llama3.jinja")),
    ("mistral", include_str!("templates/mistral.jinja")),
    ("jamba", include_str!("templates/jamba.jinja")),
];

/// The template that `data.chat_template` gives or names.
pub fn from_setting(root: &Path, setting: &str) -> Result<String> {
    let source = if setting.contains("{{") || setting.contains("{%") {
        Ok(setting.to_owned())
    } else if let Some((_, source)) = BUILT_IN.iter().find(|(name, _)| name.eq_ignore_ascii_case(setting)) {
        Ok((*source).to_owned())
    } else if setting.ends_with(".jinja") {
        files::read_text(&root.join(setting))
    } else {
        let names = BUILT_IN.map(|(name, _)| name);
        let hint = ftc_ir::nearest(setting, names).map(|near| format!("did you mean `{near}`? Otherwise "));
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
pub fn from_model(model: &ModelFiles, settings: &Object) -> Result<(Option<String>, Option<String>)> {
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
        _ => (None, None),
    })
}
