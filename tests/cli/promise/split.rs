//! The settings that must not change what is learned: ranks, passes, sharding, recomputation, tiles, offloading and the budget.

use serde_json::Value;

use super::job::Job;
use crate::support::Random;

pub struct Split {
    pub settings: Vec<String>,
    /// For `ftc run`.
    pub flags: &'static [&'static str],
    /// Where the budget lies if it is tight, in percent of the way from the least peak to that with room to spare.
    squeeze: Option<i64>,
}

fn divisor(number: usize, random: &mut Random) -> usize {
    random.pick(&Vec::from_iter((1..=number).filter(|divisor| number.is_multiple_of(*divisor))))
}

impl Split {
    pub fn draw(job: &Job, random: &mut Random) -> Self {
        let sequences = job.sequences_per_step;
        let ranks = divisor(sequences, random);
        let micro_batch = if job.balances_experts { 1 } else { divisor(sequences / ranks, random) };
        let hybrid = format!("Hybrid(group: {})", divisor(ranks, random));
        let classes = format!("Classes({:?})", random.some_of(&job.model.classes, 3));
        // Only a tight budget makes a GPU offload.
        let squeeze = random
            .one_in(if job.on_gpu { 1 } else { 4 })
            .then(|| random.pick(&[-10, 0, 0, 0, 2, 5, 5, 10, 20, 40, 70, 100]));
        let recompute =
            if squeeze.is_some() && !random.one_in(4) { "Auto" } else { random.pick(&["Auto", "Never", "Layers"]) };
        let settings = vec![
            format!("target.ranks: {ranks}"),
            "target.threads: 1".to_owned(),
            format!("train.micro_batch: {micro_batch}"),
            format!("train.accumulate: {}", sequences / ranks / micro_batch),
            format!("train.recompute: {recompute}"),
            format!("sharding.strategy: {}", random.pick(&["Auto", "Replicate", "GradOp", "Full", "Full", &hybrid])),
            format!("sharding.wrap: {}", random.pick(&["Auto", &classes])),
            format!(
                "sharding.offload: {}",
                random.pick(&["Auto", "Auto", "Never", "Activations", "Optimizer", "Params"])
            ),
            format!("train.tiles: {}", random.pick(&["Auto", "Rows(32)", "Rows(32)", "Rows(96)"])),
        ];
        Self { settings, flags: if random.one_in(2) { &["--poison"] } else { &[] }, squeeze }
    }

    /// A budget at or below the peak in the summary of a plan that had room to spare.
    pub fn tight_budget(&self, roomy: &Value) -> Option<String> {
        let [least, most] =
            ["least", "peak"].map(|key| roomy["memory"][format!("{key}_bytes_per_rank")].as_i64().unwrap());
        Some(format!(r#"target.memory: "{}B""#, least + (most - least) * self.squeeze? / 100))
    }

    /// The split that differs from the plan in `summary` only in choices that change no bit. Among several ranks, the
    /// order of a sum depends on the units too.
    pub fn twin(&self, summary: &Value) -> Option<Vec<String>> {
        let (sharding, has_classes) = (&summary["sharding"], self.settings.iter().any(|it| it.contains("Classes")));
        let strategy = format!("sharding.strategy: {}", sharding["strategy"].as_str().unwrap());
        let plain = ["train.recompute: Never", "sharding.offload: Never"].map(str::to_owned);
        (sharding["ranks"] == 1 || has_classes).then(|| [&self.settings[..], &[strategy], &plain].concat())
    }
}
