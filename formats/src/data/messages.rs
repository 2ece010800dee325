//! Brings the spellings of a chat to the one that templates read.

use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use super::calls;
use super::values::{mistyped, take_text};
use crate::files::Object;
use crate::text::{Chat, message, python_json};

/// Each role, and the names that stand for it.
const ROLES: [(&str, &[&str]); 5] = [
    ("system", &[]),
    ("developer", &[]),
    ("user", &["human"]),
    ("assistant", &["gpt", "chatgpt", "bot", "model", "bing", "bard", "ai"]),
    ("tool", &["function", "ipython", "observation", "function_response", "tool_response"]),
];

pub fn is_message(value: &Value) -> bool {
    value.as_object().is_some_and(|entries| entries.keys().any(|key| standard_key(key) == "role"))
}

/// A chat whose replies are the assistant's messages among `turns`. `fields` may add `system` and `tools`.
pub fn chat(context: Vec<Value>, turns: Vec<Value>, fields: &mut Object, drop_system: bool) -> Result<Chat> {
    let is_sharegpt = context.iter().chain(&turns).any(|turn| turn.get("from").is_some());
    let mut chat = Chat { messages: Vec::new(), tools: calls::tools(fields, is_sharegpt)?, replies: Vec::new() };
    let system = take_text(fields, "system")?;
    let first_turn = context.len();
    for (index, raw) in context.into_iter().chain(turns).enumerate() {
        let (mut turn, is_call) = normalize(raw).map_err(|error| error.within(format!("message {}", index + 1)))?;
        // A call that has a turn of its own belongs to the reply before it.
        if is_call
            && index != first_turn
            && let Some(reply) = chat.messages.last_mut().filter(|last| last["role"] == "assistant")
        {
            let lists = [reply["tool_calls"].take(), turn["tool_calls"].take()];
            reply["tool_calls"] = lists.iter().filter_map(Value::as_array).flatten().cloned().collect();
            continue;
        }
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
    match key.trim().to_lowercase().as_str() {
        "from" => "role".into(),
        "value" => "content".into(),
        key => key.into(),
    }
}

/// Also says whether the turn is a call by its role.
fn normalize(raw: Value) -> Result<(Value, bool)> {
    let shape = "write a message as {\"role\": \"user\", \"content\": \"…\"}";
    let Value::Object(entries) = raw else { return Err(Diagnostic::new("it is not an object", shape)) };
    let mut turn: Object = entries
        .into_iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(key, value)| (standard_key(&key), value))
        .collect();

    let name = turn.get("role").and_then(Value::as_str).ok_or_else(|| Diagnostic::new("it has no `role`", shape))?;
    let lower = name.trim().to_lowercase();
    let is_call = calls::ROLES.contains(&lower.as_str());
    let lower = if is_call { "assistant".to_owned() } else { lower };
    let (role, _) =
        ROLES.iter().find(|(role, aliases)| *role == lower || aliases.contains(&lower.as_str())).ok_or_else(|| {
            Diagnostic::new(
                format!("`{name}` is not a role"),
                format!("use one of {}", ROLES.map(|(role, _)| role).join(", ")),
            )
        })?;
    turn["role"] = (*role).into();
    calls::standardize(&mut turn, is_call)?;

    let content = match turn.get_mut("content").map(Value::take) {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => parts.iter().map(part_text).collect::<Result<_>>()?,
        Some(result @ (Value::Object(_) | Value::Number(_))) if *role == "tool" => python_json(&result),
        Some(other) => return Err(mistyped("content", &other, "text")),
        None if turn.contains_key("tool_calls") => String::new(),
        None => return Err(Diagnostic::new("it has no `content`", shape)),
    };
    turn.insert("content".into(), content.into());
    Ok((turn.into(), is_call))
}

fn part_text(part: &Value) -> Result<&str> {
    (part.as_str().or(part["text"].as_str())).ok_or_else(|| {
        Diagnostic::new("a part of its content is not text", "ftc trains on text only; remove the other parts")
    })
}
