//! The passes. `crate::pipeline` lists them in order.

pub(crate) mod allocate;
pub(crate) mod bodies;
pub(crate) mod cache;
pub(crate) mod compiled_blocks;
pub(crate) mod differentiate;
pub(crate) mod dump;
mod frames;
pub(crate) mod gradient_flow;
#[cfg(test)]
mod interpret;
pub(crate) mod layout;
pub(crate) mod lora;
pub(crate) mod lower;
pub(crate) mod muon;
pub(crate) mod precompute;
pub(crate) mod prompts;
pub(crate) mod recompute;
pub(crate) mod rules;
pub(crate) mod schedule;
pub(crate) mod siblings;
mod tiles;
pub(crate) mod update;
pub(crate) mod views;
pub(crate) mod wrap;

use ftc_ir::graph::{External, Graph, NodeId, Source, Value};

/// A value that a block gives back, and where it goes.
pub(crate) type Root = (External, Value);

#[derive(Clone, Debug)]
pub(crate) struct BlockGraph {
    pub graph: Graph,
    /// The block's main result comes first, and the gradients last.
    pub roots: Vec<Root>,
}

impl BlockGraph {
    /// What it reads from outside.
    pub fn inputs(&self) -> impl Iterator<Item = (External, Value)> {
        self.graph.ids().filter_map(|node| match self.graph[node].source {
            Source::Input(input) => Some((input, self.graph.value(node, 0))),
            Source::Op(_) => None,
        })
    }

    /// The nodes that its roots depend on, in order.
    pub fn needed(&self) -> impl Iterator<Item = NodeId> + use<> {
        let needed = self.graph.needed_by(self.roots.iter().map(|(_, value)| value.node));
        self.graph.ids().filter(move |node| needed[node.index()])
    }

    /// A copy in which `replace` may stand something else in for each op, given its operands in the copy.
    pub fn rewritten(&self, mut replace: impl FnMut(&mut Graph, NodeId, &[Value]) -> Option<Value>) -> Self {
        let (old, mut graph, mut nodes) = (&self.graph, Graph::default(), Vec::<NodeId>::new());
        let moved = |nodes: &[NodeId], value: Value| Value { node: nodes[value.node.index()], ..value };
        for id in old.ids() {
            let operands = Vec::from_iter(old.operands(id).into_iter().map(|operand| moved(&nodes, operand)));
            let new = replace(&mut graph, id, &operands).map(|value| value.node);
            nodes.push(new.unwrap_or_else(|| graph.copy(&old[id], &operands)));
        }
        Self { graph, roots: self.roots.iter().map(|(root, value)| (*root, moved(&nodes, *value))).collect() }
    }

    /// The roots of the forward pass, and those of the backward pass.
    pub fn roots_by_direction(&self) -> [&[Root]; 2] {
        self.roots.split_at(self.roots.partition_point(|(root, _)| !root.is_gradient())).into()
    }
}
