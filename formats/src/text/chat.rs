//! Renders chats, and finds the text that each reply became.
//!
//! A reply is found by rendering the chat a second time with a placeholder in its stead, and seeing what differs.
//! So nothing that a message says can be mistaken for a header, and a template may rewrite earlier turns.

use std::ops::Range;

use ftc_ir::{Diagnostic, Result};
use minijinja::value::Serde;
use minijinja::{Value, context};
use serde_json::{Value as Json, json};

use super::jinja::Jinja;

/// Private-use characters, which no filter changes.
const PLACEHOLDERS: Range<char> = '\u{f0000}'..'\u{ffffe}';

/// Messages, each an object with a `role`, a `content` and whatever else a template may read.
pub struct Chat {
    pub messages: Vec<Json>,
    pub tools: Option<Json>,
    /// The messages to train on, by position.
    pub replies: Vec<usize>,
}

pub fn message(role: &str, content: &str) -> Json {
    json!({"role": role, "content": content})
}

pub struct ChatTemplate {
    jinja: Jinja,
    /// What follows a reply's content, through the token that ends the turn.
    closing: String,
    pub end_of_turn: Option<u32>,
}

impl ChatTemplate {
    /// `first_marker` gives the first added token in a text, and the offset at which it ends.
    pub fn new(jinja: Jinja, first_marker: impl Fn(&str) -> Result<Option<(u32, usize)>>) -> Result<Self> {
        let mut template = Self { jinja, closing: String::new(), end_of_turn: None };
        let placeholder = PLACEHOLDERS.start.to_string();
        let sample = [("system", "Be brief."), ("user", "Hello"), ("assistant", &placeholder)]
            .map(|(role, content)| Value::from(Serde(message(role, content))));
        let none = Value::from(());
        // Some templates refuse a system message, and some need one.
        let text = template.render(&sample[1..], &none, false).or_else(|_| template.render(&sample, &none, false))?;
        let Some((_, tail)) = text.rsplit_once(&placeholder) else {
            return Err(Diagnostic::new(
                "the chat template does not write the assistant's reply",
                "make it write the `content` of each of `messages`, or set `data.chat_template` to another",
            ));
        };
        let marker = first_marker(tail)?;
        template.end_of_turn = marker.map(|(id, _)| id);
        template.closing = match marker.and_then(|(_, end)| tail.get(..end)).unwrap_or(tail).trim_end() {
            "" => tail.to_owned(),
            closing => closing.to_owned(),
        };
        Ok(template)
    }

    /// The text that asks for a reply to `messages`.
    pub fn prompt(&self, messages: &[Json]) -> Result<String> {
        self.render(&values(messages), &Value::from(()), true)
    }

    /// The chat's text, and the bytes of it that each reply takes, from the end of its header through its end of turn.
    pub fn render_with_replies(&self, chat: &Chat) -> Result<(String, Vec<Range<usize>>)> {
        let (messages, tools) = (values(&chat.messages), Value::from(Serde(&chat.tools)));
        let text = self.render(&messages, &tools, false)?;
        let placeholder = PLACEHOLDERS.into_iter().find(|letter| !text.contains(*letter)).ok_or_else(inseparable)?;
        let stand_in = Value::from(Serde(message("assistant", &placeholder.to_string())));
        let mut spans = Vec::new();
        for &reply in &chat.replies {
            let mut altered = messages.clone();
            altered[reply] = stand_in.clone();
            let altered = self.render(&altered, &tools, false)?;
            // A template may leave a turn out.
            let Some((before, after)) = altered.split_once(placeholder) else { continue };
            let content = self.difference(&text, before, after).ok_or_else(inseparable)?;
            let start = self.header_end(&text, &messages[..reply], &tools).filter(|end| *end < content.start);
            let closing = if text[content.end..].starts_with(&self.closing) { self.closing.len() } else { 0 };
            spans.push(start.unwrap_or(content.start)..content.end + closing);
        }
        Ok((text, spans))
    }

    /// The part of `text` that stands where the placeholder does, unless the difference reaches into other turns.
    fn difference(&self, text: &str, before: &str, after: &str) -> Option<Range<usize>> {
        let start = shared_bytes(text.chars(), before.chars());
        let tail = shared_bytes(text[start..].chars().rev(), after.chars().rev());
        let changes_earlier_turn = !self.closing.trim().is_empty() && before[start..].contains(&self.closing);
        let changes_later_turn = after.len() - tail > self.closing.len();
        (!changes_earlier_turn && !changes_later_turn).then_some(start..text.len() - tail)
    }

    /// Where generation would start after `earlier`. What a template writes from there to the content, such as an
    /// empty block of reasoning, is the model's to produce.
    fn header_end(&self, text: &str, earlier: &[Value], tools: &Value) -> Option<usize> {
        let prompt = self.render(earlier, tools, true).ok().filter(|prompt| text.starts_with(prompt))?;
        // A template that ignores `add_generation_prompt` stops short of the header.
        (self.render(earlier, tools, false).ok()? != prompt).then_some(prompt.len())
    }

    fn render(&self, messages: &[Value], tools: &Value, add_generation_prompt: bool) -> Result<String> {
        self.jinja.render(context! {
            messages => Value::from(messages),
            tools => tools.clone(),
            documents => (),
            add_generation_prompt,
        })
    }
}

fn values(messages: &[Json]) -> Vec<Value> {
    messages.iter().map(|message| Value::from(Serde(message))).collect()
}

fn shared_bytes(left: impl Iterator<Item = char>, right: impl Iterator<Item = char>) -> usize {
    left.zip(right).take_while(|(left, right)| left == right).map(|(letter, _)| letter.len_utf8()).sum()
}

fn inseparable() -> Diagnostic {
    Diagnostic::new(
        "the chat template mixes a reply into other turns, so its tokens cannot be told from theirs",
        "set `data.train_on` to `All`, or `data.chat_template` to another template",
    )
}
