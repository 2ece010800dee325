//! Caches, which carry a reply's earlier tokens from one run of `decode` to the next.
//!
//! Each is to reach its op as that op left it. So no other op may use it, and nothing in `decode` may share its bytes.

use std::collections::BTreeSet;

use super::Phase;
use super::fault::{Checked, ensure, reject};
use super::memory::address;
use super::ranges::clash;
use crate::op::{Cached, Effect};
use crate::plan::{BufferId, BufferKind, Call, Command, Instruction, Program};
use crate::{Plan, text};

/// The program's ids have been checked.
pub(super) fn check(plan: &Plan, phase: Phase, name: &str, program: &Program) -> Checked {
    let mut caches = Caches { plan, decoding: phase == Phase::Decode, taken: BTreeSet::new() };
    for (index, command) in program.commands.iter().enumerate() {
        caches.command(command).map_err(|fault| {
            fault.at(format!("program {name}, command {index}"), text::command(plan, program, command))
        })?;
    }
    if caches.taken.is_empty() {
        return Ok(());
    }
    let used = BTreeSet::from_iter(program.commands.iter().flat_map(Command::buffers));
    let mut used = Vec::from_iter(used.into_iter().map(|id| &plan.buffers[id.0]));
    used.sort_by_key(|buffer| address(plan, buffer).start);
    if let Some((first, second)) = clash(&used, |buffer| (address(plan, buffer), buffer.kind == BufferKind::Cache)) {
        reject!(Caches, "`{}` and `{}` share bytes in program {name}", first.name, second.name);
    }
    Ok(())
}

struct Caches<'a> {
    plan: &'a Plan,
    decoding: bool,
    /// Those that an op has used.
    taken: BTreeSet<BufferId>,
}

impl Caches<'_> {
    fn is_cache(&self, id: &BufferId) -> bool {
        self.plan.buffers[id.0].kind == BufferKind::Cache
    }

    fn command(&mut self, command: &Command) -> Checked {
        if let Command::Call(call) = command {
            return self.plan.bodies[call.body.0].instructions.iter().try_for_each(|each| self.instruction(call, each));
        }
        ensure!(!command.buffers().any(|id| self.is_cache(&id)), Caches, "a cache is transferred");
        Ok(())
    }

    fn instruction(&mut self, call: &Call, Instruction { op, inputs, outputs, .. }: &Instruction) -> Checked {
        let own = (0..outputs.len()).find_map(|output| match op.effect(output) {
            Effect::Cache(input) => Some(&inputs[input]),
            _ => None,
        });
        ensure!(self.decoding || own.is_none(), Caches, "this program must not run `{op}`");
        ensure!(!self.decoding || Cached::of(op).is_none(), Caches, "`{op}` sees no token of an earlier pass");

        let cache = |operand: &usize| call.bindings.get(*operand).map(|place| place.0).filter(|id| self.is_cache(id));
        if let Some(other) = inputs.iter().chain(outputs).filter(|operand| Some(*operand) != own).find_map(cache) {
            reject!(Caches, "`{op}` uses `{}`, which is not its cache", self.plan.buffers[other.0].name);
        }
        let Some(own) = own else { return Ok(()) };
        let Some(id) = cache(own) else { reject!(Caches, "`{op}` has no cache") };
        ensure!(self.taken.insert(id), Caches, "`{}` serves two ops", self.plan.buffers[id.0].name);
        Ok(())
    }
}
