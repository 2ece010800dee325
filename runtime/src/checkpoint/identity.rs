//! What makes two runs the same job.
//!
//! Each name and each spelling of a value here is a part of the checkpoint format, so none is taken from a type's
//! `Debug` or `Display`. Numbers have the fewest decimal digits that tell them apart.

use std::collections::{BTreeMap, BTreeSet};

use ftc_ir::job::{DataFacts, Schedule, Warmup};
use ftc_ir::op::Ranking;
use ftc_ir::{DType, Diagnostic, Plan, Result};
use serde::{Deserialize, Serialize};

/// Named facts that must be equal for one run to continue another. How the work is split and where its files lie are
/// not among them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity(BTreeMap<String, String>);

impl Identity {
    pub fn of(plan: &Plan, data: &DataFacts, weights_fingerprint: &str) -> Self {
        let (training, recipe, ranks) = (&plan.training, &plan.data.recipe, plan.target.ranks);
        let mut facts = vec![
            ("model.config", plan.model.fingerprint.clone()),
            ("model.weights", weights_fingerprint.to_owned()),
            ("precision", precision(plan.model.precision).to_owned()),
            ("adapter", if plan.adapter.is_some() { "Lora" } else { "Full" }.to_owned()),
            ("objective", objective(training.ranking)),
            ("data.tokens", data.fingerprint.clone()),
            ("data.packing", recipe.packing.to_string()),
            ("data.shuffle", training.shuffle.to_string()),
            ("train.sequences_per_step", training.sequences_per_step(ranks).to_string()),
            ("train.steps", training.steps(ranks, data.train.sequences).to_string()),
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
        if !plan.model.added.unlearned.is_empty() {
            facts.push(("model.unlearned", serde_json::json!(plan.model.added.unlearned).to_string()));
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
            self.0.insert("adapter.init_from".to_owned(), adapter_fingerprint);
        }
        self
    }

    /// Refuses a checkpoint of another job, naming each difference.
    pub(super) fn admit(&self, saved: &Self) -> Result<()> {
        let names: BTreeSet<_> = self.0.keys().chain(saved.0.keys()).collect();
        let differences = names.into_iter().filter_map(|name| {
            let [then, now] = [saved, self].map(|identity| identity.0.get(name).map_or("not set", String::as_str));
            (then != now).then(|| format!("\n  {}: {then} in the checkpoint, {now} now", in_words(name)))
        });
        match differences.collect::<String>() {
            differences if differences.is_empty() => Ok(()),
            differences => Err(different_job(&differences)),
        }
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

fn objective(ranking: Option<Ranking>) -> String {
    match ranking {
        None => "Sft".to_owned(),
        Some(Ranking::Rrhf { weight, length_penalty }) => {
            format!("Rrhf(weight: {}, length_penalty: {})", weight.0, length_penalty.0)
        }
        Some(Ranking::Dpo { beta }) => format!("Dpo(beta: {})", beta.0),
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
        "model.weights" => "the model's weights",
        "model.unlearned" => "the unlearned tokens whose rows train",
        "data.tokens" => "the tokenized data",
        "train.sequences_per_step" => "sequences per step (ranks × micro_batch × accumulate)",
        "train.steps" => "the number of steps",
        field => field,
    }
}

pub(super) fn different_job(differences: &str) -> Diagnostic {
    Diagnostic::new(
        format!("the checkpoint belongs to a different job:{differences}"),
        "change these back to resume; or start afresh, in another `output.dir` or with `--overwrite`",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `tests/released` holds the names to the format, but only a few of the values.
    #[test]
    fn every_choice_is_spelled_as_version_1_has_it() {
        assert_eq!([DType::F32, DType::Bf16, DType::F16].map(precision), ["F32", "Bf16", "F16"]);
        let schedules = [Schedule::Constant, Schedule::Linear, Schedule::Cosine];
        assert_eq!(schedules.map(schedule), ["Constant", "Linear", "Cosine"]);
        assert_eq!([Warmup::Steps(7), Warmup::Ratio(1e-5)].map(warmup), ["Steps(7)", "Ratio(0.00001)"]);
        let rrhf = Ranking::Rrhf { weight: 1.0.into(), length_penalty: 0.3.into() };
        let objectives = [None, Some(rrhf), Some(Ranking::Dpo { beta: 0.1.into() })];
        assert_eq!(objectives.map(objective), ["Sft", "Rrhf(weight: 1, length_penalty: 0.3)", "Dpo(beta: 0.1)"]);
    }
}
