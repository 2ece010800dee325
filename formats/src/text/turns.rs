//! Renders a chat so that none of its text is lost: whole if the template allows, and else a reply at a time.

use std::ops::Range;

use ftc_ir::job::TrainOn;
use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use super::chat::{Chat, ChatTemplate, content, message, placeholder};
use super::dropped::{Field, REASONING_KEYS, dropped};
use super::repeats::repeats;

const THINK: [&str; 2] = ["<think>", "</think>"];

pub enum Rendered {
    /// The text, and the bytes of it that are trained.
    Whole(String, Vec<Range<usize>>),
    Exchanges(Vec<Exchange>),
}

pub struct Exchange {
    /// The text that asks for the reply, and the bytes of it that are trained.
    pub prompt: String,
    pub spans: Vec<Range<usize>>,
    /// Through the end of its turn.
    pub reply: String,
}

fn is_instruction(turn: &Value) -> bool {
    turn["role"] == "system" || turn["role"] == "developer"
}

impl ChatTemplate {
    /// Where all is trained, a chat that is whole has no spans.
    pub fn render_losslessly(&self, mut chat: Chat, train_on: TrainOn) -> Result<Rendered> {
        let (find_replies, trains_others) = (train_on != TrainOn::All, train_on == TrainOn::Messages);
        // The model never sees more of a reply that is not trained than the template keeps of it.
        let losses = |chat: &Chat| {
            let matters = |index: usize| chat.messages[index]["role"] != "assistant" || chat.replies.contains(&index);
            dropped(chat, matters, |chat| self.text(chat))
        };
        let mut lost = losses(&chat);
        if lost != Ok(Vec::new()) {
            chat = self.with_instructions(chat);
            chat.replies.clone().into_iter().for_each(|reply| self.place_reasoning(&mut chat, reply));
            lost = losses(&chat);
        }
        let is_earlier =
            |&reply: &usize| reply + 1 < chat.messages.len() && chat.messages[reply].get("tool_calls").is_none();
        let loses_stop = find_replies && self.stops_only_at_end && chat.replies.iter().any(is_earlier);
        if lost?.is_empty() && !loses_stop || chat.replies.is_empty() {
            chat.replies.retain(|_| find_replies);
            let (text, mut spans) = self.render_with_replies(&chat)?;
            let others = (0..chat.messages.len()).filter(|index| trains_others && !chat.replies.contains(index));
            spans.extend(self.contents((&chat, &text), others, |chat| self.text(chat))?);
            return Ok(Rendered::Whole(text, spans));
        }
        let exchange = |(&reply, start): (&usize, usize)| {
            let (asked, others) = (chat.first(reply), (start..reply).filter(|_| trains_others));
            let prompt = self.checked_prompt(&asked)?;
            let spans = self.contents((&asked, &prompt), others, |chat| self.prompt(chat))?;
            Ok(Exchange { prompt, spans, reply: self.reply(chat.first(reply + 1))? })
        };
        let starts = std::iter::once(0).chain(chat.replies.iter().map(|reply| reply + 1));
        chat.replies.iter().zip(starts).map(exchange).collect::<Result<_>>().map(Rendered::Exchanges)
    }

    /// The text that asks for a reply, with an instruction written in as it is for training.
    pub fn ask(&self, chat: Chat) -> Result<String> {
        self.checked_prompt(&self.with_instructions(chat))
    }

    fn checked_prompt(&self, chat: &Chat) -> Result<String> {
        // A template may leave out the results of an earlier turn's calls, as it does that turn's reasoning.
        let this_turn = chat.messages.iter().rposition(|turn| turn["role"] == "user").unwrap_or(0);
        let matters = |index: usize| match &chat.messages[index]["role"] {
            role if role == "tool" => index > this_turn,
            role => role != "assistant",
        };
        match dropped(chat, matters, |chat| self.prompt(chat))?.first() {
            Some(field) => Err(unwritten(chat, field)),
            None => self.prompt(chat),
        }
    }

    /// A system or developer message that the template refuses or drops becomes a system message, if that serves, and
    /// else opens the user's next turn.
    fn with_instructions(&self, chat: Chat) -> Chat {
        let unwritten = |chat: &Chat| {
            let end = chat.messages.iter().rposition(|turn| turn["role"] != "assistant").map_or(0, |last| last + 1);
            dropped(&chat.first(end), |index| is_instruction(&chat.messages[index]), |chat| self.prompt(chat))
        };
        let is_written = |chat: &Chat| unwritten(chat).is_ok_and(|lost| lost.is_empty());
        if !chat.messages.iter().any(is_instruction) || is_written(&chat) {
            return chat;
        }
        let mut renamed = chat.clone();
        renamed.messages.iter_mut().filter(|turn| is_instruction(turn)).for_each(|turn| turn["role"] = "system".into());
        let lost = unwritten(&renamed).unwrap_or_default();
        let later = |index: usize| index > 0 || lost.iter().any(|field| field.message == 0);
        let (some, all) = (fold_instructions(&renamed, later), fold_instructions(&renamed, |_| true));
        [renamed, some, all].into_iter().find(is_written).unwrap_or(chat)
    }

    /// Moves a reply's reasoning to the key that the template reads, or else into its content.
    fn place_reasoning(&self, chat: &mut Chat, reply: usize) {
        let is_given = |key: &&str| chat.messages[reply][*key].as_str().is_some_and(|text| !text.trim().is_empty());
        let Some(given) = REASONING_KEYS.into_iter().find(is_given) else { return };
        let mut bare = chat.first(reply + 1);
        let reasoning = bare.messages[reply][given].take();
        if let Value::Object(turn) = &mut bare.messages[reply] {
            turn.retain(|key, value| {
                !REASONING_KEYS.contains(&key.as_str()) || *value != reasoning && !value.is_null()
            });
        }
        let under = |key: &str| {
            let mut moved = bare.clone();
            moved.messages[reply][key] = reasoning.clone();
            let lost = dropped(&moved, |index| index == reply, |chat| self.text(chat)).ok()?;
            lost.iter().all(|field| field.pointer[1..] != *key).then(|| moved.messages.swap_remove(reply))
        };
        chat.messages[reply] = std::iter::once(given).chain(REASONING_KEYS).find_map(under).unwrap_or_else(|| {
            let (mut turn, reasoning) = (bare.messages[reply].clone(), reasoning.as_str().unwrap_or_default().trim());
            if !repeats(content(&turn), reasoning) {
                turn["content"] = format!("{}\n{reasoning}\n{}\n\n{}", THINK[0], THINK[1], content(&turn)).into();
            }
            turn
        });
    }

    /// What the model should write for the last message of `chat`, once it has been asked for that.
    fn reply(&self, mut chat: Chat) -> Result<String> {
        let (last, written) = (chat.messages.len() - 1, self.text(&chat)?);
        let lost = dropped(&chat, |index| index == last, |chat| self.text(chat))?;
        if let Some(field) = lost.iter().find(|field| field.pointer != "/content") {
            return Err(unwritten(&chat, field));
        }
        // One mark shows where the turn before ends, in the prompt and in the chat. Another stands for content that
        // the template would cut.
        let (said, boundary) = (content(&chat.messages[last]).to_owned(), placeholder(&written)?);
        let stand_in = placeholder(&format!("{written}{boundary}"))?;
        if let Some(before) = last.checked_sub(1) {
            chat.messages[before]["content"] = format!("{}{boundary}", content(&chat.messages[before])).into();
        }
        if !lost.is_empty() {
            chat.messages[last]["content"] = stand_in.to_string().into();
        }
        chat.replies = vec![last];
        let (prompt, (text, spans)) = (self.prompt(&chat.first(last))?, self.render_with_replies(&chat)?);
        let mut body = text[spans[0].clone()].to_owned();
        if !lost.is_empty() {
            body = if body.contains(stand_in) { body.replace(stand_in, &said) } else { format!("{said}\n{body}") };
        }
        let tails = [&prompt[..], &text[..spans[0].start]].map(|text| Some(text.rsplit_once(boundary)?.1));
        let [Some(asked), Some(header)] = tails else { return Ok(body) };
        Ok(match (format!("{header}{body}").strip_prefix(asked), asked.strip_prefix(header)) {
            (Some(rest), _) => rest.to_owned(),
            (None, Some(begun)) => continued(begun, body),
            (None, None) => body,
        })
    }
}

/// The rest of a reply that the prompt has `begun` in other words, as it does by opening a block of reasoning.
fn continued(begun: &str, body: String) -> String {
    match body.trim_start().strip_prefix(begun.trim()) {
        Some(rest) if begun.ends_with(char::is_whitespace) => rest.trim_start().to_owned(),
        Some(rest) => rest.to_owned(),
        None if begun.trim() == THINK[0] && !body.contains(THINK[1]) => format!("\n{}\n\n{body}", THINK[1]),
        None => body,
    }
}

/// The chat with each `chosen` instruction at the start of the user's next turn.
fn fold_instructions(chat: &Chat, chosen: impl Fn(usize) -> bool) -> Chat {
    let (mut folded, mut pending) = (chat.first(0), Vec::new());
    for (index, turn) in chat.messages.iter().enumerate() {
        if is_instruction(turn) && chosen(index) {
            pending.push(content(turn));
            continue;
        }
        let mut turn = turn.clone();
        if !pending.is_empty() && turn["role"] == "user" {
            turn["content"] = format!("{}\n\n{}", pending.join("\n\n"), content(&turn)).into();
        } else if !pending.is_empty() {
            folded.messages.push(message("user", &pending.join("\n\n")));
        }
        pending.clear();
        folded.replies.extend(chat.replies.contains(&index).then_some(folded.messages.len()));
        folded.messages.push(turn);
    }
    folded.messages.extend((!pending.is_empty()).then(|| message("user", &pending.join("\n\n"))));
    folded
}

fn unwritten(chat: &Chat, Field { message, pointer }: &Field) -> Diagnostic {
    let (key, role) = (pointer.split('/').nth(1).unwrap_or_default(), &chat.messages[*message]["role"]);
    Diagnostic::new(
        format!("the chat template drops text from the `{key}` of message {}, whose role is {role}", message + 1),
        "set `data.chat_template` to one that writes it, or take it out of the record",
    )
}
