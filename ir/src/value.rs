//! The values of a graph, and what enters it from outside. Ops' gradients are written over these.

use petgraph::graph::NodeIndex;

use crate::Type;
use crate::port::Port;

pub type NodeId = NodeIndex;

/// One result of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value {
    pub node: NodeId,
    pub output: usize,
    pub ty: Type,
}

impl Value {
    /// Another result of the same node.
    pub const fn sibling(self, output: usize, ty: Type) -> Self {
        Self { node: self.node, output, ty }
    }
}

/// The forms that a parameter takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Form {
    /// The real-valued matrix of the model's definition, before any storage is chosen.
    Abstract,
    /// A trainable parameter's f32 original.
    Master,
    /// The floats that kernels read: a frozen weight, or the working copy of a master.
    Dense,
    Codes,
    Scales,
    NestedScales,
    /// A trainable parameter's f32 gradient sum.
    Gradient,
}

/// What enters a block from outside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Input {
    /// The previous block's result.
    Hidden,
    /// The gradient of this block's result.
    GradOutput,
    /// What the routers of the earlier blocks have added up for the balancing loss.
    RouterStats,
    /// That loss's gradient with respect to a token's probability of each expert.
    RouterStatsGrad,
    /// What one of the block's ops keeps of a reply's earlier tokens.
    Cache(usize),
    Port(Port),
    /// One of the block's parameters, by its number there.
    Parameter(usize, Form),
}
