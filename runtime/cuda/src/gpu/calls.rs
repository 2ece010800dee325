//! Calls. A graph freezes its arguments, so there is one for each call and bucket, and the rest is in the scalars.

use std::rc::Rc;

use ftc_ir::plan::{Body, Call, Execution, Instruction, Operand, Place};
use ftc_ir::{Extent, Result, Rows, Scalars, Type};

use super::Gpu;
use crate::device::{Device, Operands};
use crate::driver::{Graph, Pointer};
use crate::kernels::{self, Shape, Step};
use crate::lowering::{bucket_of, lower, shapes};

type Work = Vec<(Vec<Step>, Operands)>;

/// # Safety
///
/// As for [`Device::issue`].
unsafe fn issue(device: &mut Device, work: &Work) -> Result<()> {
    // SAFETY: the caller's promise.
    work.iter().try_for_each(|(steps, operands)| unsafe { device.issue(steps, operands) })
}

impl<'a> Gpu<'a> {
    fn body(&self, call: &Call) -> &'a Body {
        &self.plan.bodies[call.body.0]
    }

    /// The rows that a call writes in a pass of `extent`. Those beyond the pass's own become zeros.
    pub fn bucket(&self, call: &Call, extent: Extent) -> Extent {
        bucket_of(self.body(call), extent, self.capacity)
    }

    /// A call with no frame has only empty temporaries, which need no more than an aligned address. Pinned memory has
    /// the same address on the device as on the host.
    fn pointer(&self, place: Option<Place>) -> Pointer {
        match place {
            Some(place) if self.on_host(place) => self.host_arena.at(self.offset(place, 0)) as Pointer,
            _ => self.arena.at(place.map_or(0, |place| self.offset(place, 0))),
        }
    }

    fn operand(&self, call: &Call, operand: Operand, first_row: usize) -> Pointer {
        let body = self.body(call);
        self.pointer(call.place(body, operand)) + body.bytes_before(operand, first_row) as Pointer
    }

    fn work(&self, call: &Call, executions: impl IntoIterator<Item = Execution>) -> Work {
        let body = self.body(call);
        let work = |execution: Execution| {
            let Instruction { inputs, outputs, workspace, .. } = &body.instructions[execution.instruction];
            let [inputs, outputs] = [inputs, outputs].map(|operands| {
                operands.iter().map(|operand| self.operand(call, *operand, execution.first_row)).collect()
            });
            let workspace = self.pointer(call.frame.map(|frame| Place(frame, workspace.start)));
            (
                lower(body, execution, call.block, &self.device.device_context.variants),
                Operands { inputs, outputs, workspace },
            )
        };
        executions.into_iter().map(work).collect()
    }

    fn enter(&mut self, call: &Call, scalars: Scalars) -> Result<()> {
        self.uses_host |= call.bindings.iter().any(|place| self.on_host(*place));
        self.device.set_scalars(scalars)
    }

    /// # Safety
    ///
    /// See [`Gpu`]. `call` lies in the plan.
    pub unsafe fn call(&mut self, call: &Call, scalars: Scalars) -> Result<()> {
        self.enter(call, scalars)?;
        let bucket = self.bucket(call, scalars.extent);
        let key @ (_, rows) = (std::ptr::from_ref(call).addr(), (bucket.tokens, bucket.scored));
        if !self.graphs.contains_key(&key) {
            let work = self.work(call, self.body(call).executions(bucket));
            let launches: usize = work.iter().map(|(steps, _)| steps.len()).sum();
            let worthwhile = launches > 1 && self.graph_room > 0 && self.device.timer.is_none();
            let first = self.rehearsed.insert((call.body, rows));
            // cuBLASLt loads a kernel at its first launch. That waits for the device under a lock of the driver's,
            // which another rank's thread may need to join a collective that is under way here.
            if let Some(network) = &self.device.network
                && first
                && work.iter().flat_map(|(steps, _)| steps).any(|step| matches!(step, Step::Library(_)))
            {
                network.await_collectives(|| network.stream.synchronize())?;
            }
            let graph = if first || !worthwhile { None } else { self.capture(&work)? };
            let Some(graph) = graph else {
                // SAFETY: the verifier proves each launch of a plan sound at any extent within the capacity.
                return self.device.guard(|device| unsafe { issue(device, &work) });
            };
            self.graphs.insert(key, graph);
        }
        // SAFETY: the graph holds this call's launches, which are sound as above.
        self.device.guard(|device| unsafe { device.compute.replay(&self.graphs[&key]) })
    }

    /// `None` if the driver has no memory for it, after which there are no more graphs. What one takes depends on the
    /// driver, so it is measured.
    fn capture(&mut self, work: &Work) -> Result<Option<Graph>> {
        let (stream, context) = (Rc::clone(&self.device.compute), &self.device.device_context.context);
        let free = context.free_memory()?;
        // SAFETY: a capture runs nothing.
        let graph = self.device.guard(|device| stream.capture(|| unsafe { issue(device, work) }))?;
        let taken = if graph.is_some() { free.saturating_sub(context.free_memory()?) } else { usize::MAX };
        self.graph_room = self.graph_room.saturating_sub(taken);
        Ok(graph)
    }

    /// Runs one instruction of a call, so that the caller can look at its memory in between.
    ///
    /// # Safety
    ///
    /// See [`Gpu`]. The execution is the next of the call's bucket.
    pub unsafe fn instruction(&mut self, call: &Call, execution: Execution, scalars: Scalars) -> Result<()> {
        self.enter(call, scalars)?;
        let work = self.work(call, [execution]);
        // SAFETY: the verifier proves each launch of a plan sound at any extent within the capacity.
        self.device.guard(|device| unsafe { issue(device, &work) })
    }

    /// Whether an operand holds no infinity and no NaN. It waits for the device.
    ///
    /// # Safety
    ///
    /// See [`Gpu`]. The operand is one of the instruction that has just run, or an input of the next.
    pub unsafe fn is_finite(
        &mut self,
        call: &Call,
        operand: Operand,
        Execution { first_row, extent, .. }: Execution,
    ) -> Result<bool> {
        let (body, flag) = (self.body(call), self.device.scratch.at(0));
        let ty = body.variables[operand].ty;
        if !ty.dtype.is_float() || ty.elements(extent) == 0 {
            return Ok(true);
        }
        // With the rows fixed, the search does not depend on which scalars the device has.
        let steps = kernels::not_finite(
            Shape { ty: Type { rows: Rows::Fixed(extent.rows(ty.rows)), ..ty }, ..shapes(body, &[operand], 0)[0] },
            extent,
        );
        let operands =
            Operands { inputs: vec![self.operand(call, operand, first_row)], outputs: vec![flag], workspace: 0 };
        let mut found = [0; 4];
        // SAFETY: no transfer writes an operand of the running call, and the scratch memory is free between ops.
        unsafe {
            self.device.compute.fill(flag, 0, found.len())?;
            self.device.issue(&steps, &operands)?;
            self.device.download([(flag, &mut found[..])])?;
        }
        self.waited().map(|()| found == [0; 4])
    }
}
