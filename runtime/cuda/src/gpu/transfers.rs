//! Transfers. The plan's events are the driver's: all the ordering is done on the device.

use ftc_ir::plan::{Place, Scope, Space, Stream as Lane, Transfer};
use ftc_ir::{Diagnostic, Result};

use super::Gpu;
use crate::device::Operands;
use crate::kernels::Step;
use crate::lowering::{bucket, sum};

impl Gpu<'_> {
    /// # Safety
    ///
    /// See [`Gpu`]. `shard` is the one that this rank holds.
    pub unsafe fn start(&mut self, event: usize, transfer: Transfer, after: Option<usize>, shard: usize) -> Result<()> {
        let network = self.device.network.clone();
        let network = network.as_ref().ok_or_else(|| Diagnostic::bug("a rank that is alone has a collective"));
        let stream = match transfer.stream() {
            Lane::Communication => &network.clone()?.stream,
            Lane::Copy => &self.copy,
        };
        self.device.guard(|device| {
            device.compute.record(&self.started)?;
            stream.wait(&self.started)?;
            after.map_or(Ok(()), |after| stream.wait(&self.ended[after]))
        })?;

        let (from, to) = transfer.ends();
        let (offset, [sent, received]) = match transfer {
            // Kernels count on the zeros from the pass's rows up to the bucket's.
            Transfer::CopyRows { offset, ty, .. } => (offset, [ty.bytes(bucket(self.extent, self.capacity)); 2]),
            _ => (0, [from, to].map(|buffer| self.plan.buffers[buffer.0].bytes)),
        };
        let (source, target) = (self.offset(Place(from, offset), sent), self.offset(Place(to, offset), received));
        let (arena, host, len) = (&self.arena, &self.host_arena, received / size_of::<f32>());
        // SAFETY: the verifier proves the sizes right, and that nothing else uses the buffers between the events.
        unsafe {
            match transfer {
                Transfer::AllGather { .. } => {
                    network?.queue_all_gather(arena.at(source), arena.at(target), sent, Scope::Shards)?;
                }
                Transfer::AllReduce { among, .. } => network?.queue_all_reduce(arena.at(target), len, among)?,
                // NCCL cannot add to its result, so the sum goes by way of this rank's piece of the whole.
                Transfer::ReduceScatter { .. } => {
                    let own = arena.at(source + shard * received);
                    network?.queue_reduce_scatter(arena.at(source), own, len)?;
                    let operands =
                        Operands { inputs: vec![arena.at(target), own], outputs: vec![arena.at(target)], workspace: 0 };
                    for launch in sum(len).iter().flat_map(Step::launches) {
                        self.device.guard(|device| device.launch(stream, launch, &operands))?;
                    }
                }
                Transfer::Copy { .. } | Transfer::CopyRows { .. } => {
                    self.uses_host = true;
                    self.device.guard(|_| match self.plan.buffers[from.0].space {
                        Space::Host => stream.upload(arena.at(target), host.at(source), sent),
                        Space::Device => stream.download(host.at(target), arena.at(source), sent),
                    })?;
                }
            }
        }
        self.device.guard(|_| stream.record(&self.ended[event]))
    }

    /// Holds the computation, and not the host, until a transfer has ended.
    pub fn wait(&mut self, event: usize) -> Result<()> {
        self.device.guard(|device| device.compute.wait(&self.ended[event]))
    }
}
