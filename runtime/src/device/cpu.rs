//! The CPU back end: turns a call into launches.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;
use std::thread::Scope;
use std::time::Instant;

use bytemuck::cast_slice;
use ftc_cpu::{BadIndex, Cpu, Launch, Tensor};
use ftc_ir::op::{Op, Update};
use ftc_ir::plan::{Body, BufferId, Call, Execution, Instruction, Operand, Place, Transfer};
use ftc_ir::{DType, Diagnostic, Extent, Plan, Result, Scalars};
use half::bf16;

use super::arena::Arenas;
use super::stopwatch::{self, Stopwatch};
use super::streams::Streams;
use super::{Backend, BufferAccess, NotFinite, Settings, Span, poison};
use crate::collectives::Collectives;
use crate::options::Kernels;

pub struct CpuBackend<'p> {
    plan: &'p Plan,
    arenas: Arc<Arenas<'p>>,
    streams: Streams,
    /// Even reading a buffer may first have it finish an update.
    cpu: RefCell<Cpu>,
    kernels: Kernels,
    /// Of the running program, and of its pass.
    capacity: Extent,
    extent: Extent,
    /// The running instruction's inputs, then its outputs.
    operands: Vec<Tensor>,
    /// For each body, [`poison::dead_temporaries`], when poisoning.
    dead: Option<Vec<Vec<Vec<Range<usize>>>>>,
    stopwatch: Option<Stopwatch>,
}

impl<'p> CpuBackend<'p> {
    pub fn new(
        scope: &'p Scope<'p, '_>,
        plan: &'p Plan,
        collectives: &'p dyn Collectives,
        settings: Settings,
    ) -> Result<Self> {
        let arenas = Arc::new(Arenas::allocate(plan)?);
        let instructions = plan.bodies.iter().flat_map(|body| &body.instructions);
        let most = instructions.map(|instruction| instruction.inputs.len() + instruction.outputs.len()).max();
        let cpu = Cpu::new(settings.threads, settings.kernels.isa()).map_err(|error| {
            let cause = format!("cannot start the {} kernels: {error}", settings.kernels);
            Diagnostic::new(cause, "use fewer threads, and kernels that this machine has")
        })?;
        Ok(Self {
            plan,
            streams: Streams::spawn(scope, plan, &arenas, collectives)?,
            arenas,
            cpu: cpu.into(),
            kernels: settings.kernels,
            capacity: Extent::default(),
            extent: Extent::default(),
            operands: Vec::with_capacity(most.unwrap_or(0)),
            dead: settings.poison.then(|| plan.bodies.iter().map(poison::dead_temporaries).collect()),
            stopwatch: settings.profile.then(Stopwatch::default),
        })
    }

    fn body(&self, call: &Call) -> &'p Body {
        &self.plan.bodies[call.body.0]
    }

    fn place(&self, call: &Call, operand: Operand) -> Option<Place> {
        call.place(self.body(call), operand)
    }

    /// A call with no frame has only empty temporaries, which need no more than an aligned address.
    fn bytes(&self, place: Option<Place>, len: usize) -> *mut [u8] {
        let nowhere = || std::ptr::slice_from_raw_parts_mut(std::ptr::without_provenance_mut(ftc_ir::ALIGNMENT), 0);
        place.map_or_else(nowhere, |Place(buffer, offset)| self.arenas.range(buffer, offset, len))
    }

    /// An operand's part in an execution.
    fn rows(&self, call: &Call, operand: Operand, Execution { first_row, extent, .. }: Execution) -> *mut [u8] {
        let body = self.body(call);
        let skip = |Place(buffer, offset)| Place(buffer, offset + body.bytes_before(operand, first_row));
        self.bytes(self.place(call, operand).map(skip), body.variables[operand].ty.bytes(extent))
    }

    fn tensor(&self, call: &Call, operand: Operand, execution: Execution) -> Tensor {
        let (ty, data) = (self.body(call).variables[operand].ty, self.rows(call, operand, execution).cast());
        Tensor { data, dtype: ty.dtype, rows: execution.extent.rows(ty.rows), cols: ty.cols }
    }

    /// A range of a buffer, for anything but a launch, with no update still to come there.
    fn flushed(&self, range: *mut [u8]) -> *mut [u8] {
        self.cpu.borrow_mut().flush(addresses(range));
        range
    }

    fn flush_timed(&mut self, addresses: Range<usize>) {
        let start = (self.stopwatch.is_some() && self.cpu.get_mut().is_behind()).then(Instant::now);
        self.cpu.get_mut().flush(addresses);
        if let Some((stopwatch, start)) = self.stopwatch.as_mut().zip(start) {
            stopwatch.record(start, || Span { name: "updates that were deferred".into(), ..Span::default() });
        }
    }

    /// The instruction's op, if it is an update that can wait: one whose memory nothing else shares.
    fn update_that_waits(&self, call: &Call, instruction: &Instruction) -> Option<Update> {
        let Op::Update(update) = instruction.op else { return None };
        let lasts = |Place(buffer, _)| self.plan.buffers[buffer.0].kind.persists();
        let all_last = instruction.outputs.iter().all(|output| self.place(call, *output).is_some_and(lasts));
        (all_last && self.kernels != Kernels::Reference).then_some(update)
    }

    fn launch(&mut self, call: &Call, execution: Execution, scalars: Scalars) -> Result<()> {
        let instruction @ Instruction { op, inputs, outputs, workspace, .. } =
            &self.body(call).instructions[execution.instruction];
        let (waiting, scalars) =
            (self.update_that_waits(call, instruction), Scalars { extent: execution.extent, ..scalars });
        self.operands.clear();
        for operand in inputs.iter().chain(outputs) {
            self.operands.push(self.tensor(call, *operand, execution));
        }
        let workspace = self.bytes(call.frame.map(|frame| Place(frame, workspace.start)), 0).cast();
        let (inputs, outputs) = self.operands.split_at(inputs.len());
        let launch = Launch { op, inputs, outputs, workspace, scalars };
        // SAFETY: the verifier proves each launch of a plan sound, when it runs in the order and within the capacity
        // that `Backend` promises. An update that waits lies in no frame, and all other access is `flushed`.
        let launched = unsafe {
            match (waiting, self.kernels) {
                (Some(update), _) => {
                    self.cpu.get_mut().defer(update, &launch);
                    Ok(())
                }
                (None, Kernels::Reference) => ftc_reference::run(&launch),
                (None, _) => self.cpu.get_mut().run(&launch),
            }
        };
        launched.map_err(|BadIndex| {
            let cause = format!("`{op}` in {} was given a token id or position beyond its table", call.label);
            Diagnostic::new(cause, "check that the tokenizer is the model's own, and compile the spec again")
        })
    }

    fn timed(&mut self, work: impl FnOnce(&mut Self) -> Result<()>, describe: impl FnOnce() -> Span) -> Result<()> {
        let start = self.stopwatch.is_some().then(Instant::now);
        work(self)?;
        if let Some((stopwatch, start)) = self.stopwatch.as_mut().zip(start) {
            stopwatch.record(start, describe);
        }
        Ok(())
    }

    /// Poisons what an instruction leaves dead: its results' unused rows, its workspace and spent temporaries.
    fn poison_after(&self, call: &Call, execution: Execution) {
        let (Some(dead), body) = (&self.dead, self.body(call)) else { return };
        for (buffer, range) in
            poison::left_dead(body, call, execution, self.capacity, &dead[call.body.0][execution.instruction])
        {
            // SAFETY: the range was the instruction's alone, and it has ended.
            unsafe { &mut *self.flushed(self.arenas.range(buffer, range.start, range.len())) }.fill(poison::BYTE);
        }
    }

    /// The first of an instruction's `operands` that holds an infinity or a NaN.
    fn first_not_finite(&self, call: &Call, operands: &[Operand], execution: Execution) -> Option<Operand> {
        operands.iter().copied().find(|operand| {
            let ty = self.body(call).variables[*operand].ty;
            // SAFETY: nothing else writes an instruction's operands while its call runs.
            let bytes = unsafe { &*self.flushed(self.rows(call, *operand, execution)) };
            match ty.dtype {
                DType::F32 => cast_slice::<u8, f32>(bytes).iter().any(|value| !value.is_finite()),
                DType::Bf16 => cast_slice::<u8, bf16>(bytes).iter().any(|value| !value.is_finite()),
                DType::F16 => cast_slice::<u8, half::f16>(bytes).iter().any(|value| !value.is_finite()),
                DType::Index | DType::Route | DType::U8 => false,
            }
        })
    }
}

fn addresses(bytes: *mut [u8]) -> Range<usize> {
    bytes.addr()..bytes.addr() + bytes.len()
}

impl BufferAccess for CpuBackend<'_> {
    fn read(&self, buffer: BufferId, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: between programs no kernel or transfer runs.
        bytes.copy_from_slice(unsafe { &*self.flushed(self.arenas.range(buffer, offset, bytes.len())) });
        Ok(())
    }

    fn write(&mut self, buffer: BufferId, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: between programs no kernel or transfer runs.
        unsafe { &mut *self.flushed(self.arenas.range(buffer, offset, bytes.len())) }.copy_from_slice(bytes);
        Ok(())
    }
}

impl Backend for CpuBackend<'_> {
    fn begin(&mut self, capacity: Extent, extent: Extent) {
        (self.capacity, self.extent) = (capacity, extent);
    }

    fn call(&mut self, call: &Call, scalars: Scalars) -> Result<()> {
        let body = self.body(call);
        for execution in body.executions(scalars.extent) {
            let instruction = &body.instructions[execution.instruction];
            let waits = self.update_that_waits(call, instruction).is_some();
            let describe = || match stopwatch::work(body, instruction, execution.extent) {
                Span { name, .. } if waits => Span { name: format!("{name}, deferred"), ..Span::default() },
                span => span,
            };
            self.timed(|own| own.launch(call, execution, scalars), describe)?;
            self.poison_after(call, execution);
        }
        Ok(())
    }

    fn audit(&mut self, call: &Call, scalars: Scalars) -> Result<Option<NotFinite>> {
        let (body, mut first) = (self.body(call), None);
        for execution in body.executions(scalars.extent) {
            let instruction = &body.instructions[execution.instruction];
            let operand = self.first_not_finite(call, &instruction.inputs, execution);
            self.launch(call, execution, scalars)?;
            let result = self.first_not_finite(call, &instruction.outputs, execution);
            first = first.or(result.map(|_| NotFinite { instruction: execution.instruction, operand }));
        }
        Ok(first)
    }

    fn start(&mut self, event: usize, transfer: Transfer, after: Option<usize>) -> Result<()> {
        for end in <[BufferId; 2]>::from(transfer.ends()) {
            self.flush_timed(addresses(self.arenas.rest(end, 0)));
        }
        self.streams.start(event, transfer, after, self.extent);
        Ok(())
    }

    fn wait(&mut self, event: usize) -> Result<()> {
        self.timed(|own| own.streams.wait(event), || Span { name: "wait for a transfer".into(), ..Span::default() })
    }

    fn end(&mut self) -> Result<()> {
        self.streams.drain()
    }

    fn catch_up(&mut self) {
        self.flush_timed(0..usize::MAX);
    }

    fn poison(&mut self, buffer: BufferId, offset: usize) -> Result<()> {
        // SAFETY: when poisoning, the executor awaits each transfer at once, so nothing else is running.
        unsafe { &mut *self.flushed(self.arenas.rest(buffer, offset)) }.fill(poison::BYTE);
        Ok(())
    }

    fn for_each(&mut self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        self.cpu.get_mut().for_each(count, task);
    }

    fn spans(&mut self) -> Result<Vec<Span>> {
        Ok(self.stopwatch.as_mut().map(Stopwatch::take).unwrap_or_default())
    }
}
