//! The cost model's times for a step. This is all that the page needs of the compiler.

use std::ops::Range;

use ftc_compiler::{Timing, timeline};
use ftc_ir::Verified;
use ftc_ir::plan::{Command, Program};

pub(super) struct Step<'a> {
    /// Whose rates the times assume.
    pub hardware: String,
    pub phases: [Phase<'a>; 3],
}

/// One run of a program.
pub(super) struct Phase<'a> {
    pub name: &'static str,
    pub program: &'a Program,
    /// Its runs in a step.
    pub times: usize,
    pub moments: Vec<Moment<'a>>,
}

/// A command's seconds, from the start of its program.
pub(super) struct Moment<'a> {
    pub command: &'a Command,
    pub compute: Range<f64>,
    pub transfer: Option<Range<f64>>,
}

impl<'a> Step<'a> {
    pub fn of(plan: &'a Verified) -> Self {
        let [train, reduce, update] = timeline(plan);
        let phase = |name, program: &'a Program, times, timings: Vec<Timing>| {
            let moment = |(command, Timing { compute, transfer })| Moment { command, compute, transfer };
            Phase { name, program, times, moments: program.commands.iter().zip(timings).map(moment).collect() }
        };
        let phases = [
            phase("pass", &plan.programs.train, plan.training.accumulate, train),
            phase("reduce", &plan.programs.reduce, 1, reduce),
            phase("update", &plan.programs.update, 1, update),
        ];
        Self { hardware: plan.explanation.rates.hardware.clone(), phases }
    }
}

impl Phase<'_> {
    pub fn seconds(&self) -> f64 {
        self.moments.last().map_or(0.0, |last| last.compute.end)
    }
}
