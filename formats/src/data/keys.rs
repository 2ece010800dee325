//! The keys that records have, and how a row's own names are brought to them.

use std::collections::BTreeMap;

use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use super::messages;
use super::values::kind;
use crate::files::Object;

/// The renames of `data.columns`, which also help to find a table's header.
pub type Columns = BTreeMap<String, String>;

/// The most cells in a table's row.
pub const MOST_COLUMNS: usize = 1 << 14;

/// The keys that are enough for a record of some objective.
const SHAPES: [&[&str]; 12] = [
    &["input_ids"],
    &["messages"],
    &["conversations"],
    &["conversation"],
    &["prompt", "completion"],
    &["prompt", "response"],
    &["instruction", "output"],
    &["instruction", "response"],
    &["text"],
    &["chosen", "rejected"],
    &["responses", "scores"],
    &["response_ids", "scores"],
];
/// Each is a whole record, and comes before any prompt and answer beside it.
pub const WHOLE_RECORDS: [&str; 4] = ["input_ids", "messages", "conversations", "conversation"];
const OPTIONAL_TEXTS: [&str; 8] =
    ["system", "input", "context", "query", "question", "chat_template_kwargs", "label", "kto_tag"];
pub const TEXT_OR_MESSAGES: [&str; 4] = ["prompt", "completion", "chosen", "rejected"];
/// Tables hold these as JSON text.
const LISTS: [&str; 16] = [
    "messages",
    "conversations",
    "conversation",
    "tools",
    "functions",
    "history",
    "input_ids",
    "labels",
    "attention_mask",
    "assistant_masks",
    "completion_mask",
    "loss_mask",
    "responses",
    "scores",
    "query_ids",
    "response_ids",
];

/// Where data sets keep what is not text.
const MEDIA: [&str; 8] = ["image", "images", "pixel_values", "video", "videos", "audio", "audios", "input_features"];

/// Refuses a record with images or sound: its text alone would teach the model to describe what it cannot perceive.
pub fn refuse_media(fields: &Object) -> Result<()> {
    let is_empty = |value: &Value| value.as_array().is_some_and(Vec::is_empty) || value == "";
    let Some(key) = MEDIA.into_iter().find(|key| fields.get(*key).is_some_and(|value| !is_empty(value))) else {
        return Ok(());
    };
    Err(Diagnostic::new(
        format!("the record has `{key}`, and ftc trains on text only"),
        format!(
            "remove such records; to train on their text alone, write `columns: {{\"{key}\": \"unused\"}}` in `data`"
        ),
    ))
}

pub fn make_a_record(keys: &[String]) -> bool {
    SHAPES.iter().any(|shape| shape.iter().all(|needed| keys.iter().any(|key| key == needed)))
}

/// Whether a record of some shape reads this key.
pub fn is_read(key: &str) -> bool {
    SHAPES.iter().any(|shape| shape.contains(&key)) || OPTIONAL_TEXTS.contains(&key) || LISTS.contains(&key)
}

fn rename<'a>(name: &str, columns: &'a Columns) -> Option<(usize, &'a String)> {
    let name = name.trim().to_lowercase();
    columns.iter().enumerate().find(|(_, (from, _))| from.trim().to_lowercase() == name).map(|(at, (_, to))| (at, to))
}

/// The key that a name in a file stands for.
pub fn standard(name: &str, columns: &Columns) -> String {
    rename(name, columns).map_or(name, |(_, to)| to).trim().to_lowercase()
}

/// A record's fields under their final names: renamed, in lower case, and without nulls. `unread` gets the keys that a
/// rename to `text` sets aside.
pub fn fields(
    row: Value,
    columns: &Columns,
    mut renamed: impl FnMut(usize),
    unread: &mut Vec<String>,
) -> Result<Object> {
    let entries = match row {
        Value::Object(entries) => entries,
        Value::Array(items) if items.first().is_none_or(messages::is_message) => {
            return Ok(Object::from_iter([("messages".to_owned(), items.into())]));
        }
        other => {
            return Err(Diagnostic::new(
                format!("the file holds {}, not a record", kind(&other)),
                "write each record as a JSON object, such as {\"text\": \"…\"}",
            ));
        }
    };
    let (mut fields, mut moved) = (Object::new(), Object::new());
    let mut origins = BTreeMap::<String, String>::new();
    for (name, value) in entries {
        let key = standard(&name, columns);
        let is_renamed = rename(&name, columns).map(|(index, _)| renamed(index)).is_some();
        if value.is_null() {
            continue;
        } else if is_renamed {
            if let Some(first) = origins.insert(key.clone(), name.clone()) {
                return Err(Diagnostic::new(
                    format!("`data.columns` renames both `{first}` and `{name}` to `{key}`, and the record has both"),
                    "rename only one of them, or join the two in the file",
                ));
            }
            moved.insert(key, value);
        } else if fields.get(&key).is_some_and(|first| *first != value) && is_read(&key) {
            let cause = format!("the record has two keys that both spell `{key}`");
            return Err(Diagnostic::new(cause, "letter case makes no difference to a key; remove one of the two"));
        } else {
            fields.insert(key, value);
        }
    }
    if let Some((key, _)) = moved.iter().find(|(key, value)| fields.get(*key).is_some_and(|own| own != *value)) {
        return Err(Diagnostic::new(
            format!("`data.columns` renames `{}` to `{key}`, and the record has a `{key}` of its own", origins[key]),
            format!("rename that one too, as in \"{key}\": \"unused\""),
        ));
    }
    let chooses_text = moved.contains_key("text");
    fields.extend(moved);
    // Every other shape comes before text, so naming that column is the way to choose it.
    if chooses_text {
        unread.extend(fields.keys().filter(|key| *key != "text").cloned());
        fields.retain(|key, _| key == "text");
    }
    for key in LISTS {
        let Some(Value::String(text)) = fields.get(key) else { continue };
        if text.trim().is_empty() {
            fields.shift_remove(key);
        } else if let Ok(list @ Value::Array(_)) = serde_json::from_str(text) {
            fields[key] = list;
        }
    }
    Ok(fields)
}
