//! Renders chats, and finds the text that each reply became.
//!
//! A reply is found by rendering the chat a second time with a placeholder in its stead, and seeing what differs.
//! So nothing that a message says can be mistaken for a header, and a template may rewrite earlier turns.

use std::ops::Range;

use ftc_ir::{Diagnostic, Result};
use minijinja::value::{Serde, ValueKind};
use minijinja::{Value, context};
use serde_json::{Value as Json, json};

use super::jinja::Jinja;
use crate::files::Object;

/// Private-use characters, which no filter changes.
const PLACEHOLDERS: Range<char> = '\u{f0000}'..'\u{ffffe}';

/// Messages, each an object with a `role`, a `content` and whatever else a template may read.
#[derive(Clone, Default)]
pub struct Chat {
    pub messages: Vec<Json>,
    pub tools: Option<Json>,
    /// The messages to train on, by position.
    pub replies: Vec<usize>,
    /// Parts of those that are not to be trained.
    pub masked: Vec<(usize, ReplyPart)>,
    /// Variables of the template.
    pub arguments: Object,
}

#[derive(Clone, Copy)]
pub enum ReplyPart {
    Content,
    /// One of its `tool_calls`, by position.
    Call(usize),
}

impl Chat {
    /// Its first `count` messages.
    pub fn first(&self, count: usize) -> Self {
        let (tools, arguments) = (self.tools.clone(), self.arguments.clone());
        Self { messages: self.messages[..count].to_vec(), tools, arguments, ..Self::default() }
    }

    /// All that a template is given beside the messages.
    fn variables(&self) -> Value {
        let mut variables =
            Object::from_iter([("tools".to_owned(), json!(self.tools)), ("documents".into(), Json::Null)]);
        variables.extend(self.arguments.clone());
        Value::from(Serde(variables))
    }
}

pub fn content(turn: &Json) -> &str {
    turn["content"].as_str().unwrap_or_default()
}

/// A character that `text` lacks, and that no filter of a template changes.
pub fn placeholder(text: &str) -> Result<char> {
    PLACEHOLDERS.into_iter().find(|letter| !text.contains(*letter)).ok_or_else(inseparable)
}

pub fn message(role: &str, content: &str) -> Json {
    json!({"role": role, "content": content})
}

/// An added token in a text.
pub struct Marker {
    pub id: u32,
    pub text: String,
    /// The offset at which it ends.
    pub end: usize,
}

pub struct ChatTemplate {
    jinja: Jinja,
    /// What follows a reply's content, through the token that ends the turn: at the end of a chat, then within one.
    closings: Vec<String>,
    pub end_of_turn: Option<u32>,
    /// Whether a reply within a chat closes as a block of reasoning does, at which generation cannot stop.
    pub(super) stops_only_at_end: bool,
    /// What a prompt holds only if it has been through this template already.
    signs: Vec<String>,
}

impl ChatTemplate {
    /// `markers` gives the added tokens in a text.
    pub fn new(jinja: Jinja, markers: impl Fn(&str) -> Result<Vec<Marker>>) -> Result<Self> {
        let mut template =
            Self { jinja, closings: Vec::new(), end_of_turn: None, stops_only_at_end: false, signs: Vec::new() };
        let tail = template.after_reply(false)?;
        let marker = markers(&tail)?.first().map(|marker| (marker.id, marker.end));
        template.end_of_turn = marker.map(|(id, _)| id);
        template.closings.push(match marker.and_then(|(_, end)| tail.get(..end)).unwrap_or(&tail).trim_end() {
            "" => tail.clone(),
            closing => closing.to_owned(),
        });
        // A lone marker between two turns is the header of the second.
        if marker.is_some()
            && let Ok(gap) = template.after_reply(true)
            && let [Marker { end, .. }, _, ..] = markers(&gap)?[..]
        {
            template.closings.extend(gap.get(..end).map(|closing| closing.trim_end().to_owned()));
        }
        let placeholder = PLACEHOLDERS.start.to_string();
        let reasoned =
            [message("user", "Hello"), json!({"role": "assistant", "thinking": placeholder, "content": "Hi"})];
        if let [last, earlier] = &template.closings[..]
            && let Ok(text) = template.text(&Chat { messages: reasoned.into(), ..Chat::default() })
            && let Some((_, rest)) = text.split_once(&placeholder)
        {
            template.stops_only_at_end = last != earlier && rest.starts_with(earlier);
        }
        let ask = |turns: &[Json]| template.prompt(&Chat { messages: turns.to_vec(), ..Chat::default() });
        let turns = [message("system", "Be brief."), message("user", &placeholder)];
        let prompt = ask(&turns[1..]).or_else(|_| ask(&turns)).unwrap_or_default();
        // A format may be plain text, whose header for the reply is then its only sign.
        let header = prompt.rsplit(&placeholder).next().map(str::trim).filter(|header| header.len() > 2);
        template.signs =
            markers(&prompt)?.into_iter().map(|marker| marker.text).chain(header.map(Into::into)).collect();
        Ok(template)
    }

    /// What the template writes after a reply: up to the user's next words if the chat `goes_on`, else to the end.
    fn after_reply(&self, goes_on: bool) -> Result<String> {
        let placeholder = PLACEHOLDERS.start.to_string();
        let turns = [("system", "Be brief."), ("user", "Hello"), ("assistant", &placeholder), ("user", &placeholder)];
        let sample = values(&turns.map(|(role, content)| message(role, content))[..3 + usize::from(goes_on)]);
        let none = Chat::default().variables();
        // Some templates refuse a system message, and some need one.
        let text = self.render(&sample[1..], &none, false).or_else(|_| self.render(&sample, &none, false))?;
        text.split(&placeholder).nth(1).map(str::to_owned).ok_or_else(|| {
            Diagnostic::new(
                "the chat template does not write the assistant's reply",
                "make it write the `content` of each of `messages`, or set `data.chat_template` to another",
            )
        })
    }

    /// The text that asks for a reply to `chat`.
    pub fn prompt(&self, chat: &Chat) -> Result<String> {
        self.render(&values(&chat.messages), &chat.variables(), true)
    }

    /// Whether `prompt` is in this format already.
    pub fn has_formatted(&self, prompt: &str) -> bool {
        self.signs.iter().any(|sign| prompt.contains(sign))
    }

    /// The chat's text, and the bytes of it that each reply takes, from the end of its header through its end of turn.
    pub fn render_with_replies(&self, chat: &Chat) -> Result<(String, Vec<Range<usize>>)> {
        let (messages, variables) = (values(&chat.messages), chat.variables());
        let text = self.render(&messages, &variables, false)?;
        let placeholder = placeholder(&text)?;
        let stand_in = Value::from(Serde(message("assistant", &placeholder.to_string())));
        let mut spans = Vec::new();
        for &reply in &chat.replies {
            let mut altered = messages.clone();
            altered[reply] = stand_in.clone();
            let has_calls = chat.messages[reply].get("tool_calls").is_some();
            let by_prefix = || has_calls.then(|| self.added_by_last(&text, &messages[..=reply], &variables)).flatten();
            let by_placeholder = || {
                let altered = self.render(&altered, &variables, false).ok()?;
                // A template may leave a turn out.
                let Some((before, after)) = altered.split_once(placeholder) else { return Some(0..0) };
                let content = self.difference(&text, before, after)?;
                // Some templates write a tool's result as a part of the call.
                if let Some(result) = chat.messages.get(reply + 1).filter(|next| next["role"] == "tool")
                    && let Some(result) = result["content"].as_str()
                    && text[content.clone()].contains(result)
                    && !after.contains(result)
                {
                    return None;
                }
                let start = self.header_end(&text, &messages[..reply], &variables).filter(|end| *end < content.start);
                let closing = self.closings.iter().find(|closing| text[content.end..].starts_with(*closing));
                // A call may have a closing of its own, whose last letters are those of the usual one.
                let own_end = || by_prefix().map_or(content.end, |span| span.end.max(content.end));
                Some(
                    start.unwrap_or(content.start)..closing.map_or_else(own_end, |closing| content.end + closing.len()),
                )
            };
            spans.push(by_placeholder().or_else(by_prefix).ok_or_else(inseparable)?);
        }
        Ok((text, spans))
    }

    /// The bytes of `text`, which `render` gives for `chat`, that each of the `chosen` messages takes with its end of turn.
    pub fn contents(
        &self,
        (chat, text): (&Chat, &str),
        chosen: impl Iterator<Item = usize>,
        render: impl Fn(&Chat) -> Result<String>,
    ) -> Result<Vec<Range<usize>>> {
        let (placeholder, mut spans) = (placeholder(text)?, Vec::new());
        for index in chosen {
            let mut altered = chat.clone();
            altered.messages[index]["content"] = placeholder.to_string().into();
            let altered = render(&altered)?;
            // A template may leave a turn out.
            let Some((before, after)) = altered.split_once(placeholder) else { continue };
            let Range { start, end } = self.difference(text, before, after).ok_or_else(inseparable)?;
            let closing = self.closings.iter().find(|closing| text[end..].starts_with(*closing));
            spans.push(start..end + closing.map_or(0, String::len));
        }
        Ok(spans)
    }

    /// The bytes of a reply with calls. A placeholder cannot stand for one where the results are written by their
    /// call, so this is what the reply adds to the chat before it.
    fn added_by_last(&self, text: &str, messages: &[Value], variables: &Value) -> Option<Range<usize>> {
        let start = self.header_end(text, &messages[..messages.len() - 1], variables)?;
        let through = self.render(messages, variables, false).ok()?;
        Some(start..through.trim_end().len()).filter(|span| text.starts_with(through.trim_end()) && !span.is_empty())
    }

    /// The chat's text alone.
    pub fn text(&self, chat: &Chat) -> Result<String> {
        self.render(&values(&chat.messages), &chat.variables(), false)
    }

    pub fn mentions(&self, name: &str) -> bool {
        self.jinja.mentions(name)
    }

    /// The part of `text` that stands where the placeholder does, unless the difference reaches into other turns.
    fn difference(&self, text: &str, before: &str, after: &str) -> Option<Range<usize>> {
        let start = shared_bytes(text.chars(), before.chars());
        let tail = shared_bytes(text[start..].chars().rev(), after.chars().rev());
        let changes_earlier_turn =
            self.closings.iter().any(|closing| !closing.trim().is_empty() && before[start..].contains(closing));
        let changes_later_turn = self.closings.iter().all(|closing| after.len() - tail > closing.len());
        (!changes_earlier_turn && !changes_later_turn).then_some(start..text.len() - tail)
    }

    /// Where generation would start after `earlier`. What a template writes from there to the content, such as an
    /// empty block of reasoning, is the model's to produce.
    fn header_end(&self, text: &str, earlier: &[Value], variables: &Value) -> Option<usize> {
        let prompt = self.render(earlier, variables, true).ok().filter(|prompt| text.starts_with(prompt))?;
        // A template that ignores `add_generation_prompt` stops short of the header.
        (self.render(earlier, variables, false).ok()? != prompt).then_some(prompt.len())
    }

    fn render(&self, messages: &[Value], variables: &Value, add_generation_prompt: bool) -> Result<String> {
        let given = messages.iter().chain([variables]).map(text_bytes).sum();
        let context = context! { messages => Value::from(messages), add_generation_prompt, ..variables.clone() };
        self.jinja.render(context, given)
    }
}

fn values(messages: &[Json]) -> Vec<Value> {
    messages.iter().map(|message| Value::from(Serde(message))).collect()
}

fn text_bytes(value: &Value) -> usize {
    let inner = |item: Value| match value.kind() {
        ValueKind::Map => text_bytes(&item) + value.get_item(&item).map_or(0, |entry| text_bytes(&entry)),
        _ => text_bytes(&item),
    };
    match value.kind() {
        ValueKind::Map | ValueKind::Seq => value.try_iter().map_or(0, |items| items.map(inner).sum()),
        _ => 1 + value.as_str().map_or(0, str::len),
    }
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
