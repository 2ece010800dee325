//! What a reply earns under GRPO.

use std::fmt;
use std::sync::Arc;

use ftc_formats::data::ANSWER;
use ftc_ir::job::{Grpo, Reward};
use ftc_ir::{Diagnostic, Plan, Result};
use regex::Regex;
use serde_json::Value;

/// One of the replies that GRPO has sampled.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Reply<'a> {
    /// Without special tokens.
    pub text: &'a str,
    /// Without the token that ended it.
    pub tokens: &'a [u32],
    /// Whether the model ended it, and not `max_tokens`.
    pub is_finished: bool,
    /// The record that it replies to, as a JSON object. Its keys are in lower case, and renamed as `data.columns` says.
    pub record: &'a str,
}

type Outcome = std::result::Result<f64, Box<dyn std::error::Error + Send + Sync>>;

/// A program's own reward. Each rank calls it for the replies that it has written, so several threads may at once.
///
/// A run resumes bit for bit only if the function gives the same reply the same reward. An error, or a reward that is not
/// finite, ends the run.
#[derive(Clone)]
pub struct RewardFunction(Arc<dyn Fn(&Reply) -> Outcome + Send + Sync>);

impl RewardFunction {
    /// For [`RunOptions::reward`](crate::RunOptions::reward).
    pub fn new(function: impl Fn(&Reply) -> Outcome + Send + Sync + 'static) -> Self {
        Self(Arc::new(function))
    }
}

impl fmt::Debug for RewardFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("RewardFunction")
    }
}

enum Rule {
    Matches(Regex),
    Answer(Option<Regex>),
    Length { target: f64, most: f64 },
    Function(RewardFunction),
}

/// Each with its weight.
pub struct Rewards(Vec<(f64, Rule)>);

fn pattern(text: &str) -> Result<Regex> {
    Regex::new(text).map_err(|error| {
        let fault = error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned();
        let remedy =
            "correct it; there is no look-around and no back-reference, and RON's r\"…\" needs no doubled backslashes";
        Diagnostic::new(format!("`{text}` is not a regular expression: {fault}"), remedy).in_field("objective.rewards")
    })
}

fn rules(grpo: &Grpo) -> Result<Vec<(f64, Rule)>> {
    let rule = |(weight, reward): (f64, &Reward)| {
        let rule = match reward {
            Reward::Matches(text) => Rule::Matches(pattern(text)?),
            Reward::Answer { extract } => Rule::Answer(extract.as_deref().map(pattern).transpose()?),
            Reward::Length { target } => Rule::Length { target: *target as f64, most: grpo.max_tokens as f64 },
            Reward::Weighted(..) => unreachable!("its weight has been taken"),
        };
        Ok((weight, rule))
    };
    grpo.rewards.iter().map(Reward::unweighted).map(rule).collect()
}

/// Checks the patterns of the plan's rewards.
pub fn check_rewards(plan: &Plan) -> Result<()> {
    plan.training.objective.grpo().map_or(Ok(()), |grpo| rules(grpo).map(drop))
}

/// The last match, or its first group that took part.
fn extracted<'a>(pattern: &Regex, text: &'a str) -> Option<&'a str> {
    let found = pattern.captures_iter(text).last()?;
    found.iter().skip(1).flatten().next().or(found.get(0)).map(|part| part.as_str())
}

/// It may have commas between its thousands. One too large for an f64 to tell from its neighbours counts as a text.
fn number(text: &str) -> Option<f64> {
    let is_grouped = text.trim().split('.').next()?.split(',').skip(1).all(|group| group.len() == 3);
    text.trim().replace(',', "").parse::<f64>().ok().filter(|number| is_grouped && number.abs() < 1e15)
}

fn is_same(reply: &str, answer: &str) -> bool {
    reply.trim() == answer.trim() || number(reply).is_some_and(|own| number(answer) == Some(own))
}

impl Rewards {
    pub fn new(grpo: &Grpo, function: Option<&RewardFunction>) -> Result<Self> {
        let mut rules = rules(grpo)?;
        rules.extend(function.map(|function| (1.0, Rule::Function(function.clone()))));
        if rules.is_empty() {
            let remedy = "name one, as in `rewards: [Answer()]`; a program can set `RunOptions::reward` instead";
            return Err(Diagnostic::new("`Grpo` has no reward", remedy).in_field("objective.rewards"));
        }
        Ok(Self(rules))
    }

    pub fn of(&self, reply: &Reply) -> Result<f64> {
        self.0.iter().map(|(weight, rule)| Ok(weight * rule.of(reply)?)).sum()
    }
}

impl Rule {
    fn of(&self, reply: &Reply) -> Result<f64> {
        Ok(match self {
            Self::Matches(pattern) => pattern.is_match(reply.text).into(),
            Self::Answer(extract) => {
                let record: Value = serde_json::from_str(reply.record).map_err(Diagnostic::bug)?;
                let answer = record[ANSWER].as_str().map_or_else(|| record[ANSWER].to_string(), str::to_owned);
                let Some(pattern) = extract else { return Ok(is_same(reply.text, &answer).into()) };
                let answer = extracted(pattern, &answer).filter(|_| number(&answer).is_none()).unwrap_or(&answer);
                extracted(pattern, reply.text).is_some_and(|part| is_same(part, answer)).into()
            }
            Self::Length { target, most } => 1.0 - (reply.tokens.len() as f64 - target).abs() / most,
            Self::Function(RewardFunction(function)) => {
                let failed = |cause| Diagnostic::new(cause, "correct the function, and resume the run");
                let reward = function(reply).map_err(|error| failed(format!("the reward function failed: {error}")))?;
                Some(reward)
                    .filter(|it| it.abs() < 1e30)
                    .ok_or_else(|| failed(format!("the reward function gave {reward}")))?
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn earned(reward: Reward, text: &str, answer: Value) -> f64 {
        let rewards = Rewards::new(&Grpo { max_tokens: 8, rewards: vec![reward], ..Grpo::default() }, None).unwrap();
        let record = &serde_json::json!({"answer": answer}).to_string();
        rewards.of(&Reply { text, tokens: &[0; 3], is_finished: true, record }).unwrap()
    }

    #[test]
    fn an_answer_counts_as_a_text_or_as_a_number() {
        let whole = |text, answer: &str| earned(Reward::Answer { extract: None }, text, answer.into());
        assert_eq!(
            [whole(" Lima\n", "Lima"), whole("1,200", "1200.0"), whole("1,2", "12"), whole("It is Lima", "Lima")],
            [1.0, 1.0, 0.0, 0.0]
        );
        assert_eq!(whole("12345678901234567", "12345678901234568"), 0.0);
        let part = |pattern: &str, text, answer| earned(Reward::Answer { extract: Some(pattern.into()) }, text, answer);
        assert_eq!(
            [part(r"\d+", "3 + 4 is 7.", 7.into()), part(r"\d+", "7, not 8", 7.into()), part(r"\d+", "no", 7.into())],
            [1.0, 0.0, 0.0]
        );
        assert_eq!(part(r"\d+", "5", "-2.5".into()), 0.0);
        assert_eq!(part("#### (.+)", "so\n#### 72", "48 + 24 = 72\n#### 72".into()), 1.0);
    }

    #[test]
    fn a_length_earns_by_its_distance_and_weights_multiply() {
        let weighted = |weight, reward| Reward::Weighted(weight, Box::new(reward));
        assert_eq!(earned(weighted(2.0, weighted(-3.0, Reward::Length { target: 5 })), "", Value::Null), -4.5);
    }
}
