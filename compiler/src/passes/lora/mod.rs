//! Rewrites of LoRA for a GPU. Each changes several results at once, in both directions, so they follow the e-graph.

mod fold;
mod gradients;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use ftc_ir::graph::{External, Graph, NodeId, Note, Source, Value};
use ftc_ir::op::{Layout, MatMul, Op, Product, Start, Term};

use super::BlockGraph;
pub(crate) use fold::Folds;
pub(crate) use gradients::pair_gradients;

const FOLD: &str = "fold-lora";
const PAIR: &str = "pair-lora-gradients";

pub(crate) const RULES: [(&str, &str); 2] = [
    (FOLD, "layers with one input, and their adapters, are one product of the library's"),
    (PAIR, "the gradients of `B` and of its input come from one read of `dy`"),
];

/// A node that is one product of dense matrices, with its operands dealt out.
#[derive(Clone)]
struct DenseProduct {
    node: NodeId,
    product: Product,
    start: Option<Value>,
    bias: Option<Value>,
    terms: Vec<DenseTerm>,
}

#[derive(Clone, Copy)]
struct DenseTerm {
    term: Term,
    lhs: Value,
    rhs: Value,
    keys: Option<Value>,
}

impl DenseTerm {
    const fn new(term: Term, lhs: Value, rhs: Value) -> Self {
        Self { term, lhs, rhs, keys: None }
    }

    fn is_plain(&self, layout: Layout) -> bool {
        self.term == Term::plain(layout)
    }
}

impl DenseProduct {
    fn of(graph: &Graph, node: NodeId) -> Option<Self> {
        let (Source::Op(Op::MatMul(op @ MatMul { products })), operands) = (&graph[node].source, graph.operands(node))
        else {
            return None;
        };
        let [product] = &products[..] else { return None };
        (!product.grouped && product.terms.iter().all(|term| term.quantized.is_none())).then_some(())?;
        let dealt = op.split_operands(&operands).next()?;
        let terms =
            dealt.terms().map(|it| DenseTerm { term: it.term, lhs: *it.lhs, rhs: it.rhs[0], keys: it.keys.copied() });
        let (start, bias) = (dealt.start.copied(), dealt.bias.copied());
        Some(Self { node, product: product.clone(), start, bias, terms: terms.collect() })
    }

    /// Those that the block's roots need.
    fn all(block: &BlockGraph) -> Vec<Self> {
        block.needed().filter_map(|node| Self::of(&block.graph, node)).collect()
    }

    fn only_term(&self, layout: Layout, start: Start) -> Option<DenseTerm> {
        let &[term] = &self.terms[..] else { return None };
        (term.term.layout == layout && self.product.start == start && self.bias.is_none()).then_some(term)
    }

    /// Its operands are values of `graph`.
    fn emit(&self, graph: &mut Graph, note: Note) -> Value {
        let product = Product { terms: self.terms.iter().map(|it| it.term).collect(), ..self.product.clone() };
        let factors = self.terms.iter().flat_map(|it| [it.lhs, it.rhs].into_iter().chain(it.keys));
        graph.push(product.into(), &Vec::from_iter(self.start.into_iter().chain(self.bias).chain(factors)), note)
    }
}

/// The number of the parameter that a value is, or is decoded from.
fn parameter(graph: &Graph, value: Value) -> Option<usize> {
    match graph[value.node].source {
        Source::Input(External::Parameter(number, _)) => Some(number),
        Source::Op(Op::Dequantize(_)) => parameter(graph, graph.operands(value.node)[0]),
        _ => None,
    }
}

/// Emits what stands for a node, and says what became of its results. `None` leaves the node as it is.
type Replace<'a> = &'a dyn Fn(&mut Rewriter, NodeId) -> Option<()>;

/// Copies a graph in its own order, except that a replacement brings forward whatever it reads.
struct Rewriter<'a> {
    old: &'a Graph,
    graph: Graph,
    values: BTreeMap<Value, Value>,
    replace: Replace<'a>,
}

impl<'a> Rewriter<'a> {
    fn run(block: &'a BlockGraph, replace: Replace<'a>) -> BlockGraph {
        let mut new = Self { old: &block.graph, graph: Graph::default(), values: BTreeMap::new(), replace };
        block.needed().for_each(|node| _ = new.value(block.graph.value(node, 0)));
        let roots = block.roots.iter().map(|(root, value)| (*root, new.value(*value))).collect();
        BlockGraph { graph: new.graph, roots }
    }

    fn value(&mut self, old: Value) -> Value {
        if !self.values.contains_key(&old) && (self.replace)(self, old.node).is_none() {
            let operands = Vec::from_iter(self.old.operands(old.node).into_iter().map(|operand| self.value(operand)));
            let node = self.graph.copy(&self.old[old.node], &operands);
            self.values.extend(self.old.results(old.node).zip(self.graph.results(node)));
        }
        self.values[&old]
    }

    /// The note of a node's replacement.
    fn note(&self, node: NodeId, rule: &'static str, names: impl IntoIterator<Item = String>) -> Note {
        let Note { rules, backward, .. } = &self.old[node].note;
        let rules = rules.iter().copied().filter(|known| *known != rule).chain([rule]).collect();
        Note { names: names.into_iter().collect(), rules, backward: *backward }
    }
}
