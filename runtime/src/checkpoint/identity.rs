//! What makes two runs the same job.
//!
//! Each name and each spelling of a value here is a part of the checkpoint format, so none is taken from a type's
//! `Debug` or `Display`. Numbers have the fewest decimal digits that tell them apart.

use std::collections::{BTreeMap, BTreeSet};

use ftc_ir::job::{DataFacts, Schedule, Warmup};
use ftc_ir::{DType, Diagnostic, Plan, Result};
use serde::{Deserialize, Serialize};

pub const WEIGHTS: &str = "model.weights";
pub const UNLEARNED: &str = "model.unlearned";
const STEPS: &str = "train.steps";
const TOKENS: &str = "data.tokens";
const START: &str = "adapter.init_from";
/// The facts whose fingerprints only sample the weights, each with the one that covers them all. The first release did
/// not save the latter.
const WHOLE: [(&str, &str); 2] = [(WEIGHTS, "model.all_weights"), (START, "adapter.init_from.all_weights")];

/// Named facts that must be equal for one run to continue another. How the work is split and where its files lie are
/// not among them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity(BTreeMap<String, String>);

impl Identity {
    pub fn of(plan: &Plan, data: &DataFacts, weights_fingerprint: &str) -> Self {
        let (training, recipe, ranks) = (&plan.training, &plan.data.recipe, plan.target.ranks);
        let mut facts = vec![
            ("model.config", plan.model.fingerprint.clone()),
            (WEIGHTS, weights_fingerprint.to_owned()),
            ("precision", precision(plan.model.precision).to_owned()),
            ("adapter", if plan.adapter.is_some() { "Lora" } else { "Full" }.to_owned()),
            ("objective", training.objective.to_string()),
            (TOKENS, data.fingerprint.clone()),
            ("data.packing", recipe.packing.to_string()),
            ("data.shuffle", training.shuffle.to_string()),
            ("train.sequences_per_step", training.sequences_per_step(ranks).to_string()),
            (STEPS, training.steps(ranks, data.train.sequences).to_string()),
            ("train.seed", training.seed.to_string()),
            ("train.optimizer.lr", training.learning_rate.to_string()),
            ("train.schedule", schedule(training.schedule).to_owned()),
            ("train.warmup", warmup(training.warmup)),
            ("train.clip", training.clip.to_string()),
        ];
        if recipe.packing {
            // It decides which records share a sequence.
            facts.push(("data.max_len", recipe.max_len.to_string()));
        }
        // A setting that the first release lacked is named only where it is used.
        if training.min_lr_ratio > 0.0 {
            facts.push(("train.min_lr_ratio", training.min_lr_ratio.to_string()));
        }
        if plan.adapter.as_ref().is_some_and(|adapter| adapter.dora) {
            facts.push(("adapter.dora", "true".to_owned()));
        }
        if !plan.model.added.unlearned.is_empty() {
            facts.push((UNLEARNED, serde_json::json!(plan.model.added.unlearned).to_string()));
        }
        if let Some(adapter) = &plan.adapter {
            let set = |names: &[String]| serde_json::json!(BTreeSet::from_iter(names)).to_string();
            facts.extend([
                ("adapter.rank", adapter.rank.to_string()),
                ("adapter.alpha", adapter.alpha.to_string()),
                ("adapter.dropout", adapter.dropout.to_string()),
                ("adapter.rslora", adapter.rslora.to_string()),
                ("adapter.targets", set(&adapter.target_modules)),
                ("adapter.train_also", set(&adapter.modules_to_save)),
            ]);
        }
        let facts = facts.into_iter().map(|(name, value)| (name.to_owned(), value));
        Self(facts.chain(training.arithmetic.clone()).collect())
    }

    /// Adds the fingerprint of the adapter that the run starts from, which is empty if there is none.
    pub fn starting_from(mut self, adapter_fingerprint: String) -> Self {
        if !adapter_fingerprint.is_empty() {
            self.0.insert(START.to_owned(), adapter_fingerprint);
        }
        self
    }

    /// Adds the fingerprints of all weights of the base and of the starting adapter. The second may be empty.
    pub fn with_all_weights(mut self, fingerprints: [String; 2]) -> Self {
        let facts = WHOLE.iter().zip(fingerprints).filter(|(_, fingerprint)| !fingerprint.is_empty());
        self.0.extend(facts.map(|((_, name), fingerprint)| ((*name).to_owned(), fingerprint)));
        self
    }

    /// The sampled and the whole fingerprint of the starting adapter, each empty if it is not known.
    pub fn start(&self) -> [String; 2] {
        [WHOLE[1].0, WHOLE[1].1].map(|name| self.get(name).unwrap_or_default().to_owned())
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// Of the whole run.
    pub fn steps(&self) -> Option<usize> {
        self.get(STEPS)?.parse().ok()
    }

    /// A line for each of the facts `names` that `saved` has otherwise.
    pub(super) fn differences<'a>(&self, saved: &Self, names: impl Iterator<Item = &'a str>) -> String {
        let differences = names.filter_map(|name| {
            let whole = WHOLE.iter().find(|(sampled, whole)| *sampled == name && saved.get(whole).is_some());
            let key = whole.map_or(name, |(_, whole)| whole);
            let [then, now] = [saved, self].map(|identity| identity.get(key).unwrap_or("not set"));
            (then != now).then(|| format!("\n  {}: {then} in the checkpoint, {now} now", in_words(name)))
        });
        differences.collect()
    }

    /// Refuses a checkpoint of another job, naming each difference. A job with more steps is the same one.
    pub(super) fn admit(&self, saved: &Self) -> Result<()> {
        let is_longer = saved.steps().is_some() && self.steps() > saved.steps();
        let counts = |name: &&str| WHOLE.iter().all(|(_, whole)| whole != name) && !(is_longer && *name == STEPS);
        let names = BTreeSet::from_iter(self.0.keys().chain(saved.0.keys()).map(String::as_str).filter(counts));
        let mut differences = self.differences(saved, names.into_iter());
        if saved.get(WHOLE[0].1).is_none() && self.get(TOKENS) != saved.get(TOKENS) {
            differences += "\n  an earlier ftc saved it, and this one may make other tokens of the same files";
        }
        if differences.is_empty() { Ok(()) } else { Err(different_job(&differences)) }
    }
}

const fn precision(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "F32",
        DType::Bf16 => "Bf16",
        DType::F16 => "F16",
        DType::Index | DType::Route | DType::U8 => "an integer",
    }
}

const fn schedule(schedule: Schedule) -> &'static str {
    match schedule {
        Schedule::Constant => "Constant",
        Schedule::Linear => "Linear",
        Schedule::Cosine => "Cosine",
    }
}

fn warmup(warmup: Warmup) -> String {
    match warmup {
        Warmup::Steps(steps) => format!("Steps({steps})"),
        Warmup::Ratio(ratio) => format!("Ratio({ratio})"),
    }
}

/// For the facts that no one field of the spec sets.
fn in_words(name: &str) -> &str {
    match name {
        "model.config" => "the model's config.json",
        WEIGHTS => "the model's weights",
        UNLEARNED => "the unlearned tokens whose rows train",
        TOKENS => "the tokenized data",
        "train.sequences_per_step" => "sequences per step (ranks × micro_batch × accumulate)",
        STEPS => "the number of steps, which may only grow",
        field => field,
    }
}

pub(super) fn different_job(differences: &str) -> Diagnostic {
    Diagnostic::new(
        format!("the checkpoint belongs to a different job:{differences}"),
        "change these back to resume; or start afresh, in another `output.dir` or with `--overwrite`\n\
         `ftc export` still writes the checkpoint's weights, and `init_from` takes its folder",
    )
}

#[cfg(test)]
mod tests {
    use ftc_ir::job::Objective;
    use ftc_ir::op::Ranking;

    use super::*;

    /// `tests/released` holds the names to the format, but only a few of the values.
    #[test]
    fn every_choice_is_spelled_as_version_1_has_it() {
        assert_eq!([DType::F32, DType::Bf16, DType::F16].map(precision), ["F32", "Bf16", "F16"]);
        let schedules = [Schedule::Constant, Schedule::Linear, Schedule::Cosine];
        assert_eq!(schedules.map(schedule), ["Constant", "Linear", "Cosine"]);
        assert_eq!([Warmup::Steps(7), Warmup::Ratio(1e-5)].map(warmup), ["Steps(7)", "Ratio(0.00001)"]);
        let rrhf = Ranking::Rrhf { weight: 1.0.into(), length_penalty: 0.3.into() };
        assert_eq!(
            [Objective::Sft, Objective::Ranked(rrhf)].map(|it| it.to_string()),
            ["Sft", "Rrhf(weight: 1, length_penalty: 0.3)"]
        );
    }
}
