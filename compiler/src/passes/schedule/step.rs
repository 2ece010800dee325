//! The programs around the passes: preparing, reducing and the optimizer's update.

use ftc_ir::op::{AdamW, Cast, SquareSum, Update};
use ftc_ir::plan::{BufferId, Group, Port, Scope, Space, State, Transfer};

use super::Scheduler;

impl<'a> Scheduler<'a> {
    /// Each trainable group, with its state and the end of its weight decay.
    fn trainable(&self) -> impl Iterator<Item = (&'a Group, &'a State, usize)> + use<'a> {
        let groups = self.layout.groups.iter().zip(&self.layout.decay_ends);
        groups.filter_map(|(group, decay_end)| Some((group, group.state.as_ref()?, *decay_end)))
    }

    pub(super) fn prepare(&mut self) {
        self.refresh_weights(|s, group, state, _, working| {
            s.zero(state.gradients);
            if let Some(working) = working {
                s.call_op(
                    "cast",
                    Cast(group.dtype),
                    &[("masters", state.masters), ("working", working)],
                    1,
                    &group.name,
                );
            }
        });
    }

    pub(super) fn update(&mut self) {
        self.refresh_weights(|s, group, state, decay_end, working| {
            let decay_end =
                if s.compiled.adamw.is_some_and(|adamw| adamw.weight_decay > 0.0.into()) { decay_end } else { 0 };
            let adamw = s.compiled.adamw.map(|adamw| AdamW { decay_end, ..adamw });
            let op = Update { adamw, working: working.map(|_| group.dtype) };
            let mut slots = vec![("masters", state.masters), ("gradients", state.gradients)];
            slots.extend(["mean", "variance"].into_iter().zip(state.moments.iter().copied()));
            slots.extend(working.map(|working| ("working", working)));
            let name = if decay_end > 0 { format!("update.decay_{decay_end}") } else { "update".to_owned() };
            s.call_op(&name, op, &slots, op.states(), &group.name);
        });
    }

    /// Has `derive` write each group's working shard, unless the masters serve as the weights, and sends that shard to
    /// where the weights rest while the next group's is derived.
    fn refresh_weights(&mut self, derive: impl Fn(&mut Self, &Group, &State, usize, Option<BufferId>)) {
        let mut sending = Vec::new();
        for (group, state, decay_end) in self.trainable() {
            let shard_len = self.vector(state.masters).cols;
            let gathers = !group.sharded && shard_len < group.len;
            let offloads = self.buffers[group.weights.0].space == Space::Host;
            let mut working = match gathers || offloads {
                true => self.transit(format!("{}.fresh", group.name), group.dtype, shard_len),
                false => group.weights,
            };
            derive(self, group, state, decay_end, (working != state.masters).then_some(working));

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
            self.call_op("square_sum", SquareSum, &[("sum", norm), ("gradients", state.gradients)], 2, &group.name);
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
