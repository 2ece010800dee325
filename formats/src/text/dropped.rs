//! The rule that a template must pass on all of a chat's text, and the check of it.
//!
//! A text is dropped if changing it changes nothing that the template writes. So a template may trim, quote, move or
//! reword a message, and no format's markers need be known here.

use ftc_ir::Result;
use serde_json::Value;

use super::chat::{Chat, placeholder};
use super::repeats::is_distinctive;

/// Where a reply's reasoning stands, if not in its content. Each template reads at most one of them.
pub const REASONING_KEYS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];
/// Tags and line ends, at which templates cut a text.
const CUTS: [char; 5] = ['\n', '<', '>', '[', ']'];
/// Of one text's phrases that do not appear as they are. Each costs a rendering.
const MOST_TRIED: usize = 3;

/// A text of a chat: its message, and a JSON pointer into that.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    pub message: usize,
    pub pointer: String,
}

fn pointers(turn: &Value) -> impl Iterator<Item = String> {
    let calls = turn["tool_calls"].as_array().into_iter().flatten().enumerate().map(|(index, call)| {
        format!("/tool_calls/{index}{}/name", if call.get("function").is_some() { "/function" } else { "" })
    });
    REASONING_KEYS.into_iter().chain(["content"]).map(|key| format!("/{key}")).chain(calls)
}

/// The texts of `chat` that `render` drops, among the messages that `matter`.
pub fn dropped(
    chat: &Chat,
    matter: impl Fn(usize) -> bool,
    render: impl Fn(&Chat) -> Result<String>,
) -> Result<Vec<Field>> {
    let (written, mut found, mut cursor) = (render(chat)?, Vec::new(), 0);
    for (message, turn) in chat.messages.iter().enumerate().filter(|(message, _)| matter(*message)) {
        let start = cursor;
        for pointer in pointers(turn) {
            let Some(text) = turn.pointer(&pointer).and_then(Value::as_str) else { continue };
            let mut at = start;
            // The turns of the dialogue come in order, so only another short text can be found by chance.
            let is_spoken = pointer == "/content" && (turn["role"] == "user" || turn["role"] == "assistant");
            let is_findable = is_spoken || is_distinctive(text);
            let mut appears = |phrase: &str| {
                let gap = written[at..].find(phrase).filter(|_| is_findable || phrase.is_empty());
                gap.map(|gap| at += gap + phrase.len()).is_some()
            };
            // Most texts stand as they are and in order, which needs no second rendering to tell.
            let phrases = (!appears(text.trim())).then(|| text.split(CUTS).map(str::trim)).into_iter().flatten();
            let absent = Vec::from_iter(phrases.filter(|phrase| !appears(phrase)).take(MOST_TRIED));
            if turn["role"] != "system" {
                cursor = cursor.max(at);
            }
            for phrase in absent {
                let middle =
                    phrase.as_ptr().addr() - text.as_ptr().addr() + phrase.floor_char_boundary(phrase.len() / 2);
                let (mut altered, mark) = (chat.clone(), placeholder(&written)?);
                if let Some(Value::String(text)) = altered.messages[message].pointer_mut(&pointer) {
                    text.insert(middle, mark);
                }
                if render(&altered).is_ok_and(|other| other == written) {
                    found.push(Field { message, pointer });
                    break;
                }
            }
        }
    }
    Ok(found)
}
