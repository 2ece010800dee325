//! Gives each op that mixes tokens a cache, so that decoding reads only the tokens that are new.

use ftc_ir::graph::{External, Note, Source};
use ftc_ir::op::Cached;

use super::BlockGraph;

/// `block` is typed, and uses only the first result of such an op. Attention's caches get their rows as they are placed.
pub(crate) fn add_caches(block: &BlockGraph, slots: usize) -> BlockGraph {
    let (old, mut numbers) = (&block.graph, 0..);
    block.rewritten(|graph, id, operands| {
        let Source::Op(op) = &old[id].source else { return None };
        let (cached, note) = (Cached::of(op)?, &old[id].note);
        let ty = cached.cache(&Vec::from_iter(operands.iter().map(|operand| operand.ty)), slots);
        let (name, port) = (format!("{}.cache", old.name(old.value(id, 0))), cached.places());
        let cache = graph.input(External::Cache(numbers.next()?), ty, Note::named(&name));
        let places = graph.input(External::Port(port), port.ty(0), Note::named(port.name()));
        let note = Note { names: note.names[..1].to_vec(), ..note.clone() };
        Some(graph.push(cached.into(), &[&[cache, places], operands].concat(), note))
    })
}
