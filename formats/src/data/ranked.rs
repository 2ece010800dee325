//! Records with several responses to compare: preference pairs and scored lists.

use ftc_ir::job::Responses;
use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use super::record::{Record, numbers};
use super::values::mistyped;
use super::{Encoded, IGNORE, messages};
use crate::files::Object;
use crate::text::message;

/// Where a preference record may keep what its answers reply to.
const PROMPT_KEYS: [&str; 6] = ["prompt", "messages", "conversations", "conversation", "instruction", "question"];

/// Each response, with its prompt, as a record of its own; and its score.
pub fn responses(mut fields: Object, wanted: Responses, drop_system: bool) -> Result<Vec<(Record, f32)>> {
    let has = |key: &str| fields.contains_key(key);
    match (has("chosen") && has("rejected"), wanted) {
        (_, Responses::Ranked { most }) if has("response_ids") => scored(tokenized(&fields, most)?, &fields),
        (_, Responses::Ranked { most }) if has("responses") => scored(texts(&mut fields, most)?, &fields),
        (true, _) => {
            check_count(2, wanted.most())?;
            Ok(preference(fields, drop_system)?.into_iter().zip([1.0, 0.0]).collect())
        }
        (false, Responses::Ranked { .. }) => {
            let remedy = "give `query`, `responses` and `scores`; `query_ids`, `response_ids` and `scores`; or `chosen` and `rejected`";
            Err(Diagnostic::new("`Rrhf` needs ranked responses, and the record has none", remedy))
        }
        (false, Responses::One | Responses::Pair) => {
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
fn candidates<'a>(fields: &'a Object, key: &str, most: usize) -> Result<&'a [Value]> {
    list(fields, key).and_then(|responses| check_count(responses.len(), most).map(|()| responses))
}

fn list<'a>(fields: &'a Object, key: &str) -> Result<&'a [Value]> {
    let value = fields.get(key).unwrap_or(&Value::Null);
    value.as_array().map(Vec::as_slice).ok_or_else(|| mistyped(key, value, "a list with an entry for each response"))
}

fn scored(records: Vec<Record>, fields: &Object) -> Result<Vec<(Record, f32)>> {
    let scores = list(fields, "scores")?;
    if scores.len() != records.len() {
        let cause = format!("the record has {} responses and {} scores", records.len(), scores.len());
        return Err(Diagnostic::new(cause, "give one score for each response"));
    }
    let number = |score: &Value| {
        let finite = score.as_f64().map(|score| score as f32).filter(|score| score.is_finite());
        finite.ok_or_else(|| Diagnostic::new(format!("`scores` holds {score}"), "make each score a number"))
    };
    records.into_iter().zip(scores).map(|(record, score)| Ok((record, number(score)?))).collect()
}

fn tokenized(fields: &Object, most: usize) -> Result<Vec<Record>> {
    let query = numbers(fields.get("query_ids").unwrap_or(&Value::Null), "query_ids")?;
    let record = |response: &Value| {
        let response = numbers(response, "response_ids")?;
        let labels = std::iter::repeat_n(IGNORE, query.len()).chain(response.iter().copied()).collect();
        Ok(Record::Tokenized(Encoded { ids: [query.as_slice(), &response].concat(), labels }))
    };
    candidates(fields, "response_ids", most)?.iter().map(record).collect()
}

fn texts(fields: &mut Object, most: usize) -> Result<Vec<Record>> {
    let query = fields.shift_remove("query").or_else(|| fields.shift_remove("prompt")).unwrap_or_default();
    let prompt = query.as_str().ok_or_else(|| mistyped("query", &query, "text"))?;
    let record = |response: &Value| {
        let completion = response.as_str().ok_or_else(|| mistyped("responses", response, "a list of texts"))?;
        Ok(Record::Completion { prompt: prompt.to_owned(), completion: completion.to_owned() })
    };
    candidates(fields, "responses", most)?.iter().map(record).collect()
}

fn preference(mut fields: Object, drop_system: bool) -> Result<Vec<Record>> {
    let answers = ["chosen", "rejected"].map(|key| (key, fields[key].take()));
    let (prompt_key, mut prompt) =
        PROMPT_KEYS.iter().find_map(|key| Some((*key, fields.shift_remove(*key)?))).unwrap_or(("prompt", "".into()));
    if let (Value::String(prompt), Some(input)) = (&mut prompt, fields.get("input").and_then(Value::as_str))
        && prompt_key == "instruction"
        && !input.is_empty()
    {
        *prompt += &format!("\n\n{input}");
    }
    if let (Value::String(prompt), [(_, Value::String(chosen)), (_, Value::String(rejected))]) = (&prompt, &answers)
        && prompt_key == "prompt"
    {
        let record = |answer: &String| Record::Completion { prompt: prompt.clone(), completion: answer.clone() };
        return Ok(vec![record(chosen), record(rejected)]);
    }

    let turns = |(key, value): (&str, Value), role: &str| match value {
        Value::String(text) => Ok(vec![message(role, &text)]),
        Value::Array(turns) => Ok(turns),
        turn @ Value::Object(_) => Ok(vec![turn]),
        other => Err(mistyped(key, &other, "text or messages")),
    };
    let [chosen, rejected] = answers.map(|answer| turns(answer, "assistant"));
    let (chosen, rejected) = (chosen?, rejected?);
    // Answers that begin alike are whole conversations, and hold the prompt themselves.
    let shared = chosen.iter().zip(&rejected).take_while(|(a, b)| a == b).count();
    let shared = shared.min(chosen.len().min(rejected.len()).saturating_sub(1));
    let context = match prompt {
        Value::Array(given) if shared == 0 || given.first() != chosen.first() => [&given, &chosen[..shared]].concat(),
        _ if shared > 0 || prompt == "" => chosen[..shared].to_vec(),
        given => turns((prompt_key, given), "user")?,
    };
    let record = |answer: Vec<Value>| {
        messages::chat(context.clone(), answer[shared..].to_vec(), &mut fields.clone(), drop_system)
    };
    [chosen, rejected].into_iter().map(|answer| record(answer).map(Record::Chat)).collect()
}
