//! What makes two runs the same job.

use std::collections::{BTreeMap, BTreeSet};

use ftc_ir::job::DataFacts;
use ftc_ir::{Diagnostic, Plan, Result};
use serde::{Deserialize, Serialize};

/// Named facts that must be equal for one run to continue another. How the work is split and where its files lie are
/// not among them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity(BTreeMap<String, String>);

impl Identity {
    pub fn of(plan: &Plan, data: &DataFacts, weights_fingerprint: &str) -> Self {
        let (training, recipe, ranks) = (&plan.training, &plan.data.recipe, plan.target.ranks);
        let mut facts = vec![
            ("the model's config.json", plan.model.fingerprint.clone()),
            ("the model's weights", weights_fingerprint.to_owned()),
            ("precision", format!("{:?}", plan.model.precision)),
            ("adapter", if plan.adapter.is_some() { "Lora" } else { "Full" }.to_owned()),
            ("objective", training.ranking.map_or("Sft".to_owned(), |ranking| ranking.to_string())),
            ("the tokenized data", data.fingerprint.clone()),
            ("data.packing", recipe.packing.to_string()),
            ("data.shuffle", training.shuffle.to_string()),
            ("sequences per step (ranks × micro_batch × accumulate)", training.sequences_per_step(ranks).to_string()),
            ("the number of steps", training.steps(ranks, data.train.sequences).to_string()),
            ("train.seed", training.seed.to_string()),
            ("train.optimizer.lr", training.learning_rate.to_string()),
            ("train.schedule", format!("{:?}", training.schedule)),
            ("train.warmup", format!("{:?}", training.warmup)),
            ("train.clip", training.clip.to_string()),
        ];
        if recipe.packing {
            // It decides which records share a sequence.
            facts.push(("data.max_len", recipe.max_len.to_string()));
        }
        if let Some(adapter) = &plan.adapter {
            let set = |names: &[String]| format!("{:?}", Vec::from_iter(BTreeSet::from_iter(names)));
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
            (then != now).then(|| format!("\n  {name}: {then} in the checkpoint, {now} now"))
        });
        match differences.collect::<String>() {
            differences if differences.is_empty() => Ok(()),
            differences => Err(different_job(&differences)),
        }
    }
}

pub(super) fn different_job(differences: &str) -> Diagnostic {
    Diagnostic::new(
        format!("the checkpoint belongs to a different job:{differences}"),
        "change these back to resume; or start afresh, in another `output.dir` or with `--overwrite`",
    )
}
