//! Makes one op of the two thin products that read a LoRA layer's `dy`, and of those of its siblings.

use std::collections::BTreeMap;

use ftc_ir::graph::{NodeId, Value};
use ftc_ir::op::{AdapterGrad, Layout, Start};
use ftc_ir::{Real, Rows};

use super::{DenseProduct, PAIR, Rewriter, parameter};
use crate::passes::BlockGraph;

/// With more, the partial sums that a kernel leaves outweigh the read that it saves.
const MAX_RANK: usize = 32;

struct Pair {
    /// Those that make the gradients of `B` and of `u`.
    nodes: [NodeId; 2],
    operands: [Value; 4],
    scale: Real,
}

pub(crate) fn pair_gradients(block: &BlockGraph) -> BlockGraph {
    let (graph, products) = (&block.graph, DenseProduct::all(block));
    let pair = |of_b: &DenseProduct| {
        let term = of_b.only_term(Layout::Tn, Start::Sum).filter(|it| it.is_plain(Layout::Tn))?;
        let (sum, dy, u) = (of_b.start?, term.lhs, term.rhs);
        (of_b.product.scale == 1.0 && dy.ty.rows == Rows::Tokens && u.ty.cols <= MAX_RANK).then_some(())?;
        products.iter().find_map(|of_u| {
            let term = of_u.only_term(Layout::Nn, Start::Zero).filter(|it| it.is_plain(Layout::Nn) && it.lhs == dy)?;
            let is_b = parameter(graph, term.rhs)? == parameter(graph, sum)? && !of_u.product.wide;
            is_b.then_some(Pair {
                nodes: [of_b.node, of_u.node],
                operands: [sum, dy, u, term.rhs],
                scale: of_u.product.scale,
            })
        })
    };
    // Siblings meet in the gradient of their input, so none waits for another's.
    let meeting = |pair: &Pair| {
        let takes =
            |it: &&DenseProduct| it.terms.iter().any(|it| it.term.layout == Layout::Nn && it.lhs.node == pair.nodes[1]);
        products.iter().find(takes).map_or(pair.nodes[1], |product| product.node)
    };
    let mut ops = BTreeMap::<_, Vec<Pair>>::new();
    for pair in products.iter().filter_map(pair) {
        ops.entry(meeting(&pair)).or_default().push(pair);
    }
    Rewriter::run(block, &|new, node| {
        let pairs = ops.values().find(|pairs| pairs.iter().any(|pair| pair.nodes.contains(&node)))?;
        let operands = Vec::from_iter(pairs.iter().flat_map(|pair| pair.operands).map(|operand| new.value(operand)));
        let results = pairs.iter().flat_map(|pair| pair.nodes).map(|node| graph.value(node, 0));
        let note = new.note(node, PAIR, results.clone().map(|result| graph.name(result)));
        let op = AdapterGrad { scales: pairs.iter().map(|pair| pair.scale).collect() };
        let made = new.graph.push(op.into(), &operands, note).node;
        new.values.extend(results.zip(new.graph.results(made)));
        Some(())
    })
}
