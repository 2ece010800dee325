//! The programs around the passes: preparing, reducing and the optimizer's update.

use ftc_ir::graph::{External, Form};
use ftc_ir::plan::{BufferId, Group, Port, Scope, Space, State, Transfer};

use super::Scheduler;
use crate::passes::BlockGraph;
use crate::passes::update::Shard;

impl<'a> Scheduler<'a> {
    /// Each trainable group, with its state and the end of its weight decay.
    fn trainable(&self) -> impl Iterator<Item = (&'a Group, &'a State, usize)> + use<'a> {
        let groups = self.layout.groups.iter().zip(&self.layout.decay_ends);
        groups.filter_map(|(group, decay_end)| Some((group, group.state.as_ref()?, *decay_end)))
    }

    pub(super) fn prepare(&mut self) {
        self.refresh_weights(|shard, _| ("prepare".to_owned(), shard.prepare()));
        self.each_block(|kind| kind.precompute.iter().flatten());
    }

    pub(super) fn update(&mut self) {
        let optimizer = self.compiled.settings.optimizer;
        self.refresh_weights(|shard, decay_end| match optimizer.has_weight_decay() && decay_end > 0 {
            true => (format!("update.decay_{decay_end}"), shard.update(optimizer, decay_end)),
            false => ("update".to_owned(), shard.update(optimizer, 0)),
        });
        self.each_block(|kind| &kind.precompute[1]);
    }

    /// Has `derive`'s graph write each group's working shard, unless the masters serve as the weights, and sends that
    /// shard to where the weights rest while the next group's is derived.
    fn refresh_weights(&mut self, derive: impl Fn(Shard, usize) -> (String, BlockGraph)) {
        let mut sending = Vec::new();
        for (group, state, decay_end) in self.trainable() {
            let shard_len = self.vector(state.masters).cols;
            let gathers = !group.sharded && shard_len < group.len;
            let offloads = self.buffers[group.weights.0].space == Space::Host;
            let mut working = match gathers || offloads {
                true => self.transit(format!("{}.fresh", group.name), group.dtype, shard_len),
                false => group.weights,
            };
            let shard = Shard { len: shard_len, working: (working != state.masters).then_some(group.dtype) };
            let (name, graph) = derive(shard, decay_end);
            let copy = shard.working.map(|dtype| format!(", {dtype}")).unwrap_or_default();
            self.call_graph(
                &format!("{name}[{shard_len}{copy}]"),
                || graph,
                &group.name,
                |slot| match slot {
                    External::Parameter(_, Form::Master) => state.masters,
                    External::Parameter(_, Form::Gradient) => state.gradients,
                    External::Parameter(_, Form::Moment(number)) => state.moments[number],
                    _ => working,
                },
            );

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
