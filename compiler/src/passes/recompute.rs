//! Cuts a differentiated block into its forward and backward work, and decides what crosses between the two.

use std::collections::BTreeSet;

use ftc_ir::graph::{Graph, NodeId, Source, Value};
use ftc_ir::op::Op;

use super::BlockGraph;

/// What a block keeps from its forward call for its backward call, beside its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Keep {
    All,
    /// The results of matmuls, attention and scans; norms, rope and gates are redone.
    Products,
    Input,
}

impl Keep {
    pub const LEVELS: [Self; 3] = [Self::All, Self::Products, Self::Input];

    pub const fn label(self) -> &'static str {
        match self {
            Self::All => "keep all",
            Self::Products => "keep products",
            Self::Input => "keep input",
        }
    }

    fn holds(self, op: &Op) -> bool {
        match self {
            // A result that replaces an operand has no bytes of its own to keep.
            Self::All => !is_copy(op) && op.overwrites(0).is_none(),
            Self::Products => matches!(op, Op::MatMul(_) | Op::Attention(_) | Op::Scan(_) | Op::LinearAttention(_)),
            Self::Input => false,
        }
    }
}

/// Whether the op is redone before each use. Keeping a decoded weight would undo the quantization, and a sum
/// overwrites the zeros that it starts from.
pub(crate) const fn is_copy(op: &Op) -> bool {
    matches!(op, Op::Dequantize(_) | Op::Assemble(_) | Op::Zero(_))
}

/// The ops of a block's two calls, each in order of execution.
#[derive(Debug)]
pub(crate) struct Split {
    pub forward: Vec<NodeId>,
    pub kept: BTreeSet<Value>,
    pub backward: Vec<NodeId>,
}

/// Every op that the block's roots need, for a block that runs as one call.
pub(crate) fn whole(block: &BlockGraph) -> Vec<NodeId> {
    ops_for(&block.graph, block.roots.iter().map(|(_, value)| value.node))
}

fn ops_for(graph: &Graph, roots: impl Iterator<Item = NodeId>) -> Vec<NodeId> {
    let needed = graph.needed_by(roots);
    graph.ids().filter(|node| needed[node.index()] && matches!(graph[*node].source, Source::Op(_))).collect()
}

pub(crate) fn split(block: &BlockGraph, keep: Keep) -> Split {
    let graph = &block.graph;
    let [forward, backward] =
        block.roots_by_direction().map(|roots| ops_for(graph, roots.iter().map(|(_, value)| value.node)));
    let mut split = Split { forward, kept: BTreeSet::new(), backward: Vec::new() };
    for node in backward {
        if !split.forward.contains(&node) {
            split.compute(block, node, keep);
        }
    }
    split
}

impl Split {
    /// Appends `node` to the backward ops, after whatever it needs redone. Redoing late keeps the frame small.
    fn compute(&mut self, block: &BlockGraph, node: NodeId, keep: Keep) {
        let [outputs, _] = block.roots_by_direction();
        // What the block gave out is still there to read.
        for operand in block.graph.operands(node).into_iter().filter(|x| outputs.iter().all(|(_, output)| output != x))
        {
            let Source::Op(op) = &block.graph[operand.node].source else { continue };
            if self.forward.contains(&operand.node) && keep.holds(op) {
                self.kept.insert(operand);
            } else if !self.backward.contains(&operand.node) {
                self.compute(block, operand.node, keep);
            }
        }
        self.backward.push(node);
    }
}
