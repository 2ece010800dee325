//! The cost model's view of a finished plan's step, command by command.

use ftc_ir::Verified;

use crate::cost::{Model, Timing, body_seconds};

/// For each command of `train`, `reduce` and `update`.
pub fn timeline(plan: &Verified) -> [Vec<Timing>; 3] {
    let (target, programs, rates) = (&plan.target, &plan.programs, &plan.explanation.rates);
    let model = Model {
        buffers: &plan.buffers,
        rates,
        ranks: target.ranks,
        nodes: target.nodes,
        shards: target.shards(),
        bodies: plan.bodies.iter().collect(),
        body_seconds: plan.bodies.iter().map(|body| body_seconds(body, rates)).collect(),
    }
    .hiding_update(programs);
    [&programs.train, &programs.reduce, &programs.update].map(|program| {
        let mut timings = Vec::new();
        model.program(program, |timing| timings.push(timing));
        timings
    })
}
