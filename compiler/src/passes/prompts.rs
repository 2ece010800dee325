//! Lets a record's responses attend to one copy of their prompt, so that it is computed once. SFT's records do the same
//! with a prefix that they have in common, such as a system prompt.

use ftc_ir::graph::{External, Note, Source};
use ftc_ir::op::{Attention, Cached, Op};
use ftc_ir::plan::Port;

use super::BlockGraph;
use super::lower::{Inventory, Kind, Sizes};
use crate::spec::{Objective, Spec};

/// Sharing has attention mask every tile, which a smaller saving may not repay.
const LEAST_REPEATED_PERCENT: usize = 3;

pub(crate) fn are_shared(spec: &Spec, sizes: &Sizes, inventory: &Inventory, kinds: &[Kind]) -> bool {
    let sources = || kinds.iter().flat_map(|Kind { train, .. }| train.graph.ids().map(|id| &train.graph[id].source));
    if !matches!(spec.objective, Objective::Sft) {
        return spec.responses().most() > 1 && sources().all(allows_sharing);
    }
    // A record's result must not depend on the others in its pass. So it keeps its own dropout masks, and the experts'
    // balance counts all its tokens.
    let has_dropout = sources().any(|source| *source == Source::Input(External::Port(Port::DropoutKeys)));
    let is_exact = !has_dropout && inventory.balance.is_none() && sources().all(allows_sharing);
    is_exact && (spec.train.micro_batch > 1 || spec.data.packing) && sizes.repeated_percent >= LEAST_REPEATED_PERCENT
}

/// A recurrence has no way back to the state after the prompt, and attention's dropout goes by a key's row.
fn allows_sharing(source: &Source) -> bool {
    match source {
        Source::Op(Op::Attention(attention)) => attention.dropout.is_none(),
        Source::Op(op) => Cached::of(op).is_none(),
        Source::Input(_) => true,
    }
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
