//! Cuts a differentiated block into its forward and backward work, and decides what crosses between the two.

use std::collections::{BTreeMap, BTreeSet};

use ftc_ir::graph::{Graph, NodeId, Note, Source, Value};
use ftc_ir::op::Op;

use super::BlockGraph;

pub(crate) const RULE: (&str, &str) =
    ("redo-norm", "a weight's gradient takes its normalized input afresh, so that is not held");

/// What a block keeps from its forward call for its backward call, beside its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Keep {
    All,
    /// The results of matmuls, attention and scans; norms, rope and gates are redone.
    Products,
    /// Attention's output and log-sum-exp, which in a long pass take the most time for their bytes.
    Attention,
    Input,
}

impl Keep {
    pub const LEVELS: [Self; 4] = [Self::All, Self::Products, Self::Attention, Self::Input];

    pub const fn label(self) -> &'static str {
        match self {
            Self::All => "keep all",
            Self::Products => "keep products",
            Self::Attention => "keep attention",
            Self::Input => "keep input",
        }
    }

    fn holds(self, op: &Op) -> bool {
        match self {
            // A result that replaces an operand has no bytes of its own to keep.
            Self::All => !is_copy(op) && op.overwrites(0).is_none(),
            Self::Products => matches!(op, Op::MatMul(_) | Op::Attention(_) | Op::Scan(_) | Op::LinearAttention(_)),
            Self::Attention => matches!(op, Op::Attention(_)),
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

/// Gives the gradients that read a norm's result a norm of their own. Its operand is there anyway, for its own gradient.
pub(crate) fn with_late_norms(block: &BlockGraph) -> BlockGraph {
    let (old, [outputs, _]) = (&block.graph, block.roots_by_direction());
    let is_forward = old.needed_by(outputs.iter().map(|(_, value)| value.node));
    let is_redone = |value: &Value| {
        let is_norm = matches!(old[value.node].source, Source::Op(Op::Norm(_)));
        is_norm && is_forward[value.node.index()] && outputs.iter().all(|(_, output)| output != value)
    };
    let (mut graph, mut copies, mut late) = (Graph::default(), BTreeMap::new(), BTreeMap::new());
    for node in block.needed() {
        let copied = |value: Value| Value { node: copies[&value.node], ..value };
        let mut operands = Vec::new();
        for value in old.operands(node) {
            let redo = || {
                let mut norm = old[value.node].clone();
                norm.note = Note { rules: vec![RULE.0], backward: true, ..norm.note };
                graph.copy(&norm, &Vec::from_iter(old.operands(value.node).into_iter().map(copied)))
            };
            operands.push(match !is_forward[node.index()] && is_redone(&value) {
                true => Value { node: *late.entry(value.node).or_insert_with(redo), ..value },
                false => copied(value),
            });
        }
        copies.insert(node, graph.copy(&old[node], &operands));
    }
    let roots = block.roots.iter().map(|(root, value)| (*root, Value { node: copies[&value.node], ..*value }));
    BlockGraph { graph, roots: roots.collect() }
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
