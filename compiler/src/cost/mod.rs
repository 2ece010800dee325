//! The cost model: a roofline for each op, and a timeline of the compute, communication and copy streams. The rules'
//! extraction, the choice of units and the search all go by it.

mod op;

use std::collections::BTreeSet;
use std::ops::Range;

use ftc_ir::op::{Cast, MomentFormat, Op};
use ftc_ir::plan::{
    Body, Buffer, Call, Command, Instruction, Program, Programs, Rates, Scope, Space, Stream, Transfer,
};
use ftc_ir::{Extent, Type};

use crate::hardware::Hardware;
use crate::passes::layout::Placement;
use crate::passes::schedule::Code;
pub(crate) use op::op_seconds;

/// The share of a transfer's time that computation loses even when the two overlap, to shared cores and bandwidth.
const INTERFERENCE: f64 = 0.25;
/// The same on a CPU, where a transfer takes its time from the cores that compute, and as much again from their caches.
const CPU_INTERFERENCE: f64 = 2.0;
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
    pub bodies: Vec<&'a Body>,
    pub body_seconds: Vec<f64>,
}

/// One optimizer step of `passes` full passes.
pub(crate) fn estimate(code: &Code, hardware: &Hardware, shards: usize, passes: usize) -> Estimate {
    let Hardware { ranks, nodes, ref rates, .. } = *hardware;
    let bodies = Vec::from_iter(code.bodies.iter().map(|routine| &routine.body));
    let (programs, body_seconds) = (&code.programs, bodies.iter().map(|body| body_seconds(body, rates)).collect());
    let model =
        Model { buffers: &code.buffers, rates, ranks, nodes, shards, bodies, body_seconds }.hiding_update(programs);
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
    let seconds = body.instructions.iter().enumerate().map(|(at, instruction)| {
        let (inputs, results) = (body.types(&instruction.inputs), body.types(&instruction.outputs));
        let (extent, in_place) = (body.extent_of(at, body.capacity), body.parts_in_place(instruction));
        let tiles = body.capacity.tokens.max(1) as f64 / extent.tokens.max(1) as f64;
        if !in_place.contains(&true) {
            return tiles * op_seconds(&instruction.op, &inputs, &results, extent, rates);
        }
        let parts = if matches!(instruction.op, Op::Split(_)) { results } else { inputs };
        let copy = |ty: Type| op_seconds(&Cast(ty.dtype).into(), &[ty], &[ty], extent, rates);
        tiles * parts.into_iter().zip(in_place).filter(|(_, stays)| !stays).map(|(part, _)| copy(part)).sum::<f64>()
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
        let can_wait = |it: &Instruction| matches!(it.op, Op::Update(update) if update.moments == MomentFormat::F32);
        let bodies = programs.update.commands.iter().filter_map(|command| match command {
            Command::Call(call) if self.bodies[call.body.0].instructions.iter().any(can_wait) => Some(call.body.0),
            Command::Call(_) | Command::Start { .. } | Command::Wait(_) => None,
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
                // The first shard gets the largest share.
                Command::Call(call) if call.shard.is_some_and(|shard| shard > 0) => {}
                Command::Call(call) => {
                    // On a CPU, the host's arena is as near as the other.
                    let bytes = if self.rates.overlaps { self.host_bytes(call) } else { 0 };
                    total.copies += bytes;
                    total.seconds += self.body_seconds[call.body.0] + bytes as f64 / self.rates.host;
                }
                Command::Wait(event) => total.seconds = total.seconds.max(events[*event]),
                Command::Start { transfer, after } => {
                    let (bytes, rate) = self.transfer(*transfer, program.capacity);
                    let (free, count) = match transfer.stream() {
                        Stream::Communication => (&mut communication_free, &mut total.traffic),
                        Stream::Copy => (&mut copy_free, &mut total.copies),
                    };
                    let seconds = self.rates.latency + bytes as f64 / rate;
                    *count += bytes;
                    *free = total.seconds.max(*free).max(after.map_or(0.0, |event| events[event])) + seconds;
                    events.push(*free);
                    total.seconds += seconds * interference(self.rates);
                    beside = Some(*free - seconds..*free);
                }
            }
            record(Timing { compute: begun..total.seconds, transfer: beside });
        }
        total
    }

    /// What a call's kernels read and write in the host's arena.
    fn host_bytes(&self, call: &Call) -> usize {
        let body = self.bodies[call.body.0];
        let is_on_host =
            |slot: &usize| call.bindings.get(*slot).is_some_and(|it| self.buffers[it.0.0].space == Space::Host);
        let bytes = |operand: &usize| body.variables[*operand].ty.bytes(body.capacity);
        let crossing = |Instruction { op, inputs, outputs, .. }: &Instruction| match op {
            Op::Embed(_) => usize::from(is_on_host(&inputs[0])) * bytes(&outputs[0]),
            _ => inputs.iter().chain(outputs).filter(|operand| is_on_host(operand)).map(bytes).sum(),
        };
        if (0..call.bindings.len()).any(|slot| is_on_host(&slot)) {
            body.instructions.iter().map(crossing).sum()
        } else {
            0
        }
    }

    /// The bytes that a rank sends, as in a ring, and the rate of the slowest link that they cross.
    fn transfer(&self, transfer: Transfer, capacity: Extent) -> (usize, f64) {
        let (buffer, scope, rounds) = match transfer {
            Transfer::Copy { from, .. } => return (self.buffers[from.0].bytes, self.rates.host),
            Transfer::CopyRows { ty, .. } => return (ty.bytes(capacity), self.rates.host),
            Transfer::AllGather { whole, .. } | Transfer::ReduceScatter { whole, .. } => (whole, Scope::Shards, 1),
            Transfer::AllReduce { buffer, among } => (buffer, among, 2),
        };
        let (members, rate) = self.ring(scope);
        (rounds * self.buffers[buffer.0].bytes.div_ceil(members) * (members - 1), rate)
    }

    /// The ranks in a collective, and the rate of its slowest link.
    fn ring(&self, scope: Scope) -> (usize, f64) {
        let Self { ranks, nodes, rates, .. } = *self;
        let (members, leaves_node) = match scope {
            Scope::World => (ranks, nodes > 1),
            Scope::Shards => (self.shards, self.shards > ranks / nodes),
            Scope::Replicas => (ranks / self.shards, nodes > 1),
        };
        (members, if leaves_node { rates.network.min(rates.link) } else { rates.link })
    }
}

const fn interference(rates: &Rates) -> f64 {
    if rates.overlaps { INTERFERENCE } else { CPU_INTERFERENCE }
}

/// The seconds that one group's transfers take in a training pass.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TransferCost {
    /// What computation loses to them, however small the group.
    pub fixed: f64,
    pub per_byte: f64,
}

/// For a group's weights, which come once for each direction, and for its gradients.
pub(crate) fn transfer_costs(hardware: &Hardware, placement: Placement) -> [TransferCost; 2] {
    let (&Hardware { ranks, nodes, ref rates, .. }, shards) = (hardware, placement.shards());
    let (_, link) = Model { buffers: &[], rates, ranks, nodes, shards, bodies: Vec::new(), body_seconds: Vec::new() }
        .ring(Scope::Shards);
    let (latency, collective) = (rates.latency * interference(rates), (shards - 1) as f64 / shards as f64 / link);
    let copy = 1.0 / rates.host / if placement.shards_weights() { shards as f64 } else { 1.0 };
    let [gathers, copies, scatters] =
        [placement.shards_weights(), placement.on_host.units > 0, shards > 1].map(f64::from);
    [
        TransferCost {
            fixed: 2.0 * (gathers + copies) * latency,
            per_byte: 2.0 * (gathers * collective + copies * copy),
        },
        TransferCost { fixed: scatters * (latency + rates.launch), per_byte: scatters * collective },
    ]
}
