//! The programs that run the blocks: a training pass, scoring and decoding.
//!
//! Weights that rest elsewhere are fetched one unit ahead, so two units are present at a time. A unit's gradient is
//! reduced while the next unit's is computed.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use ftc_ir::DType;
use ftc_ir::graph::{External, Form};
use ftc_ir::plan::{BufferId, BufferKind, Call, Command, GroupId, Place, Role, Space, Transfer};

use super::activations::Activations;
use super::{Keeping, Scheduler};
use crate::passes::bodies::{Binding, Routine};
use crate::passes::compiled_blocks::KindCode;

/// A call, before transfers are woven in.
pub(super) struct Visit {
    pub block: usize,
    pub routine: Rc<Routine>,
    pub kept_bytes: usize,
    /// Whether the activations that it reads wait for it on the host.
    pub offloads: bool,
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
}

impl<'a> Scheduler<'a> {
    pub(super) fn train(&mut self, Keeping { keeps, offloaded }: &Keeping) {
        let (mut visits, mut backward) = (Vec::new(), Vec::new());
        for (block, keep) in keeps.iter().enumerate() {
            let code = self.compiled.training(block, self.form, *keep);
            visits.push(self.visit(block, Rc::clone(&code.forward), code.kept_bytes));
            if let Some(routine) = code.backward.clone() {
                backward.push(Visit {
                    offloads: backward.len() < *offloaded,
                    ..self.visit(block, routine, code.kept_bytes)
                });
            }
        }
        visits.extend(backward.into_iter().rev());
        self.insert_transfers(&visits, keeps.len());
    }

    pub(super) fn decode(&mut self) {
        self.each_block(|_, kind| [Rc::clone(&kind.decode)]);
    }

    /// Calls these routines of each block, in the model's order.
    pub(super) fn each_block<R: IntoIterator<Item = Rc<Routine>>>(
        &mut self,
        routines: impl Fn(usize, &'a KindCode) -> R,
    ) {
        let mut visits = Vec::new();
        for block in 0..self.compiled.lowered.blocks.len() {
            let routines = routines(block, self.compiled.code(block, self.form.precompute));
            visits.extend(routines.into_iter().map(|routine| self.visit(block, routine, 0)));
        }
        self.insert_transfers(&visits, visits.len());
    }

    fn visit(&self, block: usize, routine: Rc<Routine>, kept_bytes: usize) -> Visit {
        let (fetched, scattered) = Default::default();
        let mut visit = Visit { block, routine, kept_bytes, offloads: false, fetched, scattered };
        for binding in &visit.routine.slots {
            let Binding::External(External::Parameter(number, form), _) = *binding else { continue };
            let id = self.layout.member(self.compiled.lowered.blocks[block].tensors[number], form).group;
            let group = &self.layout.groups[id.0];
            let is_streamed = self.buffers[group.weights.0].space == Space::Host && group.role != Role::Tables;
            if form == Form::Gradient && self.layout.placement.shards() > 1 {
                visit.scattered.insert(id);
            } else if form != Form::Gradient && (group.sharded || is_streamed) {
                visit.fetched.insert(id);
            }
        }
        visit
    }

    fn insert_transfers(&mut self, visits: &[Visit], forward: usize) {
        let nothing = BTreeSet::new();
        let arrivals =
            |at: usize| &visits[at].fetched - at.checked_sub(1).map_or(&nothing, |before| &visits[before].fetched);
        let mut upcoming = (0..visits.len()).map(|at| (at, arrivals(at))).filter(|(_, groups)| !groups.is_empty());
        let mut next = upcoming.next().map(|(at, groups)| (at, self.fetch(&groups)));
        let (mut present, mut reducing, mut activations) =
            (Present::default(), Vec::new(), self.activations(visits, forward));

        for (at, visit) in visits.iter().enumerate() {
            self.move_activations(&mut activations, at);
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
            self.call_block(visit, &present, &mut activations);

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

    fn call_block(&mut self, visit: &Visit, present: &Present, activations: &mut Activations) {
        let Routine { body, slots } = &*visit.routine;
        let block = &self.compiled.lowered.blocks[visit.block];
        let mut bindings = Vec::with_capacity(slots.len());
        for (binding, variable) in slots.iter().zip(&body.variables) {
            bindings.push(match *binding {
                Binding::Kept(at) => Place(self.next_activation(activations), at),
                Binding::External(External::Named(_) | External::GradOf(_), _) => {
                    Place(self.next_activation(activations), 0)
                }
                // `place_caches` gives it its size.
                Binding::External(External::Cache(_), _) => {
                    let name = format!("{}.{}", block.label, variable.name);
                    Place(self.transient(name, BufferKind::Cache, Some(variable.ty.dtype), 0), 0)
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
        let body = self.body(&body.name, || Rc::clone(&visit.routine));
        let call = Call { body, label: block.label.clone(), block: visit.block as u32, bindings, frame, shard: None };
        self.commands.push(Command::Call(call));
    }
}
