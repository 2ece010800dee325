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
    /// What follows a reply's content, through the token that ends the turn: at the end of a chat, then within one.
    closings: Vec<String>,
    pub end_of_turn: Option<u32>,
}

impl ChatTemplate {
    /// `markers` gives the added tokens in a text, each with the offset at which it ends.
    pub fn new(jinja: Jinja, markers: impl Fn(&str) -> Result<Vec<(u32, usize)>>) -> Result<Self> {
        let mut template = Self { jinja, closings: Vec::new(), end_of_turn: None };
        let tail = template.after_reply(false)?;
        let marker = markers(&tail)?.first().copied();
        template.end_of_turn = marker.map(|(id, _)| id);
        template.closings.push(match marker.and_then(|(_, end)| tail.get(..end)).unwrap_or(&tail).trim_end() {
            "" => tail.clone(),
            closing => closing.to_owned(),
        });
        // A lone marker between two turns is the header of the second.
        if marker.is_some()
            && let Ok(gap) = template.after_reply(true)
            && let [(_, end), _, ..] = markers(&gap)?[..]
        {
            template.closings.extend(gap.get(..end).map(|closing| closing.trim_end().to_owned()));
        }
        Ok(template)
    }

    /// What the template writes after a reply: up to the user's next words if the chat `goes_on`, else to the end.
    fn after_reply(&self, goes_on: bool) -> Result<String> {
        let placeholder = PLACEHOLDERS.start.to_string();
        let turns = [("system", "Be brief."), ("user", "Hello"), ("assistant", &placeholder), ("user", &placeholder)];
        let sample = values(&turns.map(|(role, content)| message(role, content))[..3 + usize::from(goes_on)]);
        let none = Value::from(());
        // Some templates refuse a system message, and some need one.
        let text = self.render(&sample[1..], &none, false).or_else(|_| self.render(&sample, &none, false))?;
        text.split(&placeholder).nth(1).map(str::to_owned).ok_or_else(|| {
            Diagnostic::new(
                "the chat template does not write the assistant's reply",
                "make it write the `content` of each of `messages`, or set `data.chat_template` to another",
            )
        })
    }

    /// The text that asks for a reply to `messages`.
    pub fn prompt(&self, messages: &[Json]) -> Result<String> {
        self.render(&values(messages), &Value::from(()), true)
    }

    /// The chat's text, and the bytes of it that each reply takes, from the end of its header through its end of turn.
    pub fn render_with_replies(&self, chat: &Chat) -> Result<(String, Vec<Range<usize>>)> {
        self.check_tools(chat)?;
        let (messages, tools) = (values(&chat.messages), Value::from(Serde(&chat.tools)));
        let text = self.render(&messages, &tools, false)?;
        let placeholder = PLACEHOLDERS.into_iter().find(|letter| !text.contains(*letter)).ok_or_else(inseparable)?;
        let stand_in = Value::from(Serde(message("assistant", &placeholder.to_string())));
        let mut spans = Vec::new();
        for &reply in &chat.replies {
            let mut altered = messages.clone();
            altered[reply] = stand_in.clone();
            let altered = self.render(&altered, &tools, false).map_err(|_| inseparable())?;
            // A template may leave a turn out.
            let Some((before, after)) = altered.split_once(placeholder) else { continue };
            let content = self.difference(&text, before, after).ok_or_else(inseparable)?;
            // Some templates write a tool's result as a part of the call.
            if let Some(result) = chat.messages.get(reply + 1).filter(|next| next["role"] == "tool")
                && let Some(result) = result["content"].as_str()
                && text[content.clone()].contains(result)
                && !after.contains(result)
            {
                return Err(inseparable());
            }
            let start = self.header_end(&text, &messages[..reply], &tools).filter(|end| *end < content.start);
            let closing = self.closings.iter().find(|closing| text[content.end..].starts_with(*closing));
            spans.push(start.unwrap_or(content.start)..content.end + closing.map_or(0, String::len));
        }
        Ok((text, spans))
    }

    /// A template that knows nothing of tools would turn a call into an empty reply.
    fn check_tools(&self, chat: &Chat) -> Result<()> {
        let has_calls = |turn: &Json| turn["tool_calls"].as_array().is_some_and(|calls| !calls.is_empty());
        let (key, alternative) = if chat.messages.iter().any(has_calls) && !self.jinja.mentions("tool_calls") {
            ("tool_calls", "write the calls into `content`")
        } else if chat.tools.is_some() && !self.jinja.mentions("tools") {
            ("tools", "leave them out with `data.columns: {\"tools\": \"unused\"}`")
        } else {
            return Ok(());
        };
        Err(Diagnostic::new(
            format!("the chat has `{key}`, which the chat template does not write"),
            format!("set `data.chat_template` to one that does, or {alternative}"),
        ))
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
