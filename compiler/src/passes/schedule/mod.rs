//! Scheduling: the programs, with an explicit start and wait for every transfer, and their buffers placed.

mod activations;
mod caches;
mod muon;
mod pass;
mod step;

use std::collections::HashMap;
use std::rc::Rc;

use ftc_ir::graph::External;
use ftc_ir::plan::{
    Body, BodyId, Buffer, BufferId, BufferKind, Call, Command, Memory, Place, Port, Program, Programs, Space, Transfer,
};
use ftc_ir::{DType, Extent, Type};

use super::allocate::{Lifetime, aligned, allocate};
use super::bodies::{Binding, Routine};
use super::compiled_blocks::{BodyForm, CompiledBlocks};
use super::layout::Layout;
use super::recompute::Keep;
use super::{BlockGraph, update};

/// The executable part of a plan.
#[derive(Debug)]
pub(crate) struct Code {
    pub buffers: Vec<Buffer>,
    pub ports: Vec<(Port, BufferId)>,
    pub bodies: Vec<Rc<Routine>>,
    pub programs: Programs,
    /// Without the reserves.
    pub memory: Memory,
}

/// What the blocks keep for their backward calls, and where.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Keeping {
    /// A level for each block, or none to leave the training pass out.
    pub keeps: Vec<Keep>,
    /// How many of the blocks that have a backward call, from the first, keep theirs on the host.
    pub offloaded: usize,
}

pub(crate) fn schedule(compiled: &CompiledBlocks, layout: &Layout, form: BodyForm, keeping: &Keeping) -> Code {
    let mut scheduler = Scheduler::new(compiled, layout, form);
    let prepare = scheduler.program(Extent::default(), Scheduler::prepare);
    let train = scheduler.program(compiled.settings.pass, |s| s.train(keeping));
    let reduce = scheduler.program(Extent::default(), Scheduler::reduce);
    let update = scheduler.program(Extent::default(), Scheduler::update);
    let score = scheduler.program(compiled.settings.pass, |s| s.each_block(|block, _| [compiled.score(block, form)]));
    // Last, as its caches take what the others leave.
    let decode = scheduler.program(compiled.settings.decode, Scheduler::decode);
    scheduler.finish(Programs { prepare, train, reduce, update, score, decode })
}

/// The programs of a plan to generate with. Its caches hold at least `least_tokens`, and may grow towards `ceiling`.
pub(crate) fn schedule_generation(
    compiled: &CompiledBlocks,
    layout: &Layout,
    form: BodyForm,
    (least_tokens, ceiling): (usize, usize),
) -> Code {
    let mut scheduler = Scheduler::new(compiled, layout, form);
    (scheduler.cached_tokens[0], scheduler.ceiling) = (least_tokens, Some(ceiling));
    let prepare = scheduler.program(Extent::default(), Scheduler::prepare);
    let decode = scheduler.program(compiled.settings.decode, Scheduler::decode);
    scheduler.finish(Programs { prepare, decode, ..Programs::default() })
}

/// The one program whose time and memory depend on `keeping`.
pub(crate) fn schedule_training_pass(
    compiled: &CompiledBlocks,
    layout: &Layout,
    form: BodyForm,
    keeping: &Keeping,
) -> Code {
    let mut scheduler = Scheduler::new(compiled, layout, form);
    let train = scheduler.program(compiled.settings.pass, |s| s.train(keeping));
    scheduler.finish(Programs { train, ..Programs::default() })
}

struct Scheduler<'a> {
    compiled: &'a CompiledBlocks,
    layout: &'a Layout,
    form: BodyForm,
    cached_tokens: [usize; 2],
    /// The end of the memory that caches may take of, if it is not that of the other programs.
    ceiling: Option<usize>,
    buffers: Vec<Buffer>,
    ports: Vec<(Port, BufferId)>,
    /// For each block, the first of the buffers of its precomputed values.
    precomputed: Vec<usize>,
    bodies: Vec<Rc<Routine>>,
    body_ids: HashMap<String, BodyId>,
    memory: Memory,
    /// Buffers before this one persist, and fill the arenas' first bytes.
    persistent: usize,
    persistent_bytes: [usize; 2],
    /// The program being written, and its transfers by event.
    commands: Vec<Command>,
    transfers: Vec<Transfer>,
}

impl<'a> Scheduler<'a> {
    fn new(compiled: &'a CompiledBlocks, layout: &'a Layout, form: BodyForm) -> Self {
        let mut buffers = layout.buffers.clone();
        let pass = if compiled.settings.trains { compiled.settings.pass } else { Extent::default() };
        let port = |port: Port| {
            let (name, dtype) = (port.name().to_owned(), Some(port.ty(compiled.settings.vocabulary).dtype));
            let bytes = port.bytes(compiled.settings.vocabulary, pass, compiled.settings.decode);
            buffers.push(Buffer { name, kind: BufferKind::Port, dtype, space: Space::Device, offset: 0, bytes });
            (port, BufferId(buffers.len() - 1))
        };
        let ports = Port::all().map(port).collect();

        let mut precomputed = Vec::new();
        for (number, block) in compiled.lowered.blocks.iter().enumerate() {
            precomputed.push(buffers.len());
            buffers.extend(compiled.code(number, form.precompute).precomputed.iter().map(|(name, ty)| {
                let (name, bytes) = (format!("{}.{name}", block.label), ty.bytes(Extent::default()));
                Buffer {
                    name,
                    kind: BufferKind::Precomputed,
                    dtype: Some(ty.dtype),
                    space: Space::Device,
                    offset: 0,
                    bytes,
                }
            }));
        }

        let mut memory = Memory::default();
        for buffer in &mut buffers {
            let end = if buffer.space == Space::Device { &mut memory.device_arena } else { &mut memory.host_arena };
            buffer.offset = *end;
            *end += aligned(buffer.bytes);
        }
        let (persistent, persistent_bytes) = (buffers.len(), [memory.device_arena, memory.host_arena]);
        let (bodies, body_ids, commands, transfers) = Default::default();
        Self {
            compiled,
            layout,
            form,
            cached_tokens: compiled.settings.cached_tokens,
            ceiling: None,
            buffers,
            ports,
            precomputed,
            bodies,
            body_ids,
            memory,
            persistent,
            persistent_bytes,
            commands,
            transfers,
        }
    }

    fn finish(self, programs: Programs) -> Code {
        let Self { buffers, ports, bodies, memory, .. } = self;
        Code { buffers, ports, bodies, memory, programs }
    }

    /// Writes a program, then places its transient buffers behind the persistent ones.
    fn program(&mut self, capacity: Extent, write: impl FnOnce(&mut Self)) -> Program {
        let first = self.buffers.len();
        write(self);
        let lifetimes = self.lifetimes(first);
        let [device, host] = [Space::Device, Space::Host].map(|space| {
            let own = Vec::from_iter((first..self.buffers.len()).filter(|id| self.buffers[*id].space == space));
            let (offsets, span) = allocate(&Vec::from_iter(own.iter().map(|id| lifetimes[id - first].clone())));
            let start = self.persistent_bytes[space as usize];
            own.into_iter().zip(offsets).for_each(|(id, offset)| self.buffers[id].offset = start + offset);
            start + span
        });
        self.memory.host_arena = self.memory.host_arena.max(host);
        let end = self.place_caches(device);
        if end >= self.memory.device_arena {
            self.memory.device_arena = end;
            self.memory.at_peak = self.fullest(first, &lifetimes);
        }
        self.transfers.clear();
        Program { capacity, commands: std::mem::take(&mut self.commands) }
    }

    /// Of the buffers from `first` on. A transfer holds its buffers from its start to its wait.
    fn lifetimes(&self, first: usize) -> Vec<Lifetime> {
        let mut spans = vec![(usize::MAX, 0); self.buffers.len() - first];
        for (at, command) in self.commands.iter().enumerate() {
            let mut touch = |buffer: BufferId| {
                if let Some(index) = buffer.0.checked_sub(first) {
                    spans[index] = (spans[index].0.min(at), at);
                }
            };
            match command {
                Command::Call(call) => call.bindings.iter().map(|place| place.0).chain(call.frame).for_each(touch),
                Command::Start { transfer, .. } => <[_; 2]>::from(transfer.ends()).into_iter().for_each(&mut touch),
                Command::Wait(event) => <[_; 2]>::from(self.transfers[*event].ends()).into_iter().for_each(&mut touch),
            }
        }
        let lifetime = |(buffer, (born, dies)): (&Buffer, _)| Lifetime { bytes: buffer.bytes, alive: born..=dies };
        self.buffers[first..].iter().zip(spans).map(lifetime).collect()
    }

    /// The device's bytes by kind, at the command where most are live.
    fn fullest(&self, first: usize, lifetimes: &[Lifetime]) -> Vec<(BufferKind, usize)> {
        let mut changes = vec![0isize; self.commands.len() + 1];
        let transient = self.buffers[first..].iter().zip(lifetimes).filter(|(buffer, _)| buffer.space == Space::Device);
        for (_, Lifetime { bytes, alive }) in transient.clone().filter(|(_, lifetime)| !lifetime.alive.is_empty()) {
            changes[*alive.start()] += *bytes as isize;
            changes[*alive.end() + 1] -= *bytes as isize;
        }
        let live = changes.iter().scan(0, |total, change| Some(*total + change).inspect(|sum| *total = *sum));
        let moment = live.enumerate().max_by_key(|(_, bytes)| *bytes).map_or(0, |(at, _)| at);

        let transient =
            transient.filter(|(buffer, life)| buffer.kind == BufferKind::Cache || life.alive.contains(&moment));
        let persistent = self.buffers[..self.persistent].iter().filter(|buffer| buffer.space == Space::Device);
        let mut by_kind = std::collections::BTreeMap::new();
        for buffer in persistent.chain(transient.map(|(buffer, _)| buffer)) {
            *by_kind.entry(buffer.kind).or_default() += buffer.bytes;
        }
        by_kind.into_iter().collect()
    }

    fn port(&self, port: Port) -> BufferId {
        self.ports.iter().find(|(known, _)| *known == port).expect("every port has a buffer").1
    }

    fn transient(&mut self, name: String, kind: BufferKind, dtype: Option<DType>, bytes: usize) -> BufferId {
        self.buffers.push(Buffer { name, kind, dtype, space: Space::Device, offset: 0, bytes });
        BufferId(self.buffers.len() - 1)
    }

    fn transit(&mut self, name: String, dtype: DType, len: usize) -> BufferId {
        self.transient(name, BufferKind::Transit, Some(dtype), len * dtype.size())
    }

    /// Returns the transfer's event.
    fn start(&mut self, transfer: Transfer, after: Option<usize>) -> usize {
        self.commands.push(Command::Start { transfer, after });
        self.transfers.push(transfer);
        self.transfers.len() - 1
    }

    fn wait(&mut self, events: impl IntoIterator<Item = usize>) {
        self.commands.extend(events.into_iter().map(Command::Wait));
    }

    /// Bodies are known by their names.
    fn body(&mut self, name: &str, make: impl FnOnce() -> Rc<Routine>) -> BodyId {
        self.body_ids.get(name).copied().unwrap_or_else(|| {
            self.bodies.push(make());
            self.body_ids.insert(name.to_owned(), BodyId(self.bodies.len() - 1));
            BodyId(self.bodies.len() - 1)
        })
    }

    /// Calls a graph over whole buffers. Graphs with one `name` must be equal.
    fn call_graph(
        &mut self,
        name: &str,
        graph: impl FnOnce() -> BlockGraph,
        label: &str,
        bind: impl Fn(External) -> BufferId,
    ) {
        let call = self.call_of(name, graph, label, |external| Place(bind(external), 0));
        self.commands.push(Command::Call(call));
    }

    fn call_of(
        &mut self,
        name: &str,
        graph: impl FnOnce() -> BlockGraph,
        label: &str,
        bind: impl Fn(External) -> Place,
    ) -> Call {
        let compiled = self.compiled;
        let body = self.body(name, || compiled.between_passes(name, graph));
        let routine = Rc::clone(&self.bodies[body.0]);
        let place = |slot: &Binding| match *slot {
            Binding::External(external, _) => bind(external),
            Binding::Kept(_) => unreachable!("one call keeps nothing for another"),
        };
        let (bindings, frame) = (routine.slots.iter().map(place).collect(), self.frame(label, &routine.body));
        Call { body, label: label.to_owned(), block: 0, bindings, frame, shard: None }
    }

    fn frame(&mut self, label: &str, body: &Body) -> Option<BufferId> {
        (body.frame_bytes > 0)
            .then(|| self.transient(format!("{label}.frame"), BufferKind::Frame, None, body.frame_bytes))
    }

    fn zero(&mut self, buffer: BufferId) {
        let (label, ty) = (self.buffers[buffer.0].name.clone(), self.vector(buffer));
        self.call_graph(&format!("zero[{}]", ty.cols), || update::zero(ty), &label, |_| buffer);
    }

    /// A buffer of one dtype, as a flat tensor.
    fn vector(&self, buffer: BufferId) -> Type {
        let Buffer { dtype, bytes, .. } = self.buffers[buffer.0];
        let dtype = dtype.unwrap_or(DType::U8);
        Type::vector(dtype, bytes / dtype.size())
    }
}
