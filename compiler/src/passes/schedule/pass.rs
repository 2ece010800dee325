//! The programs that run the blocks: a training pass, scoring and decoding.
//!
//! Weights that rest elsewhere are fetched one unit ahead, so two units are present at a time. A unit's gradient is
//! reduced while the next unit's is computed.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use ftc_ir::DType;
use ftc_ir::graph::Form;
use ftc_ir::plan::{BufferId, BufferKind, Call, Command, GroupId, Place, Port, Space, Transfer};

use super::Scheduler;
use crate::passes::bodies::{Binding, Routine};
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
    /// By the block that writes them, and as what.
    activations: BTreeMap<(usize, Binding), BufferId>,
    /// The routers' statistics, from the first router until the balancing loss turns them into their gradient.
    balance: Option<BufferId>,
}

impl<'a> Scheduler<'a> {
    pub(super) fn train(&mut self, keeps: &[Keep]) {
        let (mut forward, mut backward) = (Vec::new(), Vec::new());
        for (block, keep) in keeps.iter().enumerate() {
            let code = self.compiled.training(block, *keep);
            forward.push(self.visit(block, &code.forward, code.kept_bytes));
            backward.extend(code.backward.as_ref().map(|routine| self.visit(block, routine, code.kept_bytes)));
        }
        forward.extend(backward.into_iter().rev());
        self.insert_transfers(&forward);
    }

    pub(super) fn infer(&mut self, routine: fn(&KindCode) -> &Rc<Routine>) {
        let compiled = self.compiled;
        let visit = |block| self.visit(block, routine(&compiled.kinds[compiled.lowered.blocks[block].kind]), 0);
        let visits: Vec<_> = (0..compiled.lowered.blocks.len()).map(visit).collect();
        self.insert_transfers(&visits);
    }

    fn visit(&self, block: usize, routine: &'a Rc<Routine>, kept_bytes: usize) -> Visit<'a> {
        let mut visit = Visit { block, routine, kept_bytes, fetched: BTreeSet::new(), scattered: BTreeSet::new() };
        for binding in &routine.slots {
            let Binding::Parameter(number, form) = *binding else { continue };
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
            if visit.block + 1 == self.compiled.lowered.blocks.len() {
                present.balance = present.balance.and_then(|router_stats| self.balance_loss(router_stats));
            }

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

    /// Every router's gradient depends on all the routers' choices, so this comes between forward and backward.
    fn balance_loss(&mut self, router_stats: BufferId) -> Option<BufferId> {
        let (op, bytes) = (self.compiled.lowered.inventory.balance?, self.buffers[router_stats.0].bytes / 2);
        let stats_grad =
            self.transient("routers.stats_grad".to_owned(), BufferKind::Activations, Some(DType::F32), bytes);
        let slots = [("loss", self.port(Port::Loss)), ("router_stats", router_stats), ("stats_grad", stats_grad)];
        self.call_op("balance_loss", op, &slots, 2, "routers");
        Some(stats_grad)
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
            let hidden = (Some(variable.ty.dtype), variable.ty.bytes(body.capacity));
            let mut activation = |writer: usize, role: Binding, suffix: &str, (dtype, bytes)| {
                *present.activations.entry((writer, role)).or_insert_with(|| {
                    self.transient(format!("{}.{suffix}", block.label), BufferKind::Activations, dtype, bytes)
                })
            };
            bindings.push(match *binding {
                Binding::Input => Place(activation(visit.block - 1, Binding::Output, "input", hidden), 0),
                Binding::Output => Place(activation(visit.block, Binding::Output, "output", hidden), 0),
                Binding::GradOutput => Place(activation(visit.block + 1, Binding::GradInput, "d.output", hidden), 0),
                Binding::GradInput => Place(activation(visit.block, Binding::GradInput, "d.input", hidden), 0),
                Binding::Kept(at) => {
                    Place(activation(visit.block, Binding::Kept(0), "kept", (None, visit.kept_bytes)), at)
                }
                Binding::RouterStats | Binding::RouterStatsGrad => {
                    let cleared = || {
                        let router_stats =
                            self.transient("routers.stats".to_owned(), BufferKind::Activations, hidden.0, hidden.1);
                        self.zero(router_stats);
                        router_stats
                    };
                    Place(*present.balance.get_or_insert_with(cleared), 0)
                }
                // `place_caches` gives it its size.
                Binding::Cache(_) => Place(
                    self.transient(format!("{}.{}", block.label, variable.name), BufferKind::Cache, hidden.0, 0),
                    0,
                ),
                Binding::Port(port) => Place(self.port(port), 0),
                Binding::Parameter(number, form) => {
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
        let frame = (body.frame_bytes > 0)
            .then(|| self.transient(format!("{}.frame", block.label), BufferKind::Frame, None, body.frame_bytes));
        let body = self.body(&body.name, || Rc::clone(visit.routine));
        let call = Call { body, label: block.label.clone(), block: visit.block as u32, bindings, frame };
        self.commands.push(Command::Call(call));
    }
}
