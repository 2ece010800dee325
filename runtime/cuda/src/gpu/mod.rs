//! A plan on one GPU: its arenas, its calls as graphs, and its transfers on streams of their own.
//!
//! Nothing here waits for the device but reading from it.

mod calls;
mod memory;
mod transfers;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ftc_ir::plan::{BodyId, BufferId, Command, Place, Program, Space};
use ftc_ir::{Diagnostic, Extent, Plan, Result};

pub use memory::{QUANTIZED_AT_ONCE, SCALES_AT_ONCE};

use crate::device::Device;
use crate::device_context::DeviceContext;
use crate::driver::{DeviceMemory, Event, Graph, PinnedMemory, Stream};
use crate::lowering::all_steps;
use crate::network::Network;
use crate::timer::{KernelTime, Timer};

/// The part of the plan's reserve that graphs may take.
const GRAPH_BYTES: usize = 256 << 20;

/// A bucket, as a key.
type Rows = (usize, usize);

/// Its unsafe methods take the commands of a *verified* plan's program, in order, at an extent within its capacity.
pub struct Gpu<'a> {
    plan: &'a Plan,
    /// By the address of the call in the plan.
    graphs: HashMap<(usize, Rows), Graph>,
    /// Bytes that more graphs may take. Beyond them, calls are launched kernel by kernel.
    graph_room: usize,
    /// What has run outside a graph, which is when libraries load their code.
    rehearsed: HashSet<(BodyId, Rows)>,
    /// Of the running program, and of its pass.
    capacity: Extent,
    extent: Extent,
    device: Device<'a>,
    arena: DeviceMemory,
    host_arena: PinnedMemory,
    /// Whether a copy or a kernel may be at work in the host arena.
    uses_host: bool,
    /// Those that quantizing has left in the scratch memory.
    scales: usize,
    copy: Stream,
    /// The place in the computation at which a transfer is started.
    started: Event,
    /// The end of each of the running program's transfers.
    ended: Vec<Event>,
}

fn starts(program: &Program) -> usize {
    program.commands.iter().filter(|command| matches!(command, Command::Start { .. })).count()
}

impl<'a> Gpu<'a> {
    /// Compiles and loads all kernels, and allocates all memory. Both can wait for every device of the process, and so
    /// can dropping this, so it must be made before the ranks connect and outlive their connection.
    pub fn new(device_context: &'a DeviceContext, plan: &'a Plan, profile: bool) -> Result<Self> {
        let (context, mut device) = (&device_context.context, Device::new(device_context)?);
        device.prepare(all_steps(plan, &device_context.variants))?;
        device.timer = profile.then(|| Timer::new(context));
        let events = plan.programs.named().map(|(_, program)| starts(program)).into_iter().max().unwrap_or(0);
        let arena = context.allocate(plan.memory.device_arena)?;
        let mut gpu = Self {
            plan,
            graphs: HashMap::new(),
            graph_room: GRAPH_BYTES,
            rehearsed: HashSet::new(),
            capacity: Extent::default(),
            extent: Extent::default(),
            device,
            arena,
            host_arena: context.pin(plan.memory.host_arena)?,
            uses_host: false,
            scales: 0,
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

    /// For a plan of several ranks, before its first transfer.
    pub fn connect(&mut self, network: &Arc<Network>) {
        self.device.network = Some(Arc::clone(network));
    }

    /// Begins a program of this capacity, for a pass of `extent`.
    pub const fn begin(&mut self, capacity: Extent, extent: Extent) {
        (self.capacity, self.extent) = (capacity, extent);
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
        let (compute, network) = (std::rc::Rc::clone(&self.device.compute), self.device.network.clone());
        let streams = [&*compute, &self.copy].into_iter().chain(network.iter().map(|network| &network.stream));
        streams.for_each(|stream| self.device.drain(stream));
    }
}
