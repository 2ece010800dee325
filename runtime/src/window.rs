//! The part of a tensor that one rank holds.

use std::ops::Range;

use ftc_ir::Plan;
use ftc_ir::plan::{BufferId, Member};

#[derive(Clone, Debug)]
pub struct Window {
    pub buffer: BufferId,
    /// The tensor's elements that lie in the buffer; perhaps none.
    pub held: Range<usize>,
    /// The element of the buffer at which they start.
    start: usize,
    element_bytes: usize,
}

impl Window {
    /// Of a tensor of `len` elements, in the buffer that the loader fills: the masters if it trains, else the weights.
    pub fn of(plan: &Plan, member: Member, len: usize, shard: usize) -> Self {
        let group = &plan.groups[member.group.0];
        let (buffer, sharded, element_bytes) = match &group.state {
            Some(state) => (state.masters, true, size_of::<f32>()),
            None => (group.weights, group.sharded, group.dtype.size()),
        };
        let piece = group.len / plan.target.shards();
        let own = if sharded { shard * piece..(shard + 1) * piece } else { 0..group.len };
        let in_tensor = |element: usize| element.saturating_sub(member.start).min(len);
        let held = in_tensor(own.start)..in_tensor(own.end);
        Self { buffer, held, start: member.start.saturating_sub(own.start), element_bytes }
    }

    /// Where in the buffer, in bytes, a held element of the tensor lies.
    pub const fn offset(&self, element: usize) -> usize {
        (self.start + element - self.held.start) * self.element_bytes
    }

    /// The held part of some of the tensor's elements, if there is one.
    pub fn clip(&self, elements: &Range<usize>) -> Option<Range<usize>> {
        Some(elements.start.max(self.held.start)..elements.end.min(self.held.end)).filter(|part| !part.is_empty())
    }
}

/// Cuts a range into runs of `size`; the last may be shorter.
pub fn runs(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..(start + size).min(range.end))
}
