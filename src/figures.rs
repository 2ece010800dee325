//! What a plan comes to, as numbers.

use crate::Plan;

/// A plan's sizes and limits.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Figures {
    /// Of the base model: tied ones once, and an adapter's not at all.
    pub parameters: usize,
    /// Those that training changes.
    pub trainable_parameters: usize,
    /// Every id is below it. It includes the added tokens.
    pub vocabulary: usize,
    /// `None` if they depend on data that the plan was compiled without.
    pub steps: Option<usize>,
    /// The most in one step: ranks × `train.micro_batch` × `train.accumulate`.
    pub sequences_per_step: usize,
    /// The most tokens in a record, or in one response with its prompt.
    pub tokens_per_record: usize,
    /// The most tokens in a pack, or in all of a ranked record's responses, each with its prompt.
    pub tokens_per_sequence: usize,
    /// On all nodes together.
    pub ranks: usize,
    /// Machines, each of which runs one process.
    pub nodes: usize,
    /// The most memory that a rank takes on its device.
    pub peak_bytes_per_rank: usize,
    /// What the peak had to stay within.
    pub budget_bytes_per_rank: usize,
    /// What a rank offloads to the host.
    pub host_bytes_per_rank: usize,
    /// What a rank sends to the others in a step.
    pub sent_bytes_per_step: usize,
    /// With full passes, by the compiler's cost model.
    pub estimated_step_seconds: f64,
}

impl Plan {
    /// What the plan trains, what a batch may hold, and the memory that it takes.
    pub fn figures(&self) -> Figures {
        let plan = &*self.verified;
        let tokens_per_sequence = ftc_runtime::sequence_room(plan);
        Figures {
            parameters: plan.base_parameters(),
            trainable_parameters: plan.trainable_parameters(),
            vocabulary: plan.model.vocabulary,
            steps: plan.steps(),
            sequences_per_step: plan.training.sequences_per_step(plan.target.ranks),
            tokens_per_record: plan.data.recipe.positions(plan.data.facts.as_ref()).min(tokens_per_sequence),
            tokens_per_sequence,
            ranks: plan.target.ranks,
            nodes: plan.target.nodes,
            peak_bytes_per_rank: plan.peak_bytes_per_rank(),
            budget_bytes_per_rank: plan.target.budget,
            host_bytes_per_rank: plan.memory.host_arena,
            sent_bytes_per_step: plan.explanation.traffic_per_step,
            estimated_step_seconds: plan.explanation.estimated_step_seconds,
        }
    }
}
