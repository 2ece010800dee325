//! Gives each op that mixes tokens a cache, so that decoding reads only the tokens that are new.

use ftc_ir::graph::{External, Graph, Note, Source, Value};
use ftc_ir::op::Cached;

use super::BlockGraph;

/// `block` is typed, and uses only the first result of such an op.
pub(crate) fn add_caches(block: &BlockGraph, room: usize) -> BlockGraph {
    let (old, mut graph, mut nodes) = (&block.graph, Graph::default(), Vec::new());
    let mut caches = 0;
    for id in old.ids() {
        let moved = |value: Value| Value { node: nodes[value.node.index()], ..value };
        let (node, mut operands) = (&old[id], Vec::from_iter(old.operands(id).into_iter().map(moved)));
        nodes.push(match &node.source {
            Source::Op(op) if let Some(cached) = Cached::of(op) => {
                let ty = cached.cache(&Vec::from_iter(operands.iter().map(|operand| operand.ty)), room);
                let name = format!("{}.cache", old.name(old.value(id, 0)));
                operands.insert(0, graph.input(External::Cache(caches), ty, Note::named(&name)));
                caches += 1;
                graph
                    .push(cached.into(), &operands, Note { names: node.note.names[..1].to_vec(), ..node.note.clone() })
                    .node
            }
            _ => graph.copy(node, &operands),
        });
    }
    let roots = block.roots.iter().map(|(root, value)| (*root, Value { node: nodes[value.node.index()], ..*value }));
    BlockGraph { graph, roots: roots.collect() }
}
