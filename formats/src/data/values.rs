//! Takes a field's value as the type that it should have, or says what it is instead.

use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use crate::files::Object;
use crate::text::message;

/// A number or a boolean as a table's cell would hold it, so that a column reads alike from any kind of file.
pub fn as_text(value: Value) -> Value {
    match value {
        Value::Number(number) => number.to_string().into(),
        Value::Bool(truth) => if truth { "True" } else { "False" }.into(),
        other => other,
    }
}

/// What a flag says, however a file spells it.
pub fn truth(flag: &Value) -> Option<bool> {
    match as_text(flag.clone()).as_str()?.trim().to_lowercase().as_str() {
        "true" | "1" | "1.0" => Some(true),
        "false" | "0" | "0.0" => Some(false),
        _ => None,
    }
}

/// The turns under `key`, where a text is one turn of `role`.
pub fn turns(value: Value, key: &str, role: &str) -> Result<Vec<Value>> {
    match as_text(value) {
        Value::String(text) => Ok(vec![message(role, &text)]),
        Value::Array(turns) => Ok(turns.into_iter().map(decoded).collect()),
        turn @ Value::Object(_) => Ok(vec![turn]),
        other => Err(mistyped(key, &other, "text or a list of messages")),
    }
}

/// The text under `key`; empty if there is none.
pub fn take_text(fields: &mut Object, key: &str) -> Result<String> {
    match fields.shift_remove(key).map(as_text) {
        None => Ok(String::new()),
        Some(Value::String(text)) => Ok(text),
        Some(other) => Err(mistyped(key, &other, "text")),
    }
}

/// A list of objects. Where objects differ in their keys, columnar files hold each as JSON text.
pub fn list(value: Value, key: &str) -> Result<Vec<Value>> {
    match value {
        Value::Array(items) => Ok(items.into_iter().map(decoded).collect()),
        Value::String(_) => Err(not_json(key)),
        other => Err(mistyped(key, &other, "a list of objects")),
    }
}

/// The object that a text spells in JSON, or else the value as it is.
pub fn decoded(value: Value) -> Value {
    value.as_str().and_then(|text| serde_json::from_str(text).ok()).map_or(value, Value::Object)
}

pub fn not_json(key: &str) -> Diagnostic {
    Diagnostic::new(
        format!("`{key}` is text, but not that of a JSON list"),
        "make it a list; in a table, write it with `json.dumps`, not as Python prints it",
    )
}

pub fn mistyped(key: &str, found: &Value, wanted: &str) -> Diagnostic {
    Diagnostic::new(format!("`{key}` is {}", kind(found)), format!("make it {wanted}"))
}

pub fn kind(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "text",
        Value::Array(_) => "a list",
        Value::Object(_) => "an object",
    }
}
