//! Moves work on weights alone out of the passes, such as decoding a 4-bit weight or taking DoRA's norms.

use std::collections::{BTreeMap, BTreeSet};

use ftc_ir::graph::{External, Graph, NodeId, Note, Source, Value};
use ftc_ir::op::Effect;
use ftc_ir::{DType, Rows, Type};

use super::BlockGraph;
use super::gradient_flow::requires_grad;
use super::lower::Treatment;

/// Which of the values that depend only on weights are computed ahead of the passes, and kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Precompute {
    Nothing,
    /// Those of one row, which take next to no memory.
    Vectors,
    All,
}

impl Precompute {
    pub const LEVELS: [Self; 3] = [Self::Nothing, Self::Vectors, Self::All];

    pub const fn label(self) -> &'static str {
        match self {
            Self::Nothing => "nothing",
            Self::Vectors => "vectors",
            Self::All => "vectors and matrices",
        }
    }

    pub const fn least_for(ty: Type) -> Self {
        if matches!(ty.rows, Rows::Fixed(1)) { Self::Vectors } else { Self::All }
    }
}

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
    pub fn take_from(&mut self, block: &BlockGraph, level: Precompute) -> BlockGraph {
        let (old, taken) = (&block.graph, self.copy_work_on_weights(&block.graph));
        // Inputs and zeros are nothing to save.
        let moved = |value: Value| {
            let is_worth = Precompute::least_for(value.ty) <= level && !old.operands(value.node).is_empty();
            taken.get(&value.node).filter(|_| is_worth).map(|node| Value { node: *node, ..value })
        };
        let mut stays = BTreeSet::from_iter(block.roots.iter().map(|(_, value)| value.node));
        for id in old.ids().rev() {
            if stays.contains(&id) {
                stays.extend(
                    old.operands(id).into_iter().filter(|value| moved(*value).is_none()).map(|value| value.node),
                );
            }
        }
        let (mut rest, mut left) = (Graph::default(), BTreeMap::new());
        for id in stays {
            let operand = |value: Value| match moved(value) {
                Some(moved) => rest.input(self.slot(moved), value.ty, Note::named(&old.name(value))),
                None => Value { node: left[&value.node], ..value },
            };
            let operands = Vec::from_iter(old.operands(id).into_iter().map(operand));
            left.insert(id, rest.copy(&old[id], &operands));
        }
        let roots = block.roots.iter().map(|(root, value)| (*root, Value { node: left[&value.node], ..*value }));
        BlockGraph { graph: rest, roots: roots.collect() }
    }

    /// Returns the copy of each node that depends only on weights.
    fn copy_work_on_weights(&mut self, from: &Graph) -> BTreeMap<NodeId, NodeId> {
        let mut copies = BTreeMap::new();
        for id in from.ids() {
            let (node, copied) = (&from[id], |value: &Value| Some(Value { node: *copies.get(&value.node)?, ..*value }));
            let operands = match &node.source {
                Source::Input(input) => is_weight(*input, node.types[0]).then(Vec::new),
                Source::Op(_) if node.types.iter().any(|ty| !matches!(ty.rows, Rows::Fixed(_))) => None,
                Source::Op(_) => from.operands(id).iter().map(copied).collect(),
            };
            if let Some(operands) = operands {
                let entry = self.known.entry((node.source.clone(), operands.clone()));
                copies.insert(id, *entry.or_insert_with(|| self.graph.copy(node, &operands)));
            }
        }
        copies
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
        let mut matrices = self.values.iter().map(|value| self.patched(*value).unwrap_or(*value));
        matrices.any(|matrix| self.graph.operands(matrix.node).iter().any(|operand| operand.ty.dtype == DType::U8))
    }

    /// The matrix that a value is, but for some parts.
    fn patched(&self, value: Value) -> Option<Value> {
        let Source::Op(op) = &self.graph[value.node].source else { return None };
        let Effect::Patch(input) = op.effect(value.output) else { return None };
        Some(self.graph.operands(value.node)[input])
    }

    /// The work for the values that stay the same through a run, and for those that each update changes. Where an update
    /// only patches a matrix, the rest of that stays in the value's buffer.
    pub fn graphs(&self, treatments: &[Treatment]) -> [Option<BlockGraph>; 2] {
        let changes = requires_grad(&self.graph, treatments, &BTreeSet::new());
        let stays = |value: &Value| !changes[value.node.index()];
        let numbered = self.values.iter().enumerate().map(|(number, value)| (External::Precomputed(number), *value));
        let (mut frozen, trained): (Vec<_>, Vec<_>) = numbered.partition(|(_, value)| stays(value));
        let bases = Vec::from_iter(
            trained.iter().filter_map(|(slot, value)| Some((*slot, self.patched(*value).filter(stays)?))),
        );
        // Each node keeps its number, so the values stay as they are.
        let mut on_bases = Graph::default();
        for id in self.graph.ids() {
            match bases.iter().find(|(_, base)| base.node == id) {
                Some((slot, base)) => _ = on_bases.input(*slot, base.ty, Note::named(&self.graph.name(*base))),
                None => _ = on_bases.copy(&self.graph[id], &self.graph.operands(id)),
            }
        }
        frozen.extend(bases);
        [(self.graph.clone(), frozen), (on_bases, trained)]
            .map(|(graph, roots)| (!roots.is_empty()).then_some(BlockGraph { graph, roots }))
    }
}
