//! The passes. `crate::pipeline` lists them in order.

pub(crate) mod allocate;
pub(crate) mod bodies;
pub(crate) mod cache;
pub(crate) mod compiled_blocks;
pub(crate) mod differentiate;
pub(crate) mod dump;
#[cfg(test)]
mod interpret;
pub(crate) mod layout;
pub(crate) mod lower;
pub(crate) mod recompute;
pub(crate) mod rules;
pub(crate) mod schedule;
pub(crate) mod siblings;
pub(crate) mod wrap;

use ftc_ir::graph::{Graph, Value};
use ftc_ir::plan::Port;

/// What a block gives back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Root {
    /// The next block's input.
    Hidden,
    /// The routers' new statistics.
    RouterStats,
    /// The gradient of this block's input.
    GradInput,
    /// A parameter's new gradient sum.
    Gradient(usize),
    Port(Port),
}

#[derive(Clone, Debug)]
pub(crate) struct BlockGraph {
    pub graph: Graph,
    /// The forward result comes first, and the gradients last.
    pub roots: Vec<(Root, Value)>,
}

impl BlockGraph {
    /// The roots of the forward pass, and those of the backward pass.
    pub fn roots_by_direction(&self) -> [&[(Root, Value)]; 2] {
        let backward = self.roots.iter().position(|(root, _)| matches!(root, Root::GradInput | Root::Gradient(_)));
        self.roots.split_at(backward.unwrap_or(self.roots.len())).into()
    }
}
