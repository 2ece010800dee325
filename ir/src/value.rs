//! The values of a graph, and what lies outside it. Ops' gradients are written over these.

use petgraph::graph::NodeIndex;

use crate::Type;
use crate::op::Part;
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
    /// One array of a quantized weight.
    Part(Part),
    /// A trainable parameter's f32 gradient sum.
    Gradient,
    /// One of the optimizer's running averages.
    Moment(usize),
}

/// The name of a value that passes between blocks.
pub type Name = &'static str;

/// What lies outside a block, for it to read or write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum External {
    /// A block reads what the nearest block before it wrote under the name.
    Named(Name),
    /// A block reads the gradient that the nearest block after it wrote.
    GradOf(Name),
    /// What one of the block's ops keeps of a reply's earlier tokens.
    Cache(usize),
    Port(Port),
    /// One of the block's parameters, by its number there.
    Parameter(usize, Form),
    /// One of the values that are computed from the block's parameters ahead of the passes.
    Precomputed(usize),
}

impl External {
    /// The residual stream.
    pub const HIDDEN: Name = "hidden";

    pub const fn is_gradient(self) -> bool {
        matches!(self, Self::GradOf(_) | Self::Parameter(_, Form::Gradient))
    }
}
