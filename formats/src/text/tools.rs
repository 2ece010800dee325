//! Fits a chat's tools and calls to what its template can write.

use ftc_ir::Result;
use serde_json::{Value, json};

use super::chat::{ChatTemplate, content};
use super::dropped::dropped;
use super::{Chat, TextCodec, message, python_json};

impl TextCodec {
    /// Says whether anything had to be written into the messages' text, which a template would have left out.
    pub(crate) fn fit_tools(&self, chat: &mut Chat) -> Result<bool> {
        let template = self.template(chat.tools.is_some())?;
        let has_calls = chat.messages.iter().any(|turn| turn.get("tool_calls").is_some());
        let is_formless = if has_calls { !template.mentions("tool_calls") } else { loses_results(template, chat) };
        let mut fitted = (has_calls && !is_formless).then(|| chat.clone());
        fitted.iter_mut().for_each(|fitted| fit_arguments(template, fitted));
        let spells_calls = is_formless || fitted.as_ref().is_some_and(|fitted| loses_calls(template, fitted));
        match fitted {
            _ if spells_calls => spell_calls(chat),
            Some(fitted) => *chat = fitted,
            None => {}
        }
        let unwritten = chat.tools.take_if(|_| !template.mentions("tools"));
        Ok(unwritten.map(|tools| spell_tools(template, chat, &tools)).is_some() || spells_calls)
    }
}

fn loses_results(template: &ChatTemplate, chat: &Chat) -> bool {
    let is_result = |index: usize| chat.messages[index]["role"] == "tool";
    (0..chat.messages.len()).any(is_result)
        && !template.mentions("tool")
        && !dropped(chat, is_result, |chat| template.text(chat)).is_ok_and(|lost| lost.is_empty())
}

/// Whether the template drops the name or the arguments of the last calls.
fn loses_calls(template: &ChatTemplate, chat: &Chat) -> bool {
    let end = chat.messages.iter().rposition(|turn| turn.get("tool_calls").is_some()).map_or(0, |last| last + 1);
    let (called, mut altered) = (chat.first(end), chat.first(end));
    let lost = dropped(&called, |index| index + 1 == end, |chat| template.text(chat)).unwrap_or_default();
    if lost.iter().any(|field| field.pointer.starts_with("/tool_calls")) {
        return true;
    }
    let (none, other) = (json!({}), json!({"other": "arguments"}));
    for given in arguments(&mut altered).filter(|given| **given != none && **given != "{}") {
        *given = if given.is_string() { python_json(&other).into() } else { other.clone() };
    }
    altered.messages != called.messages && template.text(&called).is_ok_and(|text| template.text(&altered) == Ok(text))
}

fn arguments(chat: &mut Chat) -> impl Iterator<Item = &mut Value> {
    let calls = chat.messages.iter_mut().filter_map(|turn| turn.get_mut("tool_calls")?.as_array_mut()).flatten();
    calls.filter_map(|call| {
        let function = if call.get("function").is_some() { &mut call["function"] } else { call };
        function.get_mut("arguments")
    })
}

fn decode(arguments: &mut Value) {
    if let Some(object) = arguments.as_str().and_then(|text| serde_json::from_str(text).ok()) {
        *arguments = Value::Object(object);
    }
}

/// Files hold a call's arguments as an object or as JSON text, and most templates take only one of the two. Given the
/// other, they fail or quote it twice.
fn fit_arguments(template: &ChatTemplate, chat: &mut Chat) {
    let written = template.text(chat);
    let is_kept = |text: &str, given: &Value| given.as_str().is_none_or(|given| text.contains(given));
    if written.is_ok_and(|text| arguments(chat).all(|given| is_kept(&text, given) && !is_quoted(&text, given))) {
        return;
    }
    let encode = |given: &mut Value| *given = given.as_str().map_or_else(|| python_json(given), str::to_owned).into();
    for convert in [decode, encode] {
        let mut converted = chat.clone();
        arguments(&mut converted).for_each(convert);
        if template.text(&converted).is_ok() {
            *chat = converted;
            return;
        }
    }
}

fn is_quoted(text: &str, arguments: &Value) -> bool {
    arguments.is_string() && text.contains(&python_json(arguments))
}

/// Calls become a part of their reply, and results a turn of the user, in the tags that Hermes and Qwen use.
fn spell_calls(chat: &mut Chat) {
    arguments(chat).for_each(decode);
    let (mut messages, mut replies, mut follows_result) = (Vec::<Value>::new(), Vec::new(), false);
    for (index, mut turn) in std::mem::take(&mut chat.messages).into_iter().enumerate() {
        let is_result = turn["role"] == "tool";
        if is_result {
            let mut text = format!("<tool_response>\n{}\n</tool_response>", content(&turn));
            if let Some(earlier) = messages.pop_if(|_| follows_result) {
                text = format!("{}\n{text}", content(&earlier));
            }
            turn = message("user", &text);
        } else if let Some(Value::Array(calls)) = turn.as_object_mut().and_then(|it| it.shift_remove("tool_calls")) {
            let tagged = |call: &Value| {
                format!("<tool_call>\n{}\n</tool_call>", python_json(call.get("function").unwrap_or(call)))
            };
            let said = Some(content(&turn).to_owned()).filter(|said| !said.is_empty());
            turn["content"] = Vec::from_iter(said.into_iter().chain(calls.iter().map(tagged))).join("\n").into();
        }
        replies.extend(chat.replies.contains(&index).then_some(messages.len()));
        messages.push(turn);
        follows_result = is_result;
    }
    (chat.messages, chat.replies) = (messages, replies);
}

/// The tools end the system message, or start the first turn if the template writes no such message.
fn spell_tools(template: &ChatTemplate, chat: &mut Chat, tools: &Value) {
    let lines: String = tools.as_array().into_iter().flatten().map(|tool| python_json(tool) + "\n").collect();
    let listing = format!("<tools>\n{lines}</tools>");
    let mut with_system = chat.clone();
    if with_system.messages[0]["role"] == "system" {
        with_system.messages[0]["content"] = format!("{}\n\n{listing}", content(&chat.messages[0])).into();
    } else {
        with_system.messages.insert(0, message("system", &listing));
        with_system.replies.iter_mut().for_each(|reply| *reply += 1);
    }
    if template.text(&with_system).is_ok_and(|text| text.contains(&listing)) {
        *chat = with_system;
    } else {
        let first = chat.messages.iter().position(|turn| turn["role"] == "user").unwrap_or(0);
        chat.messages[first]["content"] = format!("{listing}\n\n{}", content(&chat.messages[first])).into();
    }
}
