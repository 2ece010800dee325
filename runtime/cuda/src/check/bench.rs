//! Steps on a device with no plan around them, for checks and tests.

use ftc_ir::op::Op;
use ftc_ir::{Extent, Result, Scalars, Type};
use ftc_reference::BadIndex;

use crate::device::{Device, Operands};
use crate::device_context::DeviceContext;
use crate::driver::Event;
use crate::kernels::Step;

/// Which of the buffers given to [`Bench::run`] are an op's operands. An op that works in place names one twice.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    pub workspace_bytes: usize,
}

impl Layout {
    /// For buffers that are an op's operands and then its results. One that replaces an operand leaves its own unused.
    pub fn of(op: &Op, inputs: &[Type], bucket: Extent) -> Self {
        let outputs = 0..op.infer(inputs).map_or(0, |results| results.len());
        Self {
            inputs: (0..inputs.len()).collect(),
            outputs: outputs.map(|output| op.overwrites(output).unwrap_or(inputs.len() + output)).collect(),
            workspace_bytes: op.gpu_workspace(inputs, bucket),
        }
    }
}

pub struct Bench<'a> {
    device: Device<'a>,
    /// Before and after the steps.
    events: [Event; 2],
    seconds: f64,
}

impl<'a> Bench<'a> {
    pub fn new(device_context: &'a DeviceContext) -> Result<Self> {
        let (device, context) = (Device::new(device_context)?, &device_context.context);
        Ok(Self { device, events: [context.event(true)?, context.event(true)?], seconds: 0.0 })
    }

    /// Of the last run's steps, on the device.
    pub const fn seconds(&self) -> f64 {
        self.seconds
    }

    /// Whether cuBLASLt has taken any product.
    pub(super) fn has_used_library(&self) -> bool {
        self.device.has_solution()
    }

    /// Compiles the steps' kernels side by side, which `run` would do one by one.
    pub fn prepare(&mut self, steps: impl IntoIterator<Item = Step>) -> Result<()> {
        self.device.prepare(steps)
    }

    /// Copies each buffer to an allocation of its own, runs the steps, and copies them back.
    ///
    /// # Safety
    ///
    /// The buffers and the workspace have the sizes that the steps were lowered for.
    pub unsafe fn run(
        &mut self,
        steps: &[Step],
        scalars: Scalars,
        buffers: &mut [Vec<u8>],
        layout: &Layout,
    ) -> Result<Result<(), BadIndex>> {
        let (context, device) = (&self.device.device_context.context, &mut self.device);
        context.bind()?;
        let memory = buffers.iter().map(|bytes| context.allocate(bytes.len())).collect::<Result<Vec<_>>>()?;
        let workspace = context.allocate(layout.workspace_bytes)?;
        let pointers = |indices: &[usize]| indices.iter().map(|index| memory[*index].at(0)).collect();
        let operands = Operands {
            inputs: pointers(&layout.inputs),
            outputs: pointers(&layout.outputs),
            workspace: workspace.at(0),
        };
        device.reset_scalars().and_then(|()| device.set_scalars(scalars))?;
        // SAFETY: the allocations are this call's own, and the driver frees none while it is in use. The sizes are
        // the caller's promise.
        unsafe {
            memory.iter().zip(&*buffers).try_for_each(|(memory, bytes)| device.upload(memory.at(0), bytes))?;
            device.compute.record(&self.events[0])?;
            device.issue(steps, &operands)?;
            device.compute.record(&self.events[1])?;
            device.download(memory.iter().zip(buffers).map(|(memory, bytes)| (memory.at(0), &mut bytes[..])))?;
        }
        self.seconds = self.events[1].seconds_since(&self.events[0])?;
        Ok(if device.bad_index { Err(BadIndex) } else { Ok(()) })
    }
}
