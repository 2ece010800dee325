//! Which ranks a scope joins, and on which nodes they are.

use std::ops::Range;

use ftc_ir::plan::{Scope, Target};
use ftc_ir::{Diagnostic, Result};

/// The job's ranks, as one node sees them.
#[derive(Clone, Copy, Debug)]
pub struct Topology {
    pub ranks: usize,
    pub per_node: usize,
    pub shards: usize,
    pub node: usize,
}

/// Ranks or nodes at even distances.
#[derive(Clone, Copy, Debug)]
pub struct ProcessGroup {
    first: usize,
    stride: usize,
    pub len: usize,
}

impl ProcessGroup {
    pub const fn member(self, index: usize) -> usize {
        self.first + index * self.stride
    }

    pub const fn index_of(self, member: usize) -> usize {
        (member - self.first) / self.stride
    }

    pub fn members(self) -> impl Iterator<Item = usize> {
        (0..self.len).map(move |index| self.member(index))
    }
}

impl Topology {
    /// As node 0 of `nodes` sees `target`.
    pub fn new(target: &Target, nodes: usize) -> Result<Self> {
        let (ranks, shards) = (target.ranks, target.shards());
        let even = ranks > 0 && ranks.is_multiple_of(nodes) && ranks.is_multiple_of(shards);
        if !even || !((ranks / nodes).is_multiple_of(shards) || shards.is_multiple_of(ranks / nodes)) {
            return Err(Diagnostic::new(
                format!("{ranks} ranks in shard groups of {shards} do not lie evenly on {nodes} nodes"),
                "choose a group that divides a node's ranks, or that is a whole number of nodes",
            )
            .in_field("sharding.strategy"));
        }
        Ok(Self { ranks, per_node: ranks / nodes, shards, node: 0 })
    }

    pub const fn nodes(&self) -> usize {
        self.ranks / self.per_node
    }

    pub const fn ranks_on(&self, node: usize) -> Range<usize> {
        node * self.per_node..(node + 1) * self.per_node
    }

    /// The members of the group of `rank` who are on its node, by their indices there.
    pub fn neighbours(&self, scope: Scope, rank: usize) -> ProcessGroup {
        let (local, shards) = (rank % self.per_node, self.shards.min(self.per_node));
        Self::group(scope, local, shards, self.per_node)
    }

    /// The nodes over which the groups of this node's ranks are spread.
    pub fn partners(&self, scope: Scope) -> ProcessGroup {
        Self::group(scope, self.node, self.shards.div_ceil(self.per_node), self.nodes())
    }

    const fn group(scope: Scope, member: usize, group: usize, all: usize) -> ProcessGroup {
        match scope {
            Scope::World => ProcessGroup { first: 0, stride: 1, len: all },
            Scope::Shards => ProcessGroup { first: member / group * group, stride: 1, len: group },
            Scope::Replicas => ProcessGroup { first: member % group, stride: group, len: all / group },
        }
    }
}

/// `whole` in consecutive ranges of at most `size`.
pub fn chunks(whole: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = whole.end;
    whole.step_by(size).map(move |start| start..end.min(start + size))
}

/// Piece `index` of `whole` cut into `count` nearly equal ones.
pub fn piece(whole: &Range<usize>, index: usize, count: usize) -> Range<usize> {
    whole.start + whole.len() * index / count..whole.start + whole.len() * (index + 1) / count
}
