//! The keys that say what a record's answer replies to, beside its prompt. They reach the model in every shape.

use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use super::values::{as_text, decoded, mistyped, take_text};
use super::{calls, messages};
use crate::files::Object;
use crate::text::{Chat, content, message, python_json, repeats};

const KEYS: [&str; 3] = ["input", "context", "query"];
/// A template gets these from the record itself.
const RESERVED: [&str; 2] = ["messages", "add_generation_prompt"];

#[derive(Clone)]
pub struct Context {
    pub system: String,
    /// Earlier turns.
    pub history: Vec<Value>,
    /// What goes with the request.
    pub passages: Vec<String>,
    tools: Option<Value>,
    arguments: Object,
    drop_system: bool,
}

impl Context {
    /// Takes its keys out of `fields`. `turns` are the record's own, which tell how its tools are spelled.
    pub fn take(fields: &mut Object, turns: &[Value], drop_system: bool) -> Result<Self> {
        let mut arguments = match fields.shift_remove("chat_template_kwargs").map(decoded) {
            Some(Value::Object(arguments)) => arguments,
            None => Object::new(),
            Some(other) => return Err(mistyped("chat_template_kwargs", &other, "a JSON object")),
        };
        arguments.retain(|_, value| !value.is_null());
        if let Some(name) = RESERVED.into_iter().find(|name| arguments.contains_key(*name)) {
            return Err(Diagnostic::new(format!("`chat_template_kwargs` sets `{name}`"), "remove it; ftc sets that"));
        }
        if let Some(tools) = arguments.shift_remove("tools") {
            fields.insert("tools".to_owned(), tools);
        }
        let tools = calls::tools(fields, turns.iter().any(|turn| turn.get("from").is_some()))?;
        let system = Some(take_text(fields, "system")?).filter(|_| !drop_system).unwrap_or_default();
        let passages = KEYS.into_iter().filter_map(|key| take_passage(fields, key)).collect();
        Ok(Self { system, history: history(fields)?, passages, tools, arguments, drop_system })
    }

    /// Whether it has something that only a template can write.
    pub fn needs_template(&self) -> bool {
        self.tools.is_some()
    }

    /// All of it that `text` does not hold already, as plain text to go before that.
    pub fn before(&self, text: &str) -> Result<String> {
        let history = self.history.iter().map(|turn| messages::text_of(turn.clone())).collect::<Result<Vec<_>>>()?;
        let parts = std::iter::once(&self.system).chain(&history).chain(&self.passages);
        Ok(parts.filter(|part| !repeats(text, part)).map(|part| format!("{part}\n\n")).collect())
    }

    /// A chat whose replies are the assistant's messages among `turns`, and among the history if nothing is `given`.
    /// Data sets often repeat a part of the chat under such a key, so what the chat holds already is not added.
    pub fn chat(&self, given: Vec<Value>, turns: Vec<Value>) -> Result<Chat> {
        let is_whole = given.is_empty();
        let mut chat = messages::chat(given, turns, self.drop_system)?;
        let lacks = |chat: &Chat, text: &str| {
            !chat.messages.iter().any(|turn| turn["role"] != "assistant" && repeats(content(turn), text))
        };
        let is_instruction = |turn: &&Value| turn["role"] == "system" || turn["role"] == "developer";
        let start = chat.messages.iter().take_while(is_instruction).count();
        for passage in &self.passages {
            if !lacks(&chat, passage) {
                continue;
            }
            // It goes with the last request before anything is trained.
            let asked = chat.replies.first().copied().unwrap_or(chat.messages.len());
            match chat.messages[..asked].iter_mut().rfind(|turn| turn["role"] == "user") {
                Some(request) => request["content"] = format!("{}\n\n{passage}", content(request)).into(),
                None => insert(&mut chat, start, single("user", passage)),
            }
        }
        if !self.history.is_empty() {
            let mut history = messages::chat(Vec::new(), self.history.clone(), self.drop_system)?;
            history.replies.retain(|_| is_whole);
            let is_repeat = |(old, new): (&Value, &Value)| content(old) == content(new);
            let repeated = history.messages.iter().zip(&chat.messages[start..]).filter(|pair| is_repeat(*pair)).count();
            // A history as long as the chat is an earlier exchange in the same words.
            if repeated < history.messages.len() || repeated == chat.messages.len() - start {
                insert(&mut chat, start, history);
            }
        }
        match chat.messages.first_mut().filter(|first| is_instruction(&&**first)) {
            Some(first) if repeats(content(first), &self.system) => {}
            Some(first) => first["content"] = format!("{}\n\n{}", self.system, content(first)).into(),
            None if self.system.is_empty() => {}
            None => insert(&mut chat, 0, single("system", &self.system)),
        }
        Ok(Chat { tools: self.tools.clone(), arguments: self.arguments.clone(), ..chat })
    }
}

fn single(role: &str, text: &str) -> Chat {
    Chat { messages: vec![message(role, text)], ..Chat::default() }
}

/// Puts `earlier` before message `at`, which no reply precedes.
fn insert(chat: &mut Chat, at: usize, earlier: Chat) {
    let count = earlier.messages.len();
    chat.messages.splice(at..at, earlier.messages);
    chat.replies = earlier.replies.iter().map(|it| it + at).chain(chat.replies.iter().map(|it| it + count)).collect();
    let masked = chat.masked.iter().map(|&(reply, part)| (reply + count, part));
    chat.masked = masked.chain(earlier.masked.iter().map(|&(reply, part)| (reply + at, part))).collect();
}

/// A list of texts is paragraphs, and any other structure is JSON. An empty object stands for what no file can give
/// as text, such as a picture, and stays unread.
fn take_passage(fields: &mut Object, key: &str) -> Option<String> {
    fields.get(key).filter(|value| value.as_object().is_none_or(|entries| !entries.is_empty()))?;
    let text = match as_text(fields.shift_remove(key)?) {
        Value::String(text) => text,
        Value::Array(items) if items.iter().all(Value::is_string) => {
            Vec::from_iter(items.iter().filter_map(Value::as_str)).join("\n\n")
        }
        other => python_json(&other),
    };
    Some(text).filter(|text| !text.is_empty())
}

/// Earlier exchanges, as `[request, reply]` pairs or as messages.
fn history(fields: &mut Object) -> Result<Vec<Value>> {
    let Some(history) = fields.shift_remove("history") else { return Ok(Vec::new()) };
    let turns = |entry: &Value| match entry.as_array().map(Vec::as_slice) {
        Some([Value::String(request), Value::String(reply)]) => {
            Some(vec![message("user", request), message("assistant", reply)])
        }
        _ => Some(vec![decoded(entry.clone())]).filter(|turn| messages::is_message(&turn[0])),
    };
    let found = history.as_array().and_then(|entries| entries.iter().map(turns).collect::<Option<Vec<_>>>());
    found.map(|turns| turns.concat()).ok_or_else(|| {
        mistyped("history", &history, "a list of [request, reply] pairs or of messages, or rename it in `data.columns`")
    })
}
