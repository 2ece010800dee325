//! A plan on one GPU: its arenas, its calls as graphs, and its transfers on streams of their own.
//!
//! Nothing here waits for the device but reading from it.

mod calls;
mod memory;
mod transfers;

use std::collections::{HashMap, HashSet};

use ftc_ir::plan::{BodyId, BufferId, Command, Place, Program, Space};
use ftc_ir::{Diagnostic, Extent, Plan, Result};

pub use memory::QUANTIZED_AT_ONCE;

use crate::Version;
use crate::device::Device;
use crate::device_context::DeviceContext;
use crate::driver::{DeviceMemory, Event, Graph, PinnedMemory, Stream};
use crate::kernels::Step;
use crate::lowering::{bucket_of, each_bucket, lower, sum};
use crate::network::Network;
use crate::timer::{KernelTime, Timer};

/// A bucket, as a key.
type Rows = (usize, usize);

/// Its unsafe methods take the commands of a *verified* plan's program, in order, at an extent within its capacity.
pub struct Gpu<'a> {
    plan: &'a Plan,
    /// By the address of the call in the plan.
    graphs: HashMap<(usize, Rows), Graph>,
    /// Launches that more graphs may hold. Beyond them, calls are launched kernel by kernel.
    graph_room: usize,
    /// What has run outside a graph, which is when libraries load their code.
    rehearsed: HashSet<(BodyId, Rows)>,
    /// Of the running program.
    capacity: Extent,
    device: Device<'a>,
    arena: DeviceMemory,
    host_arena: PinnedMemory,
    /// Whether a copy from or to the host arena may be under way.
    copying: bool,
    network: Option<&'a Network>,
    copy: Stream,
    /// The place in the computation at which a transfer is started.
    started: Event,
    /// The end of each of the running program's transfers.
    ended: Vec<Event>,
}

fn starts(program: &Program) -> usize {
    program.commands.iter().filter(|command| matches!(command, Command::Start { .. })).count()
}

/// Every step that the plan can come to, but for repeats of a body.
fn all_steps(plan: &Plan) -> impl Iterator<Item = Step> {
    let mut seen = HashSet::new();
    let uses = plan.programs.named().into_iter().flat_map(|(_, program)| {
        let calls = program.commands.iter().filter_map(|command| match command {
            Command::Call(call) => Some(call.body),
            Command::Start { .. } | Command::Wait(_) => None,
        });
        calls.map(|body| (body, program.capacity))
    });
    let uses = uses.filter(move |(body, capacity)| seen.insert((*body, capacity.tokens, capacity.scored)));
    uses.flat_map(|(body, capacity)| {
        let body = &plan.bodies[body.0];
        each_bucket(capacity).flat_map(move |extent| {
            let bucket = bucket_of(body, extent, capacity);
            body.instructions.iter().flat_map(move |instruction| lower(body, instruction, bucket, 0))
        })
    })
}

impl<'a> Gpu<'a> {
    /// Compiles and loads all kernels, and allocates all memory. `network` is needed for a plan of several ranks.
    pub fn new(
        device_context: &'a DeviceContext,
        network: Option<&'a Network>,
        plan: &'a Plan,
        profile: bool,
    ) -> Result<Self> {
        let (context, mut device) = (&device_context.context, Device::new(device_context, network)?);
        // Loading code may wait for the whole device, which is harmless only while no collective is under way.
        let shard_sum = network.into_iter().flat_map(|_| sum(1));
        device.prepare(all_steps(plan).chain(shard_sum))?;
        device.timer = profile.then(|| Timer::new(context));
        let events = plan.programs.named().map(|(_, program)| starts(program)).into_iter().max().unwrap_or(0);
        let arena = context.allocate(plan.memory.device_arena)?;
        let mut gpu = Self {
            plan,
            graphs: HashMap::new(),
            // Before CUDA 12.4, a graph took 64 KiB of device memory for each launch in it.
            graph_room: if device_context.cuda < Version(12, 4) { 2 << 10 } else { 32 << 10 },
            rehearsed: HashSet::new(),
            capacity: Extent::default(),
            device,
            arena,
            host_arena: context.pin(plan.memory.host_arena)?,
            copying: false,
            network,
            copy: context.stream(false)?,
            started: context.event(false)?,
            ended: (0..events).map(|_| context.event(false)).collect::<Result<_>>()?,
        };
        // The gaps between a group's tensors hold zeros, and so do an optimizer's moments at the start.
        for (index, buffer) in plan.buffers.iter().enumerate() {
            if buffer.space == Space::Device && buffer.kind.persists() {
                // SAFETY: no transfer has started.
                unsafe { gpu.fill(Place(BufferId(index), 0), buffer.bytes, 0) }?;
            }
        }
        Ok(gpu)
    }

    /// Begins a program of this capacity.
    pub const fn begin(&mut self, capacity: Extent) {
        self.capacity = capacity;
    }

    /// To be called after each wait.
    fn waited(&self) -> Result<()> {
        if !self.device.bad_index {
            return Ok(());
        }
        let cause = "a kernel was given a token id or position beyond its table";
        Err(Diagnostic::new(cause, "check that the tokenizer is the model's own, and compile the spec again"))
    }

    /// The kernels' times since this was last called; none unless they are being timed.
    pub fn kernel_times(&mut self) -> Result<Vec<KernelTime>> {
        if self.device.timer.is_some() {
            self.device.wait().and_then(|()| self.waited())?;
        }
        Ok(self.device.timer.as_mut().map(Timer::take).unwrap_or_default())
    }
}

impl Drop for Gpu<'_> {
    fn drop(&mut self) {
        let compute = std::rc::Rc::clone(&self.device.compute);
        let streams = [&*compute, &self.copy].into_iter().chain(self.network.map(|network| &network.stream));
        streams.for_each(|stream| self.device.drain(stream));
    }
}
