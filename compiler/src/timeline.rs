//! The cost model's view of a finished plan's step, command by command.

use ftc_ir::Verified;

use crate::cost::{Model, Timing, body_seconds};
use crate::hardware::Rates;

#[derive(Clone, Debug)]
pub struct Timeline {
    /// Whose rates were assumed, such as `the H100`.
    pub hardware: String,
    /// For each command of `train`, `reduce` and `update`.
    pub programs: [Vec<Timing>; 3],
}

impl Timeline {
    /// A plan records its step's time but not the rates behind it, so this takes the rates that give that time.
    pub fn of(plan: &Verified) -> Self {
        let possible = Rates::possible(&plan.target, plan.model.precision);
        let timelines = possible.into_iter().map(|(hardware, rates)| Self::at(plan, hardware, rates));
        let error = |timeline: &Self| {
            let [pass, reduce, update] =
                timeline.programs.each_ref().map(|timings| timings.last().map_or(0.0, |last| last.compute.end));
            (pass * plan.training.accumulate as f64 + reduce + update - plan.explanation.estimated_step_seconds).abs()
        };
        timelines.min_by(|a, b| error(a).total_cmp(&error(b))).expect("a verified target has a thread or a card")
    }

    fn at(plan: &Verified, hardware: String, rates: Rates) -> Self {
        let (target, programs) = (&plan.target, &plan.programs);
        let model = Model {
            buffers: &plan.buffers,
            rates,
            ranks: target.ranks,
            nodes: target.nodes,
            shards: target.shards(),
            body_seconds: plan.bodies.iter().map(|body| body_seconds(body, &rates)).collect(),
        };
        let programs = [&programs.train, &programs.reduce, &programs.update].map(|program| {
            let mut timings = Vec::new();
            model.program(program, |timing| timings.push(timing));
            timings
        });
        Self { hardware, programs }
    }
}
