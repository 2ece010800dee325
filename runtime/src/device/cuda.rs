//! The CUDA back end, as the executor sees it. Commands are queued; the host waits only when it reads.

use std::cell::RefCell;
use std::ops::Range;

use ftc_cpu::{Cpu, Isa};
use ftc_cuda::{Gpu, KernelTime};
use ftc_ir::op::Scheme;
use ftc_ir::plan::{BufferId, Call, Execution, Operand, Place, Transfer};
use ftc_ir::{DType, Diagnostic, Extent, Plan, Result, Scalars};

use super::{Backend, BufferAccess, NotFinite, Quantizer, Settings, Span, poison};

pub struct CudaBackend<'g, 'p> {
    plan: &'p Plan,
    /// In a cell, as reading uses its staging memory.
    gpu: RefCell<&'g mut Gpu<'p>>,
    shard: usize,
    /// The threads that read weights.
    host: Cpu,
    /// Of the running program.
    capacity: Extent,
    /// For each body, [`poison::dead_temporaries`], when poisoning.
    dead: Option<Vec<Vec<Vec<Range<usize>>>>>,
}

impl<'g, 'p> CudaBackend<'g, 'p> {
    pub fn new(plan: &'p Plan, gpu: &'g mut Gpu<'p>, rank: usize, settings: Settings) -> Result<Self> {
        Ok(Self {
            plan,
            gpu: RefCell::new(gpu),
            shard: rank % plan.target.shards(),
            host: Cpu::new(settings.threads, Isa::best())
                .map_err(|error| Diagnostic::new(format!("cannot start a thread: {error}"), "use fewer threads"))?,
            capacity: Extent::default(),
            dead: settings.poison.then(|| plan.bodies.iter().map(poison::dead_temporaries).collect()),
        })
    }

    fn instruction(&mut self, call: &Call, execution: Execution, scalars: Scalars) -> Result<()> {
        // SAFETY: `Backend` promises verified calls in order, and each caller runs their instructions in order.
        unsafe { self.gpu.get_mut().instruction(call, execution, scalars) }
    }

    fn first_not_finite(
        &mut self,
        call: &Call,
        operands: &[Operand],
        execution: Execution,
        pass: Extent,
    ) -> Result<Option<Operand>> {
        let tokens = pass.tokens.saturating_sub(execution.first_row).min(execution.extent.tokens);
        let live = Execution { extent: Extent { tokens, ..pass }, ..execution };
        for operand in operands {
            // SAFETY: `audit` asks of an instruction's inputs just before it runs, and of its outputs just after.
            if !unsafe { self.gpu.get_mut().is_finite(call, *operand, live) }? {
                return Ok(Some(*operand));
            }
        }
        Ok(None)
    }
}

impl BufferAccess for CudaBackend<'_, '_> {
    fn read(&self, buffer: BufferId, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.read_all(&mut [(Place(buffer, offset), bytes)])
    }

    fn write(&mut self, buffer: BufferId, offset: usize, bytes: &[u8]) -> Result<()> {
        self.gpu.get_mut().write(Place(buffer, offset), bytes)
    }
}

impl Backend for CudaBackend<'_, '_> {
    fn read_all(&self, parts: &mut [(Place, &mut [u8])]) -> Result<()> {
        self.gpu.borrow_mut().read(parts)
    }

    fn begin(&mut self, capacity: Extent, extent: Extent) {
        self.capacity = capacity;
        self.gpu.get_mut().begin(capacity, extent);
    }

    fn call(&mut self, call: &Call, scalars: Scalars) -> Result<()> {
        if self.dead.is_none() {
            // SAFETY: `Backend` promises the calls of a verified program, in order and within its capacity.
            return unsafe { self.gpu.get_mut().call(call, scalars) };
        }
        let body = &self.plan.bodies[call.body.0];
        let bucket = self.gpu.get_mut().bucket(call, scalars.extent);
        for execution in body.executions(bucket) {
            self.instruction(call, execution, scalars)?;
            let temporaries = self.dead.iter().flat_map(|dead| &dead[call.body.0][execution.instruction]);
            for (buffer, range) in poison::left_dead(body, call, execution, self.capacity, temporaries) {
                // SAFETY: the range was the instruction's alone.
                unsafe { self.gpu.get_mut().fill(Place(buffer, range.start), range.len(), poison::BYTE) }?;
            }
        }
        Ok(())
    }

    fn audit(&mut self, call: &Call, scalars: Scalars) -> Result<Option<NotFinite>> {
        let (body, mut first) = (&self.plan.bodies[call.body.0], None);
        for execution in body.executions(self.gpu.get_mut().bucket(call, scalars.extent)) {
            let instruction = &body.instructions[execution.instruction];
            let operand = self.first_not_finite(call, &instruction.inputs, execution, scalars.extent)?;
            self.instruction(call, execution, scalars)?;
            let result = self.first_not_finite(call, &instruction.outputs, execution, scalars.extent)?;
            first = first.or(result.map(|_| NotFinite { instruction: execution.instruction, operand }));
        }
        Ok(first)
    }

    fn start(&mut self, event: usize, transfer: Transfer, after: Option<usize>) -> Result<()> {
        // SAFETY: `Backend` promises the commands of a verified program, in order.
        unsafe { self.gpu.get_mut().start(event, transfer, after, self.shard) }
    }

    fn wait(&mut self, event: usize) -> Result<()> {
        self.gpu.get_mut().wait(event)
    }

    /// A whole program leaves the computation waiting for its transfers, and after a failed one nothing more runs.
    fn end(&mut self) -> Result<()> {
        Ok(())
    }

    fn poison(&mut self, buffer: BufferId, offset: usize) -> Result<()> {
        let len = self.plan.buffers[buffer.0].bytes - offset;
        // SAFETY: when poisoning, the executor awaits each transfer at once.
        unsafe { self.gpu.get_mut().fill(Place(buffer, offset), len, poison::BYTE) }
    }

    fn for_each(&mut self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        self.host.for_each(count, task);
    }

    fn quantizer(&mut self) -> Option<&mut dyn Quantizer> {
        Some(self)
    }

    fn spans(&mut self) -> Result<Vec<Span>> {
        let span = |KernelTime { name, start, seconds, flops, bytes }| Span { name, start, seconds, flops, bytes };
        Ok(self.gpu.get_mut().kernel_times()?.into_iter().map(span).collect())
    }
}

impl Quantizer for CudaBackend<'_, '_> {
    fn capacity(&self) -> [usize; 2] {
        [ftc_cuda::QUANTIZED_AT_ONCE, ftc_cuda::SCALES_AT_ONCE]
    }

    fn stage(&mut self, offset: usize, weights: &[u8]) -> Result<()> {
        self.gpu.get_mut().stage(offset, weights)
    }

    fn quantize(&mut self, scheme: Scheme, dtype: DType, len: usize, codes: Place) -> Result<()> {
        self.gpu.get_mut().quantize(scheme, dtype, len, codes)
    }

    fn take_scales(&mut self, absmax: &mut [f32]) -> Result<()> {
        self.gpu.get_mut().take_scales(absmax)
    }
}
