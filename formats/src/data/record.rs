//! Tells a record's shape from its keys.

use ftc_ir::{Diagnostic, Result};
use serde::Deserialize;
use serde_json::Value;

use super::values::{self, kind, mistyped, take_text};
use super::{Encoded, IGNORE, messages};
use crate::files::Object;
use crate::text::{Chat, message};

/// The label that other tools give a token that is not trained.
const UNTRAINED_LABEL: i64 = -100;

pub enum Record {
    Tokenized(Encoded),
    Text(String),
    Completion {
        prompt: String,
        completion: String,
    },
    /// One exchange for a model with a chat template, else a completion.
    Alpaca {
        chat: Chat,
        prompt: String,
        completion: String,
    },
    Chat(Chat),
}

impl Record {
    pub fn from_fields(mut fields: Object, drop_system: bool) -> Result<Self> {
        let answer = if fields.contains_key("instruction") { "output" } else { "completion" };
        if (fields.contains_key("instruction") || fields.contains_key("prompt"))
            && let Some(response) = fields.shift_remove("response")
        {
            fields.entry(answer).or_insert(response);
        }
        let has = |key: &str| fields.contains_key(key);
        if has("input_ids") {
            tokenized(&fields).map(Self::Tokenized)
        } else if let Some(key) = ["messages", "conversations", "conversation"].into_iter().find(|key| has(key)) {
            let turns = values::list(fields[key].take(), key)?;
            messages::chat(Vec::new(), turns, &mut fields, drop_system).map(Self::Chat)
        } else if has("prompt") && has("completion") {
            match (fields["prompt"].take(), fields["completion"].take()) {
                (Value::String(prompt), Value::String(completion)) => Ok(Self::Completion { prompt, completion }),
                (prompt, completion) => {
                    let turns = |value, key, role| match value {
                        Value::String(text) => Ok(vec![message(role, &text)]),
                        Value::Array(turns) => Ok(turns),
                        other => Err(mistyped(key, &other, "text or a list of messages")),
                    };
                    let (context, turns) =
                        (turns(prompt, "prompt", "user")?, turns(completion, "completion", "assistant")?);
                    messages::chat(context, turns, &mut fields, drop_system).map(Self::Chat)
                }
            }
        } else if has("instruction") && has("output") {
            alpaca(fields, drop_system)
        } else if has("text") {
            take_text(&mut fields, "text").map(Self::Text)
        } else {
            Err(unknown_shape(&fields))
        }
    }
}

fn tokenized(fields: &Object) -> Result<Encoded> {
    let mut ids = numbers(&fields["input_ids"], "input_ids")?;
    let beside_ids = |key: &str| {
        let values = fields.get(key).map(|list| numbers(list, key)).transpose()?;
        match values {
            Some(values) if values.len() != ids.len() => Err(Diagnostic::new(
                format!("`{key}` has {} entries and `input_ids` has {}", values.len(), ids.len()),
                "give one entry for each token, not shifted",
            )),
            values => Ok(values),
        }
    };
    let (labels, mask) = (beside_ids("labels")?, beside_ids("attention_mask")?);
    let mut labels = labels.unwrap_or_else(|| ids.clone());
    // There is no padding in a pass, so padded positions are left out.
    if let Some(mask) = mask {
        for values in [&mut ids, &mut labels] {
            let mut mask = mask.iter();
            values.retain(|_| mask.next() != Some(&0));
        }
    }
    Ok(Encoded { ids, labels })
}

pub fn numbers(list: &Value, key: &str) -> Result<Vec<u32>> {
    let values = list.as_array().ok_or_else(|| mistyped(key, list, "a list of whole numbers"))?;
    let number = |value: &Value| match value.as_i64() {
        Some(UNTRAINED_LABEL) if key == "labels" => Ok(IGNORE),
        number => number.and_then(|number| u32::try_from(number).ok()).filter(|&id| id != IGNORE).ok_or_else(|| {
            let found = if value.is_number() { value.to_string() } else { kind(value).to_owned() };
            Diagnostic::new(
                format!("`{key}` holds {found}, which is in no vocabulary"),
                "ids are whole numbers from 0; in `labels`, -100 marks a token that is not trained",
            )
        }),
    };
    values.iter().map(number).collect()
}

fn alpaca(mut fields: Object, drop_system: bool) -> Result<Record> {
    let (instruction, completion) = (take_text(&mut fields, "instruction")?, take_text(&mut fields, "output")?);
    let input = match take_text(&mut fields, "input")? {
        none if none.is_empty() => take_text(&mut fields, "context")?,
        input => input,
    };
    let mut turns = history(&mut fields)?;
    let has_history = !turns.is_empty();
    let (request, context, input_section) = match input.as_str() {
        "" => (instruction.clone(), "", String::new()),
        input => (
            format!("{instruction}\n\n{input}"),
            ", paired with an input that provides further context",
            format!("### Input:\n{input}\n\n"),
        ),
    };
    turns.extend([message("user", &request), message("assistant", &completion)]);
    let chat = messages::chat(Vec::new(), turns, &mut fields, drop_system)?;
    if has_history {
        return Ok(Record::Chat(chat));
    }
    let system =
        chat.messages.first().filter(|first| first["role"] == "system").and_then(|first| first["content"].as_str());
    let prompt = format!(
        "{}Below is an instruction that describes a task{context}. Write a response that appropriately completes the \
         request.\n\n### Instruction:\n{instruction}\n\n{input_section}### Response:\n",
        system.map(|system| format!("{system}\n\n")).unwrap_or_default()
    );
    Ok(Record::Alpaca { chat, prompt, completion })
}

/// The exchanges before an Alpaca record's own, as messages.
fn history(fields: &mut Object) -> Result<Vec<Value>> {
    let Some(history) = fields.shift_remove("history") else { return Ok(Vec::new()) };
    let pairs = Vec::<[String; 2]>::deserialize(&history)
        .map_err(|_| mistyped("history", &history, "a list of [request, reply] pairs"))?;
    Ok(pairs.iter().flat_map(|[request, reply]| [message("user", request), message("assistant", reply)]).collect())
}

fn unknown_shape(fields: &Object) -> Diagnostic {
    let has = |key: &str| fields.contains_key(key);
    if has("chosen") && has("rejected") {
        return Diagnostic::new(
            "this is a preference record (`chosen`, `rejected`), and supervised training takes one answer",
            "use `objective: Dpo()`; or, to train on the chosen answers, set `data.columns` to {\"chosen\": \"completion\"}, \
             or to {\"chosen\": \"messages\"} if they are whole chats",
        );
    }
    if has("responses") || has("response_ids") {
        return Diagnostic::new(
            "this is a ranked record with several responses, and supervised training takes one answer",
            "use `objective: Rrhf()`, or write each query and its best response as `prompt` and `completion`",
        );
    }
    let keys: Vec<_> = fields.keys().map(|key| format!("`{key}`")).collect();
    Diagnostic::new(
        match keys.as_slice() {
            [] => "the record has no values".to_owned(),
            keys => format!("a record with values for {} fits no known shape", keys.join(", ")),
        },
        "a record has `messages`, `conversations`, `prompt` and `completion`, `instruction` and `output`, `text`, or \
         `input_ids`\n`data.columns` renames keys, as in {\"question\": \"prompt\", \"answer\": \"completion\"}",
    )
}
