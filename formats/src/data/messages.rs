//! Brings the spellings of a chat to the one that templates read.

use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use super::calls;
use super::values::{as_text, mistyped, truth};
use crate::files::Object;
use crate::text::{Chat, REASONING_KEYS, ReplyPart, content, python_json};

/// Each role, and the names that stand for it.
const ROLES: [(&str, &[&str]); 5] = [
    ("system", &[]),
    ("developer", &[]),
    ("user", &["human"]),
    ("assistant", &["gpt", "chatgpt", "bot", "model", "bing", "bard", "ai"]),
    ("tool", &["function", "ipython", "observation", "function_response", "tool_response"]),
];

/// The keys by which tools mark a turn, each with the value that means "train on it".
pub const FLAGS: [(&str, bool); 7] = [
    ("weight", true),
    ("loss", true),
    ("loss_scale", true),
    ("train", true),
    ("training", true),
    ("trainable", true),
    ("masked", false),
];

pub fn is_message(value: &Value) -> bool {
    value.as_object().is_some_and(|entries| entries.keys().any(|key| standard_key(key) == "role"))
}

/// A chat whose replies are the assistant's messages among `turns`.
pub fn chat(given: Vec<Value>, turns: Vec<Value>, drop_system: bool) -> Result<Chat> {
    let (first_turn, mut chat) = (given.len(), Chat::default());
    // For each message, whether its content and each of its calls is trained.
    let mut flags = Vec::<(bool, Vec<bool>)>::new();
    for (index, raw) in given.into_iter().chain(turns).enumerate() {
        let place = |error: Diagnostic| error.within(format!("message {}", index + 1));
        let (mut turn, is_call) = normalize(raw).map_err(place)?;
        let is_reply = turn["role"] == "assistant";
        let trains = take_flag(&mut turn, is_reply).map_err(place)?;
        let calls = turn.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
        let of_call = |call| Ok(take_flag(call, true)?.or(trains).unwrap_or(true) && index >= first_turn);
        let calls = calls.map(of_call).collect::<Result<Vec<_>>>().map_err(place)?;
        // A call that has a turn of its own belongs to the reply before it.
        if is_call
            && index != first_turn
            && let Some((reply, (_, earlier))) = chat.messages.last_mut().zip(flags.last_mut())
            && reply["role"] == "assistant"
        {
            let lists = [reply["tool_calls"].take(), turn["tool_calls"].take()];
            reply["tool_calls"] = lists.iter().filter_map(Value::as_array).flatten().cloned().collect();
            earlier.extend(calls);
        } else if !(drop_system && (turn["role"] == "system" || turn["role"] == "developer")) {
            flags.push((is_reply && index >= first_turn && trains.unwrap_or(true), calls));
            chat.messages.push(turn);
        }
    }
    if chat.messages.is_empty() {
        return Err(Diagnostic::new("the chat has no messages", "give it some, or remove the record"));
    }
    for (index, (turn, (trains, calls))) in chat.messages.iter().zip(flags).enumerate() {
        let says = calls.is_empty() || !content(turn).trim().is_empty();
        let calls = calls.into_iter().enumerate().map(|(call, trains)| (ReplyPart::Call(call), trains));
        let parts = Vec::from_iter(says.then_some((ReplyPart::Content, trains)).into_iter().chain(calls));
        if turn["role"] == "assistant" && parts.iter().any(|(_, trains)| *trains) {
            chat.replies.push(index);
            chat.masked.extend(parts.into_iter().filter(|(_, trains)| !trains).map(|(part, _)| (index, part)));
        }
    }
    Ok(chat)
}

/// What a message says, for a job with no template.
pub fn text_of(turn: Value) -> Result<String> {
    normalize(turn).map(|(turn, _)| content(&turn).to_owned())
}

/// Whether a turn or a call says that it is to be trained. The flag is ours, so no template sees it.
fn take_flag(turn: &mut Value, is_reply: bool) -> Result<Option<bool>> {
    let Value::Object(entries) = turn else { return Ok(None) };
    if let Some(key) = ["train_detail", "training_detail"].into_iter().find(|key| entries.contains_key(*key)) {
        let remedy = "flag whole turns with `weight`, or give `input_ids` and `labels`";
        return Err(Diagnostic::new(format!("`{key}` marks parts of a turn, which ftc cannot do"), remedy));
    }
    let mut trains = None;
    for (key, trains_if) in FLAGS {
        let Some(flag) = entries.shift_remove(key).filter(|flag| !flag.is_null()) else { continue };
        match truth(&flag).map(|flag| flag == trains_if) {
            // Data sets give every turn a weight, but mean only the replies'.
            _ if !is_reply && !key.starts_with("train") => {}
            Some(true) if !is_reply => {
                let cause = format!("it has `{key}: {flag}`, and is not the assistant's");
                return Err(Diagnostic::new(cause, "remove the flag; `data.train_on: All` trains on every turn"));
            }
            Some(flag) => trains = Some(flag && trains.unwrap_or(true)),
            None => {
                let remedy =
                    format!("make it {} to train on it, or {} not to", u8::from(trains_if), u8::from(!trains_if));
                return Err(Diagnostic::new(format!("a reply has {key} {flag}"), remedy));
            }
        }
    }
    Ok(trains)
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

    let has_reasoning = REASONING_KEYS.iter().any(|key| turn.contains_key(*key));
    let content = match turn.get_mut("content").map(|content| as_text(content.take())) {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => {
            let (thoughts, parts): (Vec<_>, Vec<_>) = parts.iter().partition(|part| part["type"] == "thinking");
            if !thoughts.is_empty() {
                let thoughts = thoughts.into_iter().map(|part| part_text(part.get("thinking").unwrap_or(part)));
                turn.insert(REASONING_KEYS[0].into(), thoughts.collect::<Result<String>>()?.into());
            }
            parts.into_iter().map(part_text).collect::<Result<_>>()?
        }
        Some(result @ Value::Object(_)) if *role == "tool" => python_json(&result),
        Some(other) => return Err(mistyped("content", &other, "text")),
        None if turn.contains_key("tool_calls") || has_reasoning => String::new(),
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
