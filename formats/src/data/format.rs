//! `data.format` and `data.ignore`: keys of a record that are written from its other keys, and those that are left out.

use std::collections::BTreeSet;

use ftc_ir::job::DataRecipe;
use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use super::keys;
use crate::files::Object;
use crate::text::TextTemplate;

const FIELD: &str = "data.format";

#[derive(Default)]
pub struct Format {
    templates: Vec<(String, TextTemplate)>,
    /// The keys that the templates read.
    pub variables: BTreeSet<String>,
    ignored: Vec<String>,
}

impl Format {
    pub fn compile(recipe: &DataRecipe) -> Result<Self> {
        let ignored = Vec::from_iter(recipe.ignore.iter().map(|key| key.trim().to_lowercase()));
        let mut format = Self { ignored, ..Self::default() };
        for (key, source) in &recipe.format {
            if !keys::is_read(key) && key != super::ANSWER {
                let remedy = "name a key of a record, such as `prompt`, `completion` or `text`";
                return Err(Diagnostic::new(format!("no record reads a key `{key}`"), remedy).in_field(FIELD));
            }
            let template = TextTemplate::compile(source).map_err(|fault| {
                let cause = format!("the format of `{key}` is not valid Jinja: {fault}");
                Diagnostic::new(cause, "write a record's key as in \"Question: {{ question }}\"").in_field(FIELD)
            })?;
            if template.variables().next().is_none() && source.contains('{') {
                let cause = format!("the format of `{key}` has braces, but reads no key");
                return Err(Diagnostic::new(cause, "double them, as in `{{ question }}`").in_field(FIELD));
            }
            format.variables.extend(template.variables().map(str::to_lowercase));
            format.templates.push((key.clone(), template));
        }
        Ok(format)
    }

    /// Puts the written keys in the place of those that they read. `unread` gets those that are ignored, and those of
    /// any other shape.
    pub fn apply(&self, fields: &mut Object, row_bytes: usize, unread: &mut Vec<String>) -> Result<()> {
        let is_opaque = |key: &&String| fields.get(*key).and_then(Value::as_object).is_some_and(Object::is_empty);
        if let Some(key) = self.variables.iter().find(is_opaque) {
            let cause = format!("`data.format` reads `{key}`, whose value has no form as text, as a date or a picture");
            return Err(Diagnostic::new(cause, "save that column as text"));
        }
        let mut written = Object::new();
        for (key, template) in &self.templates {
            let value = |name: &str| Some((name.to_owned(), fields.get(&name.to_lowercase())?.clone()));
            let text = template.render(&template.variables().filter_map(value).collect(), row_bytes);
            let text = text.map_err(|fault| {
                let names = Vec::from_iter(fields.keys().map(|name| format!("`{name}`"))).join(", ");
                Diagnostic::new(
                    format!("the format of `{key}` fails on a record with values for {names}: {fault}"),
                    "correct `data.format`; write a key that may be empty as `{{ key | default('') }}`",
                )
            })?;
            written.insert(key.clone(), Value::String(text));
        }
        fields.retain(|key, _| !self.variables.contains(key));
        let writes = |keys: &[&str]| keys.iter().any(|key| written.contains_key(*key));
        let (is_text, is_answer) = (writes(&["text"]), writes(&["completion", "response", "output"]));
        fields.retain(|key, _| {
            let is_other_shape = is_text || (is_answer && keys::WHOLE_RECORDS.contains(&key.as_str()));
            let is_unread = is_other_shape || self.ignored.contains(key);
            unread.extend((is_unread && !written.contains_key(key)).then(|| key.clone()));
            !is_unread
        });
        fields.extend(written);
        Ok(())
    }
}
