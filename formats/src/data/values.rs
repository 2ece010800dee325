//! Takes a field's value as the type that it should have, or says what it is instead.

use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use crate::files::Object;

/// The text under `key`; empty if there is none.
pub fn take_text(fields: &mut Object, key: &str) -> Result<String> {
    match fields.shift_remove(key) {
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
