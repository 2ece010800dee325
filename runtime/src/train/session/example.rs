//! The records that a program trains on, and whether a plan can take them.

use ftc_formats::data::{self, Encoded, IGNORE};
use ftc_ir::job::Responses;
use ftc_ir::units::plural;
use ftc_ir::{Diagnostic, Plan, Result};

/// One record of a batch, as tokens. Nothing is added to it or cut from it, and it needs no padding.
///
/// A session checks it against the plan when it is used.
#[derive(Clone, Debug, PartialEq)]
pub struct Example(Shape);

#[derive(Clone, Debug, PartialEq)]
enum Shape {
    Plain(Tokens),
    Ranked(Vec<(Tokens, f32)>),
}

#[derive(Clone, Debug, PartialEq)]
struct Tokens {
    ids: Vec<u32>,
    labels: Vec<Option<u32>>,
}

impl Example {
    /// For `Sft`. There is a label for each id, and `None` is not trained. Labels are not shifted: each is what the
    /// model should predict from the ids before its place, so the first is never trained.
    pub fn new(ids: impl Into<Vec<u32>>, labels: impl IntoIterator<Item = Option<u32>>) -> Self {
        Self(Shape::Plain(Tokens { ids: ids.into(), labels: labels.into_iter().collect() }))
    }

    /// For `Sft`: only the response is trained. With an empty prompt, it is plain text.
    pub fn completion(prompt: &[u32], response: &[u32]) -> Self {
        Self(Shape::Plain(Tokens::completion(prompt, response)))
    }

    /// For `Rrhf` and `Dpo`: responses to one prompt, each with its score. `Dpo` takes two, and prefers the higher.
    pub fn ranked<R: AsRef<[u32]>>(prompt: &[u32], responses: impl IntoIterator<Item = (R, f32)>) -> Self {
        let behind_prompt = |(response, score): (R, f32)| (Tokens::completion(prompt, response.as_ref()), score);
        Self(Shape::Ranked(responses.into_iter().map(behind_prompt).collect()))
    }

    fn encode(&self, plan: &Plan) -> Result<data::Example> {
        let example = match (&self.0, plan.data.recipe.responses) {
            (Shape::Plain(tokens), Responses::One) => vec![(tokens.encode(plan)?, 0.0)],
            (Shape::Plain(_), _) => {
                let cause = "the plan's objective ranks responses, and the example has none";
                return Err(Diagnostic::new(cause, "make it with `Example::ranked`"));
            }
            (Shape::Ranked(_), Responses::One) => {
                let remedy = "make it with `Example::new`, or compile with `objective: Rrhf()` or `Dpo()`";
                return Err(Diagnostic::new("the example has ranked responses, and `Sft` ranks none", remedy));
            }
            (Shape::Ranked(responses), wanted) => encode_ranked(responses, wanted, plan)?,
        };
        let repeated = if plan.shares_prompts() { (example.len() - 1) * data::shared_tokens(&example) } else { 0 };
        let tokens = example.iter().map(|(record, _)| record.ids.len()).sum::<usize>() - repeated;
        let room = sequence_room(plan);
        if tokens > room {
            let cause = format!("the example comes to {}, and the plan has room for {room}", plural(tokens, "token"));
            let remedy = "the plan is sized for the data that it was compiled with; compile it with `no_data`";
            return Err(Diagnostic::new(cause, remedy));
        }
        Ok(example)
    }
}

impl Tokens {
    fn completion(prompt: &[u32], response: &[u32]) -> Self {
        let labels = prompt.iter().map(|_| None).chain(response.iter().copied().map(Some));
        Self { ids: [prompt, response].concat(), labels: labels.collect() }
    }

    fn encode(&self, plan: &Plan) -> Result<Encoded> {
        let (Self { ids, labels }, vocabulary) = (self, plan.model.vocabulary);
        let max_len = plan.data.recipe.positions(plan.data.facts.as_ref());
        if ids.is_empty() {
            return Err(Diagnostic::new("the example has no tokens", "leave it out"));
        }
        if labels.len() != ids.len() {
            let cause = format!("the example has {} and {}", plural(ids.len(), "id"), plural(labels.len(), "label"));
            return Err(Diagnostic::new(cause, "give one label for each id, with `None` where nothing is trained"));
        }
        if ids.len() > max_len {
            let cause = format!("the example has {} tokens, and `data.max_len` is {max_len}", ids.len());
            return Err(Diagnostic::new(cause, "shorten it, or compile with a higher `data.max_len`"));
        }
        let mut all = ids.iter().map(|id| ("token id", id)).chain(labels.iter().flatten().map(|id| ("label", id)));
        if let Some((what, id)) = all.find(|(_, id)| **id as usize >= vocabulary) {
            let cause = format!("{what} {id} is past the model's vocabulary of {vocabulary} tokens");
            return Err(Diagnostic::new(cause, "use the model's own tokenizer, and `None` for a label of -100"));
        }
        let labels = std::iter::once(IGNORE).chain(labels[1..].iter().map(|label| label.unwrap_or(IGNORE)));
        Ok(Encoded { ids: ids.clone(), labels: labels.collect() })
    }
}

fn encode_ranked(responses: &[(Tokens, f32)], wanted: Responses, plan: &Plan) -> Result<data::Example> {
    if !(2..=wanted.most()).contains(&responses.len()) {
        let cause = format!("the example has {}", plural(responses.len(), "response"));
        let remedy = match wanted {
            Responses::Ranked { most } => format!("give from 2 to {most}; `data.candidates` sets the most"),
            _ => "give `Dpo` a chosen and a rejected one".to_owned(),
        };
        return Err(Diagnostic::new(cause, remedy));
    }
    let encode = |(tokens, score): &(Tokens, f32)| match tokens.encode(plan)? {
        _ if !score.is_finite() => Err(Diagnostic::new(format!("a score is {score}"), "make each a finite number")),
        record if record.trained() == 0 => {
            Err(Diagnostic::new("a response has no token to score", "give it a token, and a prompt before it"))
        }
        record => Ok((record, *score)),
    };
    let mut example = responses.iter().map(encode).collect::<Result<data::Example>>()?;
    if wanted == Responses::Pair {
        if example[0].1 == example[1].1 {
            return Err(Diagnostic::new("the two responses have the same score", "give the chosen one the higher"));
        }
        example.sort_by(|a, b| b.1.total_cmp(&a.1));
    }
    Ok(example)
}

/// The most tokens that each sequence of a pass can have.
pub fn sequence_room(plan: &Plan) -> usize {
    let programs = &plan.programs;
    programs.train.capacity.tokens.min(programs.score.capacity.tokens) / plan.training.micro_batch.max(1)
}

pub fn place(index: usize) -> String {
    format!("batch[{index}]")
}

/// The error is that of the first bad example.
pub fn encode(batch: &[Example], plan: &Plan) -> Result<Vec<data::Example>> {
    if batch.is_empty() {
        return Err(Diagnostic::new("the batch is empty", "give it at least one example"));
    }
    let encode = |(index, example): (usize, &Example)| example.encode(plan).map_err(|error| error.at(place(index)));
    let examples = batch.iter().enumerate().map(encode).collect::<Result<Vec<_>>>()?;
    if examples.iter().flatten().all(|(record, _)| record.trained() == 0) {
        let remedy = "give an example a label, after its first, that is not `None`";
        return Err(Diagnostic::new("the batch has no trained token", remedy));
    }
    Ok(examples)
}
