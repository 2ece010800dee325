//! The tokenizer and the chat template that go beside exported weights.

use std::path::Path;

use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use super::source;
use super::vocabulary::{add, read};
use crate::file_names::{SETTINGS_FILE, TEMPLATE_FILE, TOKENIZER_FILE, TOOL_TEMPLATE_FILE, text_files};
use crate::files;
use crate::model::ModelFiles;

const LISTED: &str = "added_tokens_decoder";

impl ModelFiles {
    /// Copies whichever tokenizer and chat template files the model has into the folder `dest`, with its added tokens.
    pub fn copy_tokenizer(&self, dest: &Path) -> Result<()> {
        text_files().try_for_each(|name| self.copy(name, dest))?;
        write_changes(self, dest)
    }
}

/// Gives the copy of the model's tokenizer in the folder `dest` its added tokens, and a `tokenizer.json` if it has none.
fn write_changes(model: &ModelFiles, dest: &Path) -> Result<()> {
    if model.added_tokens.is_empty() && model.file(TOKENIZER_FILE)?.is_some() {
        return Ok(());
    }
    // Training on token ids reads no tokenizer, so one that cannot be built must not cost its result.
    let found = if model.added_tokens.is_empty() { read(model).ok().flatten() } else { read(model)? };
    let Some((mut tokenizer, roles)) = found else { return Ok(()) };
    add(&mut tokenizer, &model.added_tokens)?;
    files::write(&dest.join(TOKENIZER_FILE), tokenizer.to_string(false).map_err(Diagnostic::bug)?.as_bytes())?;

    let mut settings = model.settings(SETTINGS_FILE)?;
    if let Some(roles) = roles {
        // This class takes tokenizer.json as it is, with no need of config.json, which an adapter's folder lacks.
        settings.insert("tokenizer_class".to_owned(), "PreTrainedTokenizerFast".into());
        settings.extend(roles.into_iter().map(|(role, text)| (role, text.into())));
        settings.entry(LISTED).or_insert_with(|| files::Object::new().into());
    }
    // Where the settings list added tokens, transformers looks for them nowhere else.
    let Some(Value::Object(listed)) = settings.get_mut(LISTED) else { return Ok(()) };
    let mut added = Vec::from_iter(tokenizer.get_added_tokens_decoder());
    added.sort_by_key(|(id, _)| *id);
    for (id, token) in added {
        listed.insert(id.to_string(), serde_json::to_value(token).map_err(Diagnostic::bug)?);
    }
    files::write_json(&dest.join(SETTINGS_FILE), &settings.into())
}

/// Makes the template that `chat_template` gives or names the one of the exported tokenizer in the folder `dest`.
/// Call it after [`ModelFiles::copy_tokenizer`].
pub fn write_template(root: &Path, chat_template: &str, dest: &Path) -> Result<()> {
    let source = source::from_setting(root, chat_template)?;
    let for_tools = dest.join(TOOL_TEMPLATE_FILE);
    if for_tools.exists() {
        files::write(&for_tools, source.as_bytes())?;
    }
    files::write(&dest.join(TEMPLATE_FILE), source.as_bytes())
}
