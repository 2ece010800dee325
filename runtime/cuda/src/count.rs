//! What a step of a plan asks of a GPU, counted with none.

use std::collections::BTreeMap;

use ftc_ir::Plan;
use ftc_ir::op::Op;
use ftc_ir::plan::Command;

use crate::kernels::{LibraryGemm, Step, Variant};
use crate::lowering::lower;

/// The most that a card can do in a second.
#[derive(Clone, Copy, Debug)]
pub struct Peaks {
    pub flops: f64,
    pub bytes: f64,
    /// As in `sm_90`.
    pub architecture: u32,
}

/// One kernel's launches in an optimizer step, on one rank.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KernelWork {
    pub name: String,
    pub launches: usize,
    pub flops: f64,
    pub bytes: f64,
    /// The roofline: each launch takes at least the longer of its arithmetic and its memory traffic.
    pub seconds: f64,
}

/// What a step is called in counts and timings.
pub fn label(step: &Step) -> String {
    match step {
        Step::Kernel(_) => step.name().to_owned(),
        Step::Library(LibraryGemm { m, n, k, .. }) => format!("{} {m}x{n}x{k}", step.name()),
    }
}

/// For full passes of the longest records, with the card's fast variants, slowest kernel first. Transfers are left out.
pub fn count(plan: &Plan, peaks: Peaks) -> Vec<KernelWork> {
    let (programs, mut totals) = (&plan.programs, BTreeMap::<String, KernelWork>::new());
    let variants = &Variant::all_for(peaks.architecture);
    for (program, runs) in [(&programs.train, plan.training.accumulate), (&programs.reduce, 1), (&programs.update, 1)] {
        for command in &program.commands {
            let Command::Call(call) = command else { continue };
            if call.shard.is_some_and(|shard| shard > 0) {
                continue;
            }
            let body = &plan.bodies[call.body.0];
            for execution in body.executions(program.capacity) {
                let instruction = &body.instructions[execution.instruction];
                // A step's own figure is for a pass that is one record, and attention is quadratic in a record's length.
                let attends =
                    matches!(instruction.op, Op::Attention(_) | Op::AttentionGrad(_) | Op::AttentionRopeGrad(_));
                let records = if attends { plan.training.micro_batch as f64 } else { 1.0 };
                for step in lower(body, execution, call.block, variants) {
                    let (flops, bytes) = (step.work().flops * runs as f64 / records, step.work().bytes * runs as f64);
                    let total = totals.entry(label(&step)).or_default();
                    total.launches += runs;
                    total.flops += flops;
                    total.bytes += bytes;
                    total.seconds += (flops / peaks.flops).max(bytes / peaks.bytes);
                }
            }
        }
    }
    let mut kernels: Vec<_> = totals.into_iter().map(|(name, work)| KernelWork { name, ..work }).collect();
    kernels.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    kernels
}
