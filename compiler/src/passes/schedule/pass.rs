//! The programs that run the blocks: a training pass, scoring and decoding.
//!
//! Weights that rest elsewhere are fetched one unit ahead, so two units are present at a time. A unit's gradient is
//! reduced while the next unit's is computed.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use ftc_ir::DType;
use ftc_ir::graph::{External, Form};
use ftc_ir::plan::{BufferId, BufferKind, Call, Command, GroupId, Place, Space, Transfer};

use super::Scheduler;
use crate::passes::bodies::{Binding, Routine, Side};
use crate::passes::compiled_blocks::KindCode;
use crate::passes::recompute::Keep;

/// A call, before transfers are woven in.
struct Visit<'a> {
    block: usize,
    routine: &'a Rc<Routine>,
    kept_bytes: usize,
    /// The groups that it reads and that are not at hand.
    fetched: BTreeSet<GroupId>,
    /// The groups whose gradients it adds to and that are sharded.
    scattered: BTreeSet<GroupId>,
}

/// Weights on their way to the device.
#[derive(Default)]
struct Fetch {
    buffers: Vec<(GroupId, BufferId)>,
    events: Vec<usize>,
}

/// The transient buffers that a pass's calls bind.
#[derive(Default)]
struct Present {
    weights: BTreeMap<GroupId, BufferId>,
    gradients: BTreeMap<GroupId, BufferId>,
    /// Named values and their gradients, each with the block that writes it.
    named: BTreeMap<(External, isize), BufferId>,
    /// By block.
    kept: BTreeMap<usize, BufferId>,
}

impl Present {
    /// The buffer that a block's slot for a named value or its gradient means, if it has been written.
    fn find(&self, external: External, side: Side, block: isize) -> Option<BufferId> {
        let found = match (side, external.is_gradient()) {
            (Side::Out, _) => self.named.get_key_value(&(external, block)),
            (Side::In, false) => self.named.range(..(external, block)).next_back(),
            (Side::In, true) => self.named.range((external, block + 1)..).next(),
        };
        found.filter(|((written, _), _)| *written == external).map(|(_, buffer)| *buffer)
    }
}

impl<'a> Scheduler<'a> {
    pub(super) fn train(&mut self, keeps: &[Keep]) {
        let (mut forward, mut backward) = (Vec::new(), Vec::new());
        for (block, keep) in keeps.iter().enumerate() {
            let code = self.compiled.training(block, self.layout.placement.precompute, *keep);
            forward.push(self.visit(block, &code.forward, code.kept_bytes));
            backward.extend(code.backward.as_ref().map(|routine| self.visit(block, routine, code.kept_bytes)));
        }
        forward.extend(backward.into_iter().rev());
        self.insert_transfers(&forward);
    }

    /// Calls these routines of each block, in the model's order.
    pub(super) fn each_block<R: IntoIterator<Item = &'a Rc<Routine>>>(&mut self, routines: impl Fn(&'a KindCode) -> R) {
        let mut visits = Vec::new();
        for block in 0..self.compiled.lowered.blocks.len() {
            let routines = routines(self.compiled.code(block, self.layout.placement.precompute));
            visits.extend(routines.into_iter().map(|routine| self.visit(block, routine, 0)));
        }
        self.insert_transfers(&visits);
    }

    fn visit(&self, block: usize, routine: &'a Rc<Routine>, kept_bytes: usize) -> Visit<'a> {
        let mut visit = Visit { block, routine, kept_bytes, fetched: BTreeSet::new(), scattered: BTreeSet::new() };
        for binding in &routine.slots {
            let Binding::External(External::Parameter(number, form), _) = *binding else { continue };
            let id = self.layout.member(self.compiled.lowered.blocks[block].tensors[number], form).group;
            let group = &self.layout.groups[id.0];
            if form == Form::Gradient && self.layout.placement.shards() > 1 {
                visit.scattered.insert(id);
            } else if form != Form::Gradient && (group.sharded || self.buffers[group.weights.0].space == Space::Host) {
                visit.fetched.insert(id);
            }
        }
        visit
    }

    fn insert_transfers(&mut self, visits: &[Visit]) {
        let nothing = BTreeSet::new();
        let arrivals =
            |at: usize| &visits[at].fetched - at.checked_sub(1).map_or(&nothing, |before| &visits[before].fetched);
        let mut upcoming = (0..visits.len()).map(|at| (at, arrivals(at))).filter(|(_, groups)| !groups.is_empty());
        let mut next = upcoming.next().map(|(at, groups)| (at, self.fetch(&groups)));
        let (mut present, mut reducing) = (Present::default(), Vec::new());

        for (at, visit) in visits.iter().enumerate() {
            if let Some((_, fetch)) = next.take_if(|(due, _)| *due == at) {
                self.wait(fetch.events);
                present.weights.extend(fetch.buffers);
                next = upcoming.next().map(|(at, groups)| (at, self.fetch(&groups)));
            }
            for id in &visit.scattered {
                present.gradients.entry(*id).or_insert_with(|| {
                    let group = &self.layout.groups[id.0];
                    let whole = self.transit(format!("{}.unreduced", group.name), DType::F32, group.len);
                    self.zero(whole);
                    whole
                });
            }
            self.call_block(visit, &mut present);

            let finished = &visit.scattered - visits.get(at + 1).map_or(&nothing, |after| &after.scattered);
            if !finished.is_empty() {
                self.wait(std::mem::take(&mut reducing));
            }
            for id in finished {
                if let (Some(whole), Some(state)) = (present.gradients.remove(&id), &self.layout.groups[id.0].state) {
                    reducing.push(self.start(Transfer::ReduceScatter { whole, shard: state.gradients }, None));
                }
            }
        }
        self.wait(reducing);
    }

    /// One path for offloading and sharding: a copy to the device if need be, then a gather if need be.
    fn fetch(&mut self, groups: &BTreeSet<GroupId>) -> Fetch {
        let mut fetch = Fetch::default();
        for id in groups {
            let group = &self.layout.groups[id.0];
            let (mut buffer, mut event) = (group.weights, None);
            if self.buffers[buffer.0].space == Space::Host {
                let to = self.transit(format!("{}.copied", group.name), group.dtype, self.vector(buffer).cols);
                (buffer, event) = (to, Some(self.start(Transfer::Copy { from: buffer, to }, None)));
                fetch.events.extend(event);
            }
            if group.sharded {
                let whole = self.transit(format!("{}.gathered", group.name), group.dtype, group.len);
                fetch.events.push(self.start(Transfer::AllGather { shard: buffer, whole }, event));
                buffer = whole;
            }
            fetch.buffers.push((*id, buffer));
        }
        fetch
    }

    fn call_block(&mut self, visit: &Visit, present: &mut Present) {
        let Routine { body, slots } = &**visit.routine;
        let block = &self.compiled.lowered.blocks[visit.block];
        let mut bindings = Vec::with_capacity(slots.len());
        for (binding, variable) in slots.iter().zip(&body.variables) {
            let (dtype, bytes) = (Some(variable.ty.dtype), variable.ty.bytes(body.capacity));
            let name = |suffix: &str| format!("{}.{suffix}", block.label);
            bindings.push(match *binding {
                Binding::Kept(at) => {
                    let new = || self.transient(name("kept"), BufferKind::Activations, None, visit.kept_bytes);
                    Place(*present.kept.entry(visit.block).or_insert_with(new), at)
                }
                Binding::External(external @ (External::Named(value) | External::GradOf(value)), side) => {
                    let value = block.outer_name(value);
                    let external =
                        if external.is_gradient() { External::GradOf(value) } else { External::Named(value) };
                    let buffer = present.find(external, side, visit.block as isize).unwrap_or_else(|| {
                        let name = name(&if external.is_gradient() { format!("d.{value}") } else { value.to_owned() });
                        let buffer = self.transient(name, BufferKind::Activations, dtype, bytes);
                        // Only a sum is read before any block has written it.
                        if side == Side::In {
                            self.zero(buffer);
                        }
                        present.named.insert((external, visit.block as isize - isize::from(side == Side::In)), buffer);
                        buffer
                    });
                    Place(buffer, 0)
                }
                // `place_caches` gives it its size.
                Binding::External(External::Cache(_), _) => {
                    Place(self.transient(name(&variable.name), BufferKind::Cache, dtype, 0), 0)
                }
                Binding::External(External::Precomputed(number), _) => {
                    Place(BufferId(self.precomputed[visit.block] + number), 0)
                }
                Binding::External(External::Port(port), _) => Place(self.port(port), 0),
                Binding::External(External::Parameter(number, form), _) => {
                    let member = self.layout.member(block.tensors[number], form);
                    let group = &self.layout.groups[member.group.0];
                    let (moved, resting) = match &group.state {
                        Some(state) if form == Form::Gradient => (&present.gradients, state.gradients),
                        _ => (&present.weights, group.weights),
                    };
                    Place(moved.get(&member.group).copied().unwrap_or(resting), member.start * variable.ty.dtype.size())
                }
            });
        }
        let frame = self.frame(&block.label, body);
        let body = self.body(&body.name, || Rc::clone(visit.routine));
        let call = Call { body, label: block.label.clone(), block: visit.block as u32, bindings, frame };
        self.commands.push(Command::Call(call));
    }
}
