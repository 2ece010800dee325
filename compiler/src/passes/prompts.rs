//! Lets a record's responses attend to one copy of their prompt, so that it is computed once.

use ftc_ir::graph::{External, Note, Source};
use ftc_ir::op::{Attention, Cached, Op};
use ftc_ir::plan::Port;

use super::BlockGraph;
use super::lower::Kind;

/// A recurrence has no way back to the state after the prompt, and attention's dropout goes by a key's row.
pub(crate) fn can_share(kinds: &[Kind]) -> bool {
    let allows = |source: &Source| match source {
        Source::Op(Op::Attention(attention)) => attention.dropout.is_none(),
        Source::Op(op) => Cached::of(op).is_none(),
        Source::Input(_) => true,
    };
    kinds.iter().all(|Kind { train, .. }| train.graph.ids().all(|id| allows(&train.graph[id].source)))
}

pub(crate) fn share(block: &BlockGraph) -> BlockGraph {
    block.rewritten(|graph, id, operands| {
        let Source::Op(Op::Attention(attention)) = block.graph[id].source else { return None };
        let mut operands = operands.to_vec();
        let gaps = graph.input(External::Port(Port::Gaps), Port::Gaps.ty(0), Note::named(Port::Gaps.name()));
        operands.insert(operands.len() - usize::from(attention.sinks), gaps);
        Some(graph.push(Attention { gaps: true, ..attention }.into(), &operands, block.graph[id].note.clone()))
    })
}
