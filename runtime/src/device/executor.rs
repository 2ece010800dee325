//! Runs a plan's programs on one rank.

use std::collections::BTreeMap;

use bytemuck::{cast_slice, cast_slice_mut};
use ftc_ir::plan::{BufferId, BufferKind, Call, Command, Place, Port, Program, Programs};
use ftc_ir::{Diagnostic, Plan, Result, Scalars, Verified};
use serde::{Deserialize, Serialize};

use super::{Backend, BufferAccess, NotFinite, Quantizer, Settings, Span, poison};
use crate::collectives::Collectives;

/// The first op of a program whose result was not finite. Earlier ones sort first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Fault {
    command: usize,
    instruction: usize,
    pub description: String,
}

/// Names one of the plan's programs. Taking no `&Program` keeps unverified code away from the back end.
type Pick = fn(&Programs) -> &Program;

pub struct Executor<'p> {
    plan: &'p Plan,
    collectives: &'p dyn Collectives,
    backend: Box<dyn Backend + 'p>,
    poison: bool,
}

impl<'p> Executor<'p> {
    /// `backend` is one for `plan`.
    pub(super) fn new(
        plan: &'p Verified,
        collectives: &'p dyn Collectives,
        backend: Box<dyn Backend + 'p>,
        settings: Settings,
    ) -> Self {
        Self { plan, collectives, backend, poison: settings.poison }
    }

    pub const fn plan(&self) -> &'p Plan {
        self.plan
    }

    /// For use between programs.
    pub const fn collectives(&self) -> &'p dyn Collectives {
        self.collectives
    }

    /// Whether any rank's `mine` is true. All ranks ask together.
    pub fn on_any_rank(&self, mine: bool) -> Result<bool> {
        Ok(self.collectives.exchange(&[mine.into()])?.iter().any(|theirs| theirs == &[1]))
    }

    /// Which shard of each sharded buffer this rank holds.
    pub fn shard(&self) -> usize {
        self.collectives.rank() % self.plan.target.shards()
    }

    /// Runs `task` on the compute threads, once for each number below `count`.
    pub fn for_each(&mut self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        self.backend.for_each(count, task);
    }

    fn port(&self, port: Port) -> BufferId {
        self.plan.port(port).expect("a verified plan has every port")
    }

    pub fn feed(&mut self, port: Port, values: &[u32]) -> Result<()> {
        let buffer = self.port(port);
        self.backend.write(buffer, 0, cast_slice(values))?;
        if self.poison { self.backend.poison(buffer, size_of_val(values)) } else { Ok(()) }
    }

    /// Says that the caches hold nothing of use, as before a new reply.
    pub fn drop_caches(&mut self) -> Result<()> {
        let caches = self.plan.buffers.iter().enumerate().filter(|(_, buffer)| buffer.kind == BufferKind::Cache);
        caches.filter(|_| self.poison).try_for_each(|(index, _)| self.backend.poison(BufferId(index), 0))
    }

    /// This is where the host waits for a GPU, so ports that are wanted together are fetched together.
    pub fn fetch<const N: usize>(&self, ports: [(Port, &mut [f32]); N]) -> Result<()> {
        self.backend.read_all(&mut ports.map(|(port, values)| (Place(self.port(port), 0), cast_slice_mut(values))))
    }

    pub fn quantizer(&mut self) -> Option<&mut dyn Quantizer> {
        self.backend.quantizer()
    }

    /// Since this was last called, when profiling.
    pub fn spans(&mut self) -> Result<Vec<Span>> {
        self.backend.spans()
    }

    /// Runs a program. The executor fills in `Scalars::shard` and `Scalars::block`.
    pub fn run(&mut self, pick: Pick, scalars: Scalars) -> Result<()> {
        self.execute(pick, scalars, |backend, _, call, scalars| backend.call(call, scalars))
    }

    /// Ends the work of the last `update`, which a CPU would otherwise do inside the programs that follow.
    pub fn catch_up(&mut self) {
        self.backend.catch_up();
    }

    /// As `run`, looking at every result. It goes on to the end, as other ranks wait for its transfers.
    pub fn audit(&mut self, pick: Pick, scalars: Scalars) -> Result<Option<Fault>> {
        let (plan, mut first) = (self.plan, None);
        self.execute(pick, scalars, |backend, command, call, scalars| {
            if first.is_some() {
                return backend.call(call, scalars);
            }
            first = backend.audit(call, scalars)?.map(|found| describe(plan, command, call, found));
            Ok(())
        })?;
        Ok(first)
    }

    fn execute(
        &mut self,
        pick: Pick,
        scalars: Scalars,
        run_call: impl FnMut(&mut dyn Backend, usize, &Call, Scalars) -> Result<()>,
    ) -> Result<()> {
        let program = pick(&self.plan.programs);
        if !program.capacity.holds(scalars.extent) {
            return Err(Diagnostic::bug(format!("a pass of {:?} exceeds {:?}", scalars.extent, program.capacity)));
        }
        let walked = self.walk(program, Scalars { shard: self.shard(), ..scalars }, run_call);
        if let Err(failure) = &walked {
            // Or a transfer under way could wait for a rank that waits for this one.
            self.collectives.abort(failure);
        }
        walked.and(self.backend.end())
    }

    fn walk(
        &mut self,
        program: &Program,
        scalars: Scalars,
        mut run_call: impl FnMut(&mut dyn Backend, usize, &Call, Scalars) -> Result<()>,
    ) -> Result<()> {
        let backend = &mut *self.backend;
        backend.begin(program.capacity, scalars.extent);
        let transient = if self.poison { poison::transient_buffers(self.plan, program) } else { BTreeMap::new() };
        transient.keys().try_for_each(|buffer| backend.poison(*buffer, 0))?;
        let mut events = 0;
        for (index, command) in program.commands.iter().enumerate() {
            match command {
                Command::Call(call) if call.shard.is_some_and(|shard| shard != scalars.shard) => {}
                Command::Call(call) => {
                    if let Some(frame) = call.frame.filter(|_| self.poison) {
                        backend.poison(frame, 0)?;
                    }
                    run_call(backend, index, call, Scalars { block: call.block, ..scalars })?;
                }
                Command::Start { transfer, after } => {
                    backend.start(events, *transfer, *after)?;
                    // With no overlap, a buffer is dead as soon as its last command is past.
                    if self.poison {
                        backend.wait(events)?;
                    }
                    events += 1;
                }
                Command::Wait(event) => backend.wait(*event)?,
            }
            let mut spent = transient.iter().filter(|(_, last)| **last == index);
            spent.try_for_each(|(buffer, _)| backend.poison(*buffer, 0))?;
        }
        Ok(())
    }
}

fn describe(plan: &Plan, command: usize, call: &Call, NotFinite { instruction, operand }: NotFinite) -> Fault {
    let body = &plan.bodies[call.body.0];
    let (op, result) = (&body.instructions[instruction].op, body.instructions[instruction].outputs[0]);
    let blame = operand.map(|operand| format!(", whose operand `{}` is not finite", body.variables[operand].name));
    let description = format!(
        "`{} = {op}` in {} ({}){}",
        body.variables[result].name,
        call.label,
        body.name,
        blame.unwrap_or_default()
    );
    Fault { command, instruction, description }
}

impl BufferAccess for Executor<'_> {
    fn read(&self, buffer: BufferId, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.backend.read(buffer, offset, bytes)
    }

    fn write(&mut self, buffer: BufferId, offset: usize, bytes: &[u8]) -> Result<()> {
        self.backend.write(buffer, offset, bytes)
    }
}
