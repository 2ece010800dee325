//! Moves work on weights alone out of the passes, such as decoding a 4-bit weight or taking DoRA's norms.

use std::collections::{BTreeMap, BTreeSet};

use ftc_ir::graph::{External, Graph, NodeId, Note, Source, Value};
use ftc_ir::op::Op;
use ftc_ir::{Rows, Type};

use super::BlockGraph;
use super::gradient_flow::requires_grad;
use super::lower::Treatment;

/// Whether an input is the same in every pass of a step.
pub(crate) const fn is_weight(input: External, ty: Type) -> bool {
    matches!((input, ty.rows), (External::Parameter(..), Rows::Fixed(_))) && !input.is_gradient()
}

/// What has been taken out of the graphs of one kind of block. They share what they have in common.
#[derive(Default)]
pub(crate) struct Precomputed {
    graph: Graph,
    known: BTreeMap<(Source, Vec<Value>), NodeId>,
    /// Those that the passes read.
    values: Vec<Value>,
}

impl Precomputed {
    /// Returns the block as it reads that work's results.
    pub fn take_from(&mut self, block: &BlockGraph) -> BlockGraph {
        let (old, mut rest) = (&block.graph, Graph::default());
        // Where each node went: into `self.graph` if it is of weights alone, and into `rest` if anything there needs it.
        let (mut taken, mut left) = (BTreeMap::new(), BTreeMap::new());
        for id in old.ids() {
            let (node, operands) = (&old[id], old.operands(id));
            let moved = |value: &Value| Some(Value { node: *taken.get(&value.node)?, ..*value });
            let of_weights = match &node.source {
                Source::Input(input) => is_weight(*input, node.types[0]).then(Vec::new),
                Source::Op(_) if node.types.iter().any(|ty| !matches!(ty.rows, Rows::Fixed(_))) => None,
                Source::Op(_) => operands.iter().map(moved).collect(),
            };
            // Inputs and zeros are nothing to save, and each graph has its own.
            let stays = of_weights.is_none() || operands.is_empty();
            if stays {
                let operand = |value: &Value| match (left.get(&value.node), moved(value)) {
                    (None, Some(moved)) => rest.input(self.slot(moved), value.ty, Note::named(&old.name(*value))),
                    _ => Value { node: left[&value.node], ..*value },
                };
                let operands = Vec::from_iter(operands.iter().map(operand));
                left.insert(id, rest.copy(node, &operands));
            }
            if let Some(operands) = of_weights {
                let entry = self.known.entry((node.source.clone(), operands.clone()));
                taken.insert(id, *entry.or_insert_with(|| self.graph.copy(node, &operands)));
            }
        }
        let roots = block.roots.iter().map(|(root, value)| (*root, Value { node: left[&value.node], ..*value }));
        BlockGraph { graph: rest, roots: roots.collect() }
    }

    fn slot(&mut self, value: Value) -> External {
        External::Precomputed(self.values.iter().position(|known| *known == value).unwrap_or_else(|| {
            self.values.push(value);
            self.values.len() - 1
        }))
    }

    /// The name and type of each value.
    pub fn values(&self) -> Vec<(String, Type)> {
        self.values.iter().map(|value| (self.graph.name(*value), value.ty)).collect()
    }

    pub fn decodes(&self) -> bool {
        self.values.iter().any(|value| matches!(self.graph[value.node].source, Source::Op(Op::Dequantize(_))))
    }

    /// The work for the values that stay the same through a run, and for those that each update changes.
    pub fn graphs(&self, treatments: &[Treatment]) -> [Option<BlockGraph>; 2] {
        let changes = requires_grad(&self.graph, treatments, &BTreeSet::new());
        [false, true].map(|trained| {
            let values = self.values.iter().enumerate().filter(|(_, value)| changes[value.node.index()] == trained);
            let roots = Vec::from_iter(values.map(|(number, value)| (External::Precomputed(number), *value)));
            (!roots.is_empty()).then(|| BlockGraph { graph: self.graph.clone(), roots })
        })
    }
}
