//! Records that ask for a reply: GRPO's, and those of `ftc generate --prompts`.

use std::path::Path;

use ftc_ir::job::{DataRecipe, EvalRecords, PromptFormat};
use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use super::context::Context;
use super::format::Format;
use super::record::Exchange;
use super::sources::Sources;
use super::values::{self, as_text};
use super::{keys, messages};
use crate::files::Object;
use crate::text::{TextCodec, content};

const KEYS: [&str; 4] = ["prompt", "messages", "conversations", "conversation"];
pub const ANSWER: &str = "answer";

/// The record's prompt, as an exchange with no completion. A chat's last reply is set aside as its `answer`, unless it
/// has one.
pub(super) fn prompt(fields: &mut Object, drop_system: bool) -> Result<Exchange> {
    let mut rest = fields.clone();
    let Some((key, given)) = KEYS.into_iter().find_map(|key| Some((key, as_text(rest.shift_remove(key)?)))) else {
        let remedy =
            "give it `prompt` or `messages`, or rename a key with `data.columns`, as in {\"question\": \"prompt\"}";
        return Err(Diagnostic::new("the record has no prompt to reply to", remedy));
    };
    let text = given.as_str().filter(|_| key == "prompt").map(str::to_owned);
    let turns = if key == "prompt" { values::turns(given, key, "user") } else { values::list(given, key) }?;
    let context = Context::take(&mut rest, &turns, drop_system)?;
    let mut chat = context.chat(turns, Vec::new())?;
    if let Some(reply) = chat.messages.pop_if(|turn| turn["role"] == "assistant") {
        fields.entry(ANSWER).or_insert(content(&reply).into());
    }
    if chat.messages.iter().all(|turn| content(turn).is_empty()) {
        return Err(Diagnostic::new("the prompt is empty", "give it some text, or remove the record"));
    }
    let text = text.filter(|_| !context.needs_template());
    let prompt = text.as_ref().map_or(Ok(String::new()), |text| context.before(text).map(|before| before + text))?;
    Ok(Exchange { chat: Some(chat), prompt, completion: String::new(), prefers_chat: text.is_none() })
}

/// The tokens that ask for the reply, and whether they are a chat's.
pub(super) fn encode(codec: &TextCodec, exchange: Exchange, format: PromptFormat) -> Result<(Vec<u32>, bool)> {
    let Exchange { chat, prompt, prefers_chat, .. } = exchange;
    let is_formatted = codec.is_formatted(&prompt);
    match chat.filter(|_| prefers_chat || (format == PromptFormat::Auto && codec.has_template() && !is_formatted)) {
        Some(chat) => Ok((codec.asking(chat)?, true)),
        None => Ok((codec.opened(&prompt)?, is_formatted)),
    }
}

/// Calls `each` with every record of `file`, as the file has it, and its prompt's tokens. `system` is for those that have
/// no system message.
pub fn read_prompts(
    file: &Path,
    (recipe, system): (&DataRecipe, Option<&str>),
    codec: &TextCodec,
    each: &mut dyn FnMut(Value, Vec<u32>) -> Result<()>,
) -> Result<()> {
    // Or the name could be taken for that of a data set on the hub.
    if !file.is_file() {
        let remedy = "name a file of records; its name's ending says how to read it, so a pipe will not do";
        return Err(Diagnostic::new(format!("there is no file `{}`", file.display()), remedy));
    }
    let (sources, split) = (vec![file.display().to_string().as_str().into()], "train".to_owned());
    let mut recipe =
        DataRecipe { sources, split, config: None, eval: EvalRecords::None, eval_split: None, ..recipe.clone() };
    let asks = |key: &str| KEYS.contains(&key) || key == "system";
    recipe.format.retain(|key, _| asks(key));
    let variables = Format::compile(&recipe)?.variables;
    recipe.columns.retain(|_, key| asks(key) || variables.contains(key));
    for part in Sources::open(Path::new(""), &recipe)?.train(&|_| ())? {
        for row in part.rows(0)? {
            let row = row?;
            let mut ask = || {
                let record = row.parse()?;
                let mut fields = keys::fields(record.clone(), &recipe.columns, |_| (), &mut Vec::new())?;
                keys::refuse_media(&fields)?;
                // A file may hold records like the training data's, or prompts that are written out already.
                if recipe.format.is_empty() || variables.iter().any(|key| fields.contains_key(key)) {
                    part.format.apply(&mut fields, row.bytes, &mut Vec::new())?;
                }
                if let Some(system) = system.filter(|_| !has_system(&fields)) {
                    fields.insert("system".to_owned(), system.into());
                }
                each(record, encode(codec, prompt(&mut fields, false)?, recipe.prompt_format)?.0)
            };
            ask().map_err(|error| if error.place.is_some() { error } else { error.at(row.place) })?;
        }
    }
    Ok(())
}

fn has_system(fields: &Object) -> bool {
    let first = KEYS.into_iter().find_map(|key| fields.get(key)?.get(0).cloned());
    let first = first.and_then(|turn| messages::chat(vec![turn], Vec::new(), false).ok());
    fields.get("system").is_some_and(|it| it != "") || first.is_some_and(|chat| chat.messages[0]["role"] == "system")
}
