//! Records with several responses to compare: preference pairs and scored lists.

use ftc_ir::job::Responses;
use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use super::context::Context;
use super::record::{Exchange, Record, numbers};
use super::values::{self, as_text, mistyped};
use super::{Encoded, IGNORE};
use crate::files::Object;

/// Where a preference record may keep what its answers reply to.
const PROMPT_KEYS: [&str; 8] =
    ["prompt", "messages", "conversations", "conversation", "instruction", "question", "query", "input"];

/// Each response, with its prompt, as a record of its own; and its score. Leaves in `fields` what it does not read.
pub fn responses(fields: &mut Object, wanted: Responses, drop_system: bool) -> Result<Vec<(Record, f32)>> {
    let has = |key: &str| fields.contains_key(key);
    match (has("chosen") && has("rejected"), wanted) {
        (_, Responses::Ranked { most }) if has("response_ids") => scored(tokenized(fields, most)?, fields),
        (_, Responses::Ranked { most }) if has("responses") => scored(texts(fields, most, drop_system)?, fields),
        (true, _) => {
            check_count(2, wanted.most())?;
            Ok(preference(fields, drop_system)?.into_iter().zip([1.0, 0.0]).collect())
        }
        (false, Responses::Ranked { .. }) => {
            let remedy = "give `query`, `responses` and `scores`; `query_ids`, `response_ids` and `scores`; or `chosen` and `rejected`";
            Err(Diagnostic::new("`Rrhf` needs ranked responses, and the record has none", remedy))
        }
        (false, _) => {
            let remedy = "give `chosen` and `rejected`, or rename keys with `data.columns`; `Rrhf` takes scored lists";
            Err(Diagnostic::new("`Dpo` needs a preference pair, and the record has none", remedy))
        }
    }
}

fn check_count(responses: usize, most: usize) -> Result<()> {
    if (2..=most).contains(&responses) {
        return Ok(());
    }
    let cause = format!("the record has {}, not from 2 to {most}", ftc_ir::units::plural(responses, "response"));
    Err(Diagnostic::new(cause, "give each record at least two, and no more than `data.candidates`"))
}

/// They are counted before each gets its copy of the query.
fn candidates(fields: &mut Object, key: &str, most: usize) -> Result<Vec<Value>> {
    list(fields, key).and_then(|responses| check_count(responses.len(), most).map(|()| responses))
}

fn list(fields: &mut Object, key: &str) -> Result<Vec<Value>> {
    match fields.shift_remove(key).unwrap_or_default() {
        Value::Array(entries) => Ok(entries),
        other => Err(mistyped(key, &other, "a list with an entry for each response")),
    }
}

fn scored(records: Vec<Record>, fields: &mut Object) -> Result<Vec<(Record, f32)>> {
    let scores = list(fields, "scores")?;
    if scores.len() != records.len() {
        let cause = format!("the record has {} responses and {} scores", records.len(), scores.len());
        return Err(Diagnostic::new(cause, "give one score for each response"));
    }
    let number = |score: &Value| {
        let finite = score.as_f64().map(|score| score as f32).filter(|score| score.is_finite());
        finite.ok_or_else(|| Diagnostic::new(format!("`scores` holds {score}"), "make each score a number"))
    };
    records.into_iter().zip(&scores).map(|(record, score)| Ok((record, number(score)?))).collect()
}

fn tokenized(fields: &mut Object, most: usize) -> Result<Vec<Record>> {
    let query = numbers(&fields.shift_remove("query_ids").unwrap_or_default(), "query_ids")?;
    let record = |response: &Value| {
        let response = numbers(response, "response_ids")?;
        let labels = std::iter::repeat_n(IGNORE, query.len()).chain(response.iter().copied()).collect();
        Ok(Record::Tokenized(Encoded { ids: [query.as_slice(), &response].concat(), labels }))
    };
    candidates(fields, "response_ids", most)?.iter().map(record).collect()
}

fn texts(fields: &mut Object, most: usize, drop_system: bool) -> Result<Vec<Record>> {
    let query = as_text(fields.shift_remove("prompt").or_else(|| fields.shift_remove("query")).unwrap_or_default());
    let prompt = query.as_str().ok_or_else(|| mistyped("query", &query, "text"))?;
    let context = Context::take(fields, &[], drop_system)?;
    let record = |response: Value| match as_text(response) {
        Value::String(completion) => Record::exchange(&context, prompt, &completion, false),
        other => Err(mistyped("responses", &other, "a list of texts")),
    };
    candidates(fields, "responses", most)?.into_iter().map(record).collect()
}

fn preference(fields: &mut Object, drop_system: bool) -> Result<Vec<Record>> {
    let answers = ["chosen", "rejected"].map(|key| (key, as_text(fields.shift_remove(key).unwrap_or_default())));
    let mut take = |key: &'static str| Some((key, as_text(fields.shift_remove(key).filter(|value| value != "")?)));
    let (prompt_key, prompt) = PROMPT_KEYS.into_iter().find_map(&mut take).unwrap_or(("prompt", "".into()));
    let all_turns = [&prompt, &answers[0].1].into_iter().filter_map(Value::as_array).flatten().cloned();
    let mut context = Context::take(fields, &Vec::from_iter(all_turns), drop_system)?;
    if let (Value::String(prompt), [(_, Value::String(chosen)), (_, Value::String(rejected))]) = (&prompt, &answers) {
        if prompt.is_empty() && context.passages.is_empty() {
            return without_prompt([chosen, rejected], &context, fields);
        }
        // Only under the key `prompt` can a text be meant to run on into its answer.
        let record = |answer: &String| Record::exchange(&context, prompt, answer, prompt_key != "prompt");
        return [chosen, rejected].into_iter().map(record).collect();
    }

    let [chosen, rejected] = answers.map(|(key, answer)| values::turns(answer, key, "assistant"));
    let (chosen, rejected) = (chosen?, rejected?);
    // Answers that begin alike are whole conversations, and hold the prompt themselves.
    let shared = chosen.iter().zip(&rejected).take_while(|(a, b)| a == b).count();
    let shared = shared.min(chosen.len().min(rejected.len()).saturating_sub(1));
    let given = match prompt {
        Value::Array(given) if shared == 0 || given.first() != chosen.first() => [&given, &chosen[..shared]].concat(),
        // It is added unless the conversation holds it.
        Value::String(prompt) if shared > 0 || prompt.is_empty() => {
            context.passages.insert(0, prompt);
            chosen[..shared].to_vec()
        }
        Value::Array(_) => chosen[..shared].to_vec(),
        given => [values::turns(given, prompt_key, "user")?, chosen[..shared].to_vec()].concat(),
    };
    let record = |answer: Vec<Value>| context.chat(given.clone(), answer[shared..].to_vec()).map(Record::Chat);
    [chosen, rejected].into_iter().map(record).collect()
}

/// Two texts that hold their prompt themselves: the words that they start with alike.
fn without_prompt(answers: [&String; 2], context: &Context, others: &Object) -> Result<Vec<Record>> {
    let alike = answers[0].char_indices().zip(answers[1].chars()).take_while(|((_, a), b)| a == b);
    let end = alike.filter(|((_, letter), _)| letter.is_whitespace()).last().map_or(0, |((at, _), _)| at);
    let prompt = &answers[0][..end];
    // Short answers may begin alike by chance, while their question lies under a key that is not read.
    let suspect = others.iter().find(|(_, value)| value.is_string()).filter(|_| !prompt.contains('\n'));
    if prompt.trim().is_empty() || suspect.is_some() {
        let key = suspect.map_or("problem", |(key, _)| key);
        return Err(Diagnostic::new(
            "the pair has no prompt, so nothing says what its answers reply to",
            format!("give it a `prompt`, or rename a key to that with `data.columns`, as in {{\"{key}\": \"prompt\"}}"),
        ));
    }
    let prompt = context.before(prompt)? + prompt;
    let exchange = |answer: &String| Exchange {
        chat: None,
        prompt: prompt.clone(),
        completion: answer[end..].to_owned(),
        prefers_chat: false,
    };
    Ok(answers.map(|answer| Record::Exchange(Box::new(exchange(answer)))).into())
}
