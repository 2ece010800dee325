//! Brings the spellings of a chat to the one that templates read.

use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use super::record::{mistyped, take_text};
use crate::files::Object;
use crate::text::{Chat, message};

/// Each role, and the names that stand for it.
const ROLES: [(&str, &[&str]); 5] = [
    ("system", &[]),
    ("developer", &[]),
    ("user", &["human"]),
    ("assistant", &["gpt", "chatgpt", "bot", "model"]),
    ("tool", &["function", "ipython", "observation"]),
];

pub fn is_message(value: &Value) -> bool {
    value.as_object().is_some_and(|entries| entries.keys().any(|key| standard_key(key) == "role"))
}

/// A list, which tables often hold as JSON text.
pub fn list(value: Value, key: &str) -> Result<Vec<Value>> {
    match value {
        Value::Array(items) => Ok(items),
        other => (other.as_str().and_then(|text| serde_json::from_str(text).ok()))
            .ok_or_else(|| mistyped(key, &other, "a list of objects")),
    }
}

/// A chat whose replies are the assistant's messages among `turns`. `fields` may add `system` and `tools`.
pub fn chat(context: Vec<Value>, turns: Vec<Value>, fields: &mut Object, drop_system: bool) -> Result<Chat> {
    let tools =
        fields.shift_remove("tools").filter(|tools| tools != "").map(|tools| list(tools, "tools")).transpose()?;
    let mut chat = Chat {
        messages: Vec::new(),
        tools: tools.filter(|tools| !tools.is_empty()).map(Value::from),
        replies: Vec::new(),
    };
    let system = take_text(fields, "system")?;
    let first_turn = context.len();
    for (index, raw) in context.into_iter().chain(turns).enumerate() {
        let turn = normalize(raw).map_err(|error| error.within(format!("message {}", index + 1)))?;
        let is_system = turn["role"] == "system" || turn["role"] == "developer";
        if index == 0 && !is_system && !system.is_empty() && !drop_system {
            chat.messages.push(message("system", &system));
        }
        if turn["role"] == "assistant" && index >= first_turn && is_weighted(&turn)? {
            chat.replies.push(chat.messages.len());
        }
        if !(is_system && drop_system) {
            chat.messages.push(turn);
        }
    }
    if chat.messages.is_empty() {
        return Err(Diagnostic::new("the chat has no messages", "give it some, or remove the record"));
    }
    Ok(chat)
}

fn is_weighted(turn: &Value) -> Result<bool> {
    match turn.get("weight").map(|weight| (weight, weight.as_f64())) {
        None | Some((_, Some(1.0))) => Ok(true),
        Some((_, Some(0.0))) => Ok(false),
        Some((weight, _)) => {
            Err(Diagnostic::new(format!("a reply has weight {weight}"), "make it 1 to train on it, or 0 not to"))
        }
    }
}

fn standard_key(key: &str) -> String {
    match key.to_lowercase().as_str() {
        "from" => "role".into(),
        "value" => "content".into(),
        key => key.into(),
    }
}

fn normalize(raw: Value) -> Result<Value> {
    let shape = "write a message as {\"role\": \"user\", \"content\": \"…\"}";
    let Value::Object(entries) = raw else { return Err(Diagnostic::new("it is not an object", shape)) };
    let mut turn: Object = entries
        .into_iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(key, value)| (standard_key(&key), value))
        .collect();

    let name = turn.get("role").and_then(Value::as_str).ok_or_else(|| Diagnostic::new("it has no `role`", shape))?;
    let lower = name.trim().to_lowercase();
    let (role, _) =
        ROLES.iter().find(|(role, aliases)| *role == lower || aliases.contains(&lower.as_str())).ok_or_else(|| {
            Diagnostic::new(
                format!("`{name}` is not a role"),
                format!("use one of {}", ROLES.map(|(role, _)| role).join(", ")),
            )
        })?;
    turn["role"] = (*role).into();

    let content = match turn.get_mut("content").map(Value::take) {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => parts.iter().map(part_text).collect::<Result<_>>()?,
        Some(other) => return Err(mistyped("content", &other, "text")),
        None if turn.contains_key("tool_calls") => String::new(),
        None => return Err(Diagnostic::new("it has no `content`", shape)),
    };
    turn.insert("content".into(), content.into());
    Ok(turn.into())
}

fn part_text(part: &Value) -> Result<&str> {
    (part.as_str().or(part["text"].as_str())).ok_or_else(|| {
        Diagnostic::new("a part of its content is not text", "ftc trains on text only; remove the other parts")
    })
}
