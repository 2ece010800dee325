//! Tells a record's shape from its keys.

use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use super::context::Context;
use super::values::{self, as_text, kind, mistyped, take_text, truth};
use super::{Encoded, IGNORE};
use crate::files::Object;
use crate::text::{Chat, message};

/// The label that other tools give a token that is not trained.
const UNTRAINED_LABEL: i64 = -100;
/// Lists beside `input_ids` that are 0 for a token that is not trained.
const MASKS: [&str; 3] = ["assistant_masks", "completion_mask", "loss_mask"];
const LABELS: [&str; 2] = ["label", "kto_tag"];

pub enum Record {
    Tokenized(Encoded),
    Text(String),
    Exchange(Box<Exchange>),
    Chat(Chat),
    /// One with no completion, which the model is to write.
    Prompt(Box<Exchange>),
}

/// A request and its answer, both as a chat and as plain text.
pub struct Exchange {
    /// `None` if they are one text, cut in two.
    pub chat: Option<Chat>,
    pub prompt: String,
    pub completion: String,
    /// Whether the plain prompt is only ftc's wording for a job with no template.
    pub prefers_chat: bool,
}

impl Record {
    /// Leaves in `fields` what it does not read.
    pub fn from_fields(fields: &mut Object, drop_system: bool) -> Result<Self> {
        let has = |key: &str| fields.contains_key(key);
        let pair = |request, answer| {
            [answer, "response"].into_iter().find(|answer| has(request) && has(answer)).map(|it| [request, it])
        };
        if has("input_ids") {
            tokenized(fields).map(Self::Tokenized)
        } else if let Some(key) = ["messages", "conversations", "conversation"].into_iter().find(|key| has(key)) {
            refuse_bad_answer(fields)?;
            let turns = values::list(fields.shift_remove(key).unwrap_or_default(), key)?;
            Context::take(fields, &turns, drop_system)?.chat(Vec::new(), turns).map(Self::Chat)
        } else if let Some(keys) = pair("prompt", "completion") {
            refuse_bad_answer(fields)?;
            let [prompt, completion] = keys.map(|key| as_text(fields.shift_remove(key).unwrap_or_default()));
            let context = Context::take(fields, prompt.as_array().map_or(&[], Vec::as_slice), drop_system)?;
            if let (Value::String(prompt), Value::String(completion)) = (&prompt, &completion) {
                return Self::exchange(&context, prompt, completion, false);
            }
            let given = values::turns(prompt, keys[0], "user")?;
            context.chat(given, values::turns(completion, keys[1], "assistant")?).map(Self::Chat)
        } else if let Some([_, answer]) = pair("instruction", "output") {
            refuse_bad_answer(fields)?;
            alpaca(fields, answer, drop_system)
        } else if has("text") {
            let text = take_text(fields, "text")?;
            // Tools are of no use to a text, and stay unread.
            let unused = ["tools", "functions", "chat_template_kwargs"].map(|key| fields.shift_remove_entry(key));
            let before = Context::take(fields, &[], drop_system)?.before(&text)?;
            fields.extend(unused.into_iter().flatten());
            Ok(Self::Text(if before.is_empty() { text } else { before + &text }))
        } else {
            Err(unknown_shape(fields))
        }
    }

    /// For KTO: the record, and 1 if its answer is a good one or else 0.
    pub fn labelled(fields: &mut Object, drop_system: bool) -> Result<(Self, f32)> {
        let remedy = "give each record a `label` of true or false; `Dpo` takes pairs";
        let label = LABELS.into_iter().find_map(|key| fields.shift_remove(key));
        let label = label.ok_or_else(|| Diagnostic::new("`Kto` needs a `label`, and the record has none", remedy))?;
        let is_good =
            truth(&label).ok_or_else(|| Diagnostic::new(format!("the record's `label` is {label}"), remedy))?;
        let names_its_answer = fields.get("completion").or(fields.get("response")).is_some_and(Value::is_array);
        match Self::from_fields(fields, drop_system)? {
            // The label is of a chat's last reply, and the earlier ones are its prompt.
            Self::Chat(mut chat) if !names_its_answer => {
                chat.replies.drain(..chat.replies.len().saturating_sub(1));
                chat.masked.retain(|(reply, _)| chat.replies.contains(reply));
                Ok((Self::Chat(chat), f32::from(is_good)))
            }
            Self::Text(_) => Err(Diagnostic::new(
                "`Kto` needs a prompt and an answer, and the record is one text",
                "give it `prompt` and `completion`",
            )),
            record => Ok((record, f32::from(is_good))),
        }
    }

    pub fn exchange(context: &Context, prompt: &str, completion: &str, prefers_chat: bool) -> Result<Self> {
        let has_request = !prompt.is_empty() || !context.passages.is_empty();
        let given = Vec::from_iter((!prompt.is_empty()).then(|| message("user", prompt)));
        let chat = context.chat(given, vec![message("assistant", completion)])?;
        if context.needs_template() {
            return Ok(Self::Chat(chat));
        }
        let (prompt, completion) = (context.before(prompt)? + prompt, completion.to_owned());
        Ok(Self::Exchange(Box::new(Exchange { chat: has_request.then_some(chat), prompt, completion, prefers_chat })))
    }
}

/// Records for KTO say whether their answer is a good one, and supervised training would take the bad for good.
fn refuse_bad_answer(fields: &mut Object) -> Result<()> {
    for key in LABELS {
        // A number is as likely to name a class.
        let is_word = |flag: &&Value| flag.is_boolean() || flag.as_str().is_some_and(|it| it.parse::<f64>().is_err());
        match fields.get(key).filter(is_word).and_then(truth) {
            Some(true) => drop(fields.shift_remove(key)),
            Some(false) => {
                return Err(Diagnostic::new(
                    format!("`{key}` is false, which marks a bad answer, and `Sft` would train on it as a good one"),
                    format!(
                        "remove such records, or use `objective: Kto()`; if the key means something else, rename it in `data.columns`, as in \"{key}\": \"unused\""
                    ),
                ));
            }
            None => {}
        }
    }
    Ok(())
}

fn tokenized(fields: &mut Object) -> Result<Encoded> {
    let mut ids = numbers(&fields.shift_remove("input_ids").unwrap_or_default(), "input_ids")?;
    let mut beside_ids = |key: &str| {
        let values = fields.shift_remove(key).map(|list| numbers(&list, key)).transpose()?;
        match values {
            Some(values) if values.len() != ids.len() => Err(Diagnostic::new(
                format!("`{key}` has {} entries and `input_ids` has {}", values.len(), ids.len()),
                "give one entry for each token, not shifted",
            )),
            values => Ok(values),
        }
    };
    let mut labels = beside_ids("labels")?.unwrap_or_else(|| ids.clone());
    for key in MASKS {
        let masked = labels.iter_mut().zip(beside_ids(key)?.unwrap_or_default()).filter(|(_, mask)| *mask == 0);
        masked.for_each(|(label, _)| *label = IGNORE);
    }
    // There is no padding in a pass, so padded positions are left out.
    if let Some(mask) = beside_ids("attention_mask")? {
        for values in [&mut ids, &mut labels] {
            let mut mask = mask.iter();
            values.retain(|_| mask.next() != Some(&0));
        }
    }
    Ok(Encoded { ids, labels })
}

pub fn numbers(list: &Value, key: &str) -> Result<Vec<u32>> {
    let values = list.as_array().ok_or_else(|| mistyped(key, list, "a list of whole numbers"))?;
    let number = |value: &Value| match value
        .as_i64()
        .or(value.as_bool().filter(|_| key.contains("mask")).map(i64::from))
    {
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

fn alpaca(fields: &mut Object, answer: &str, drop_system: bool) -> Result<Record> {
    let (instruction, completion) = (take_text(fields, "instruction")?, take_text(fields, answer)?);
    let mut context = Context::take(fields, &[], drop_system)?;
    let mut passages = std::mem::take(&mut context.passages);
    passages.dedup();
    let (request, paired, input_section) = match passages.join("\n\n").as_str() {
        "" => (instruction.clone(), "", String::new()),
        input => (
            format!("{instruction}\n\n{input}"),
            ", paired with an input that provides further context",
            format!("### Input:\n{input}\n\n"),
        ),
    };
    let chat = context.chat(Vec::new(), vec![message("user", &request), message("assistant", &completion)])?;
    let prompt = format!(
        "{}Below is an instruction that describes a task{paired}. Write a response that appropriately completes the \
         request.\n\n### Instruction:\n{instruction}\n\n{input_section}### Response:\n",
        context.before("")?
    );
    Ok(match context.needs_template() {
        true => Record::Chat(chat),
        false => Record::Exchange(Box::new(Exchange { chat: Some(chat), prompt, completion, prefers_chat: true })),
    })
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
    if has("prompt") && fields.keys().all(|key| ["prompt", "system", super::ANSWER].contains(&key.as_str())) {
        return Diagnostic::new(
            "the record has a `prompt` and no `completion`, and supervised training takes an answer",
            "rename the answer's key in `data.columns`, as in {\"answer\": \"completion\"}; `objective: Grpo(…)` trains on prompts alone",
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
