//! The programs around the passes: preparing, reducing and the optimizer's update.

use ftc_ir::graph::{External, Form};
use ftc_ir::plan::{BufferId, Group, Port, Scope, Space, State, Transfer};

use super::Scheduler;
use crate::passes::BlockGraph;
use crate::passes::layout::GroupUpdate;
use crate::passes::update::{Optimizers, Shard};

impl<'a> Scheduler<'a> {
    fn trainable(&self) -> impl Iterator<Item = (&'a Group, &'a State, &'a GroupUpdate)> + use<'a> {
        let groups = self.layout.groups.iter().zip(&self.layout.updates);
        groups.filter_map(|(group, update)| Some((group, group.state.as_ref()?, update)))
    }

    pub(super) fn prepare(&mut self) {
        self.refresh_weights(|own, shard, group, _, working| {
            own.call_on_shard("prepare", shard, || shard.prepare(), group, working)
        });
        self.each_block(|_, kind| kind.precompute.iter().flatten().cloned());
    }

    pub(super) fn update(&mut self) {
        let Optimizers { usual, muon, .. } = self.compiled.settings.optimizers;
        self.refresh_weights(|own, shard, group @ (_, state), GroupUpdate { decay_end, matrices }, working| {
            let (mut name, mut optimizer) = ("update", usual);
            if let Some([momentum, descent]) = muon.filter(|_| !matrices.is_empty()) {
                own.orthogonalize(group, matrices, momentum);
                (name, optimizer) = ("descend", descent);
            }
            let decay_end = if optimizer.has_weight_decay() { *decay_end } else { 0 };
            let name = if decay_end > 0 { format!("{name}.decay_{decay_end}") } else { name.to_owned() };
            own.call_on_shard(&name, shard, || shard.update(optimizer, state.moment_format, decay_end), group, working);
        });
        self.each_block(|_, kind| kind.precompute[1].clone());
    }

    /// Calls a graph over a group's state, and the buffer for its working copy.
    pub(super) fn call_on_shard(
        &mut self,
        name: &str,
        shard: Shard,
        graph: impl FnOnce() -> BlockGraph,
        (group, state): (&Group, &State),
        working: BufferId,
    ) {
        let copy = shard.working.map(|dtype| format!(", {dtype}")).unwrap_or_default();
        self.call_graph(&format!("{name}[{}{copy}]", shard.len), graph, &group.name, |slot| match slot {
            External::Parameter(_, Form::Master) => state.masters,
            External::Parameter(_, Form::Gradient) => state.gradients,
            External::Parameter(_, Form::Moment(number)) => state.moments[number],
            _ => working,
        });
    }

    /// Has `derive` write each group's working shard, unless the masters serve as the weights, and sends that shard to
    /// where the weights rest while the next group's is derived.
    fn refresh_weights(&mut self, derive: impl Fn(&mut Self, Shard, (&Group, &State), &GroupUpdate, BufferId)) {
        let mut sending = Vec::new();
        for (group, state, update) in self.trainable() {
            let shard_len = self.vector(state.masters).cols;
            let gathers = !group.sharded && shard_len < group.len;
            let offloads = self.buffers[group.weights.0].space == Space::Host;
            let mut working = match gathers || offloads {
                true => self.transit(format!("{}.fresh", group.name), group.dtype, shard_len),
                false => group.weights,
            };
            let shard = Shard { len: shard_len, working: (working != state.masters).then_some(group.dtype) };
            derive(self, shard, (group, state), update, working);

            self.wait(std::mem::take(&mut sending));
            if gathers {
                let whole = match offloads {
                    true => self.transit(format!("{}.gathered", group.name), group.dtype, group.len),
                    false => group.weights,
                };
                sending.push(self.start(Transfer::AllGather { shard: working, whole }, None));
                working = whole;
            }
            if offloads {
                sending.push(self.start(Transfer::Copy { from: working, to: group.weights }, sending.last().copied()));
            }
        }
        self.zero(self.port(Port::Loss));
        self.wait(sending);
    }

    pub(super) fn reduce(&mut self) {
        let (ranks, shards) = (self.layout.placement.ranks, self.layout.placement.shards());
        let (loss, norm, groups) = (self.port(Port::Loss), self.port(Port::SquaredNorm), self.trainable());
        let total_loss = self.all_reduce(loss, Scope::World, ranks);
        let sum_replicas =
            |(_, state, _): (_, &State, _)| self.all_reduce(state.gradients, Scope::Replicas, ranks / shards);
        let events: Vec<_> = groups.map(sum_replicas).collect();

        self.zero(norm);
        self.wait(total_loss);
        for ((group, state, _), event) in self.trainable().zip(events) {
            self.wait(event);
            let shard = Shard { len: self.vector(state.gradients).cols, working: None };
            let bind = |slot: External| if slot.is_gradient() { state.gradients } else { norm };
            self.call_graph(&format!("square_sum[{}]", shard.len), || shard.square_sum(), &group.name, bind);
        }
        // Replicas hold the same sums by now, so only the shards of one copy add up.
        let total_norm = self.all_reduce(norm, Scope::Shards, shards);
        self.wait(total_norm);
    }

    /// Starts a sum among `members` ranks, unless this rank is the only one.
    fn all_reduce(&mut self, buffer: BufferId, among: Scope, members: usize) -> Option<usize> {
        (members > 1).then(|| self.start(Transfer::AllReduce { buffer, among }, None))
    }
}
