//! The settings that must not change what is learned: ranks, passes, sharding, recomputation and the budget.

use serde_json::Value;

use super::job::Job;
use crate::support::Random;

pub struct Split {
    pub settings: Vec<String>,
    /// For `ftc run`.
    pub flags: &'static [&'static str],
    /// The percentage of its activations' bytes that the budget leaves no room for, if the budget is tight.
    squeeze: Option<u64>,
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
        let squeeze = random.one_in(4).then(|| random.pick(&[0, 2, 10, 30, 60]));
        let recompute = if squeeze.is_some() { "Auto" } else { random.pick(&["Auto", "Never", "Layers"]) };
        let settings = vec![
            format!("target.ranks: {ranks}"),
            "target.threads: 1".to_owned(),
            format!("train.micro_batch: {micro_batch}"),
            format!("train.accumulate: {}", sequences / ranks / micro_batch),
            format!("train.recompute: {recompute}"),
            format!("sharding.strategy: {}", random.pick(&["Auto", "Replicate", "GradOp", "Full", "Full", &hybrid])),
            format!("sharding.wrap: {}", random.pick(&["Auto", &classes])),
            format!("sharding.offload: {}", random.pick(&["Auto", "Never", "Params"])),
        ];
        Self { settings, flags: if random.one_in(2) { &["--poison"] } else { &[] }, squeeze }
    }

    /// A budget at or below the peak in the summary of a plan that had room to spare.
    pub fn tight_budget(&self, roomy: &Value) -> Option<String> {
        let memory = &roomy["memory"];
        let lack = memory["device_by_kind"]["activations"].as_u64().unwrap_or(0) * self.squeeze? / 100;
        Some(format!(r#"target.memory: "{}B""#, memory["peak_bytes_per_rank"].as_u64().unwrap() - lack))
    }
}
