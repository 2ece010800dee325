//! The cost model: a roofline for each op, and a timeline of the compute, communication and copy streams.

use std::collections::BTreeSet;
use std::ops::Range;

use ftc_ir::op::Op;
use ftc_ir::plan::{Body, Buffer, Command, Program, Programs, Rates, Scope, Stream, Transfer};

use crate::hardware::Hardware;
use crate::passes::bodies::input_types;
use crate::passes::schedule::Code;

/// The share of a transfer's time that computation loses even when the two overlap, to shared cores and bandwidth.
const INTERFERENCE: f64 = 0.25;
/// The same on a CPU, where a transfer takes its time from the cores that compute, and as much again from their caches.
const CPU_INTERFERENCE: f64 = 2.0;
/// Attention's rate as a share of a plain product's, as the softmax comes between its products.
const ATTENTION: f64 = 0.7;
/// A CPU makes an update inside the next forward pass, unless a transfer needs the new weights first. That hides this
/// share of the update, up to the second share of a training pass.
const HIDDEN_UPDATE: (f64, f64) = (0.75, 0.15);

/// For one rank.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Estimate {
    pub seconds: f64,
    pub traffic: usize,
    pub copies: usize,
}

/// When a command runs, in seconds from the start of its program.
#[derive(Clone, Debug)]
pub struct Timing {
    /// What it takes of the compute stream: a call's work, a wait's stall, or a transfer's interference.
    pub compute: Range<f64>,
    /// A transfer's time on its own stream.
    pub transfer: Option<Range<f64>>,
}

pub(crate) struct Model<'a> {
    pub buffers: &'a [Buffer],
    pub rates: &'a Rates,
    pub ranks: usize,
    pub nodes: usize,
    pub shards: usize,
    pub body_seconds: Vec<f64>,
}

/// One optimizer step of `passes` full passes.
pub(crate) fn estimate(code: &Code, hardware: &Hardware, shards: usize, passes: usize) -> Estimate {
    let Hardware { ranks, nodes, ref rates, .. } = *hardware;
    let body_seconds = code.bodies.iter().map(|routine| body_seconds(&routine.body, rates)).collect();
    let programs = &code.programs;
    let model = Model { buffers: &code.buffers, rates, ranks, nodes, shards, body_seconds }.hiding_update(programs);
    let mut step = Estimate::default();
    for (program, times) in [(&programs.train, passes), (&programs.reduce, 1), (&programs.update, 1)] {
        let once = model.program(program, drop);
        step.seconds += once.seconds * times as f64;
        step.traffic = step.traffic.saturating_add(once.traffic.saturating_mul(times));
        step.copies = step.copies.saturating_add(once.copies.saturating_mul(times));
    }
    step
}

pub(crate) fn body_seconds(body: &Body, rates: &Rates) -> f64 {
    let seconds = body.instructions.iter().map(|instruction| {
        let operands = instruction.inputs.iter().chain(&instruction.outputs);
        let moved: f64 = operands.map(|operand| body.variables[*operand].ty.bytes(body.capacity) as f64).sum();
        let flops = instruction.op.flops(&input_types(body, instruction), body.capacity);
        let attends = matches!(instruction.op, Op::Attention(_) | Op::AttentionGrad(_));
        let (arithmetic, traffic) = (flops / rates.flops / if attends { ATTENTION } else { 1.0 }, moved / rates.memory);
        rates.launch + if rates.overlaps { arithmetic.max(traffic) } else { arithmetic + traffic }
    });
    seconds.sum()
}

impl Model<'_> {
    /// Takes what a CPU hides off the time of the update's bodies.
    pub fn hiding_update(mut self, programs: &Programs) -> Self {
        let only_calls = |program: &Program| program.commands.iter().all(|command| matches!(command, Command::Call(_)));
        if self.rates.overlaps || !only_calls(&programs.train) || !only_calls(&programs.update) {
            return self;
        }
        let [train, update] = [&programs.train, &programs.update].map(|program| self.program(program, drop).seconds);
        let hidden = HIDDEN_UPDATE.0.min(HIDDEN_UPDATE.1 * train / update);
        let bodies = programs.update.commands.iter().filter_map(|command| match command {
            Command::Call(call) => Some(call.body.0),
            Command::Start { .. } | Command::Wait(_) => None,
        });
        BTreeSet::from_iter(bodies).into_iter().for_each(|body| self.body_seconds[body] *= 1.0 - hidden);
        self
    }

    pub fn program(&self, program: &Program, mut record: impl FnMut(Timing)) -> Estimate {
        let (mut total, mut events) = (Estimate::default(), Vec::<f64>::new());
        let (mut communication_free, mut copy_free) = (0.0, 0.0);
        for command in &program.commands {
            let (begun, mut beside) = (total.seconds, None);
            match command {
                Command::Call(call) => total.seconds += self.body_seconds[call.body.0],
                Command::Wait(event) => total.seconds = total.seconds.max(events[*event]),
                Command::Start { transfer, after } => {
                    let (bytes, rate) = self.transfer(*transfer);
                    let (free, count) = match transfer.stream() {
                        Stream::Communication => (&mut communication_free, &mut total.traffic),
                        Stream::Copy => (&mut copy_free, &mut total.copies),
                    };
                    let seconds = self.rates.latency + bytes as f64 / rate;
                    *count += bytes;
                    *free = total.seconds.max(*free).max(after.map_or(0.0, |event| events[event])) + seconds;
                    events.push(*free);
                    total.seconds += seconds * if self.rates.overlaps { INTERFERENCE } else { CPU_INTERFERENCE };
                    beside = Some(*free - seconds..*free);
                }
            }
            record(Timing { compute: begun..total.seconds, transfer: beside });
        }
        total
    }

    /// The bytes that a rank sends, as in a ring, and the rate of the slowest link that they cross.
    fn transfer(&self, transfer: Transfer) -> (usize, f64) {
        let Self { ranks, nodes, rates, .. } = *self;
        let (buffer, scope, rounds) = match transfer {
            Transfer::Copy { from, .. } => return (self.buffers[from.0].bytes, rates.host),
            Transfer::AllGather { whole, .. } | Transfer::ReduceScatter { whole, .. } => (whole, Scope::Shards, 1),
            Transfer::AllReduce { buffer, among } => (buffer, among, 2),
        };
        let (members, leaves_node) = match scope {
            Scope::World => (ranks, nodes > 1),
            Scope::Shards => (self.shards, self.shards > ranks / nodes),
            Scope::Replicas => (ranks / self.shards, nodes > 1),
        };
        let bytes = rounds * self.buffers[buffer.0].bytes.div_ceil(members) * (members - 1);
        (bytes, if leaves_node { rates.network.min(rates.link) } else { rates.link })
    }
}
