//! Steps on a device with no plan around them, for checks and tests.

use ftc_ir::{Result, Scalars};
use ftc_reference::BadIndex;

use crate::device::{Device, Operands};
use crate::device_context::DeviceContext;
use crate::kernels::Step;

/// Which of the buffers given to [`Bench::run`] are an op's operands. An op that works in place names one twice.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    pub workspace_bytes: usize,
}

pub struct Bench<'a>(Device<'a>);

impl<'a> Bench<'a> {
    pub fn new(device_context: &'a DeviceContext) -> Result<Self> {
        Device::new(device_context, None).map(Self)
    }

    /// Compiles the steps' kernels side by side, which `run` would do one by one.
    pub fn prepare(&mut self, steps: impl IntoIterator<Item = Step>) -> Result<()> {
        self.0.prepare(steps)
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
        let (context, device) = (&self.0.device_context.context, &mut self.0);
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
            device.issue(steps, &operands)?;
            device.download(memory.iter().zip(buffers).map(|(memory, bytes)| (memory.at(0), &mut bytes[..])))?;
        }
        Ok(if device.bad_index { Err(BadIndex) } else { Ok(()) })
    }
}
