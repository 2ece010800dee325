//! What a job's loss is.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::op::Ranking;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Objective {
    #[default]
    Sft,
    Ranked(Ranking),
    /// For these two the host gives each response a weight, and a pass differentiates the weighted log-probabilities.
    Kto(Kto),
    Grpo(Grpo),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Kto {
    pub beta: f64,
    pub desirable_weight: f64,
    pub undesirable_weight: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Grpo {
    /// Replies to each prompt.
    pub group: usize,
    pub max_tokens: usize,
    pub temperature: f64,
    /// The weight of the KL divergence from the model without its adapter.
    pub beta: f64,
    pub rewards: Vec<Reward>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum Reward {
    /// 1 if the regular expression matches somewhere in the reply.
    Matches(String),
    /// 1 if the reply, or the part of it that a regular expression extracts, is the record's `answer`.
    Answer {
        #[serde(default)]
        extract: Option<String>,
    },
    /// 1 for a reply of this many tokens, less its distance from that as a share of `max_tokens`.
    Length {
        target: usize,
    },
    Weighted(f64, Box<Reward>),
}

impl Default for Kto {
    fn default() -> Self {
        Self { beta: 0.1, desirable_weight: 1.0, undesirable_weight: 1.0 }
    }
}

impl Default for Grpo {
    fn default() -> Self {
        Self { group: 8, max_tokens: 256, temperature: 1.0, beta: 0.0, rewards: Vec::new() }
    }
}

impl Grpo {
    pub const MAX_GROUP: usize = 128;
}

impl Reward {
    /// Its weight, and what that is the weight of.
    pub fn unweighted(&self) -> (f64, &Self) {
        let Self::Weighted(weight, inner) = self else { return (1.0, self) };
        let (more, reward) = inner.unweighted();
        (weight * more, reward)
    }
}

impl Objective {
    pub const fn ranking(&self) -> Option<&Ranking> {
        if let Self::Ranked(ranking) = self { Some(ranking) } else { None }
    }

    pub const fn grpo(&self) -> Option<&Grpo> {
        if let Self::Grpo(grpo) = self { Some(grpo) } else { None }
    }

    /// Whether the data's responses must be scored under the model as it starts.
    pub fn needs_reference(&self) -> bool {
        matches!(self, Self::Kto(_)) || self.ranking().is_some_and(Ranking::needs_reference)
    }

    /// Whether `score` leaves the adapter out, and runs before each training pass, which reads its result.
    pub fn scores_the_base(&self) -> bool {
        self.grpo().is_some_and(|grpo| grpo.beta > 0.0)
    }
}

// Checkpoints store these texts and compare them, so their spelling never changes.

impl fmt::Display for Objective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sft => f.write_str("Sft"),
            Self::Ranked(ranking) => ranking.fmt(f),
            Self::Kto(Kto { beta, desirable_weight: good, undesirable_weight: bad }) => {
                write!(f, "Kto(beta: {beta}, desirable_weight: {good}, undesirable_weight: {bad})")
            }
            Self::Grpo(Grpo { group, max_tokens, temperature, beta, rewards }) => {
                write!(f, "Grpo(group: {group}, max_tokens: {max_tokens}, temperature: {temperature}, beta: {beta}, ")?;
                write!(f, "rewards: [{}])", Vec::from_iter(rewards.iter().map(Reward::to_string)).join(", "))
            }
        }
    }
}

impl fmt::Display for Reward {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = |pattern: &str| serde_json::Value::from(pattern);
        match self {
            Self::Matches(pattern) => write!(f, "Matches({})", quoted(pattern)),
            Self::Answer { extract: None } => f.write_str("Answer()"),
            Self::Answer { extract: Some(pattern) } => write!(f, "Answer(extract: {})", quoted(pattern)),
            Self::Length { target } => write!(f, "Length(target: {target})"),
            Self::Weighted(weight, reward) => write!(f, "Weighted({weight}, {reward})"),
        }
    }
}
