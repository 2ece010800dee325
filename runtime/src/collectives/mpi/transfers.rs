//! The collectives between nodes, as pairwise passes of at most one message.
//!
//! A node sums its own ranks in rank order. The node that owns a range then adds the others' sums to its own, from
//! its nearest predecessor backwards, and everyone else gets a copy of that one result.

use std::ops::Range;

use super::wire::{Break, MESSAGE_BYTES, Wire};
use crate::collectives::group::{ProcessGroup, chunks, piece};
use crate::collectives::request::{CollectiveRequest, Op, add, spread, sum};

pub const MESSAGE_VALUES: usize = MESSAGE_BYTES / size_of::<f32>();

/// The nodes that take part in a collective.
#[derive(Clone, Copy)]
pub struct Ring {
    nodes: ProcessGroup,
    me: usize,
}

impl Ring {
    pub const fn new(nodes: ProcessGroup, node: usize) -> Self {
        Self { nodes, me: nodes.index_of(node) }
    }

    /// Whom to send to and whom to receive from, by index, so that each pair of nodes meets once each way.
    fn turns(self) -> impl Iterator<Item = (usize, usize)> {
        let (me, len) = (self.me, self.nodes.len);
        (1..len).map(move |distance| ((me + distance) % len, (me + len - distance) % len))
    }

    /// Every node's bytes, given the length of each.
    pub fn gather(self, wire: &mut Wire, mine: &[u8], lengths: &[usize]) -> Result<Vec<Vec<u8>>, Break> {
        let mut all = vec![Vec::new(); lengths.len()];
        all[self.me] = mine.to_vec();
        for range in chunks(0..lengths.iter().copied().max().unwrap_or(0), MESSAGE_BYTES) {
            let within = |len: usize| range.start.min(len)..range.end.min(len);
            let sent = &mine[within(mine.len())];
            wire.outbox(sent.len()).copy_from_slice(sent);
            for (to, from) in self.turns() {
                let expected = within(lengths[from]).len();
                all[from].extend(wire.pass::<u8>(
                    self.nodes.member(to),
                    sent.len(),
                    self.nodes.member(from),
                    expected,
                )?);
            }
        }
        Ok(all)
    }
}

/// One group's collective, as one of its nodes performs it.
pub struct Transfer<'a> {
    pub wire: &'a mut Wire,
    pub ring: Ring,
    pub requests: &'a [CollectiveRequest],
    /// The group's members on this node. Each node of the ring has as many.
    pub group: ProcessGroup,
}

impl Transfer<'_> {
    /// `totals` is room for one message.
    ///
    /// # Safety
    /// The requests are lent to this call alone.
    pub unsafe fn perform(mut self, op: Op, totals: &mut [f32]) -> Result<(), Break> {
        // SAFETY: the caller's promise; `op` is that of the requests, so the sums' buffers are f32.
        unsafe {
            match op {
                Op::AllGather(len) => self.all_gather(len),
                Op::ReduceScatter(len) => self.reduce_scatter(len, totals),
                Op::AllReduce(len, _) => self.all_reduce(len, totals),
                Op::Exchange | Op::Finish | Op::Leave => Ok(()),
            }
        }
    }

    unsafe fn all_gather(&mut self, len: usize) -> Result<(), Break> {
        let (group, requests) = (self.group, self.requests);
        for (index, member) in group.members().enumerate() {
            for range in chunks(0..len, MESSAGE_BYTES) {
                // SAFETY: the requests are lent to this thread, and a rank's source and target are distinct.
                unsafe {
                    self.share::<u8>(requests[member].source(range.clone()), in_whole(group, index, len, &range))
                }?;
            }
        }
        Ok(())
    }

    unsafe fn reduce_scatter(&mut self, len: usize, totals: &mut [f32]) -> Result<(), Break> {
        for (index, member) in self.group.members().enumerate() {
            for range in chunks(0..len, MESSAGE_VALUES) {
                // SAFETY: the requests are lent to this thread, and hold f32.
                unsafe {
                    let totals = self.reduce(totals, in_whole(self.group, index, len, &range))?;
                    self.requests[member].accumulate(range.start, totals);
                }
            }
        }
        Ok(())
    }

    unsafe fn all_reduce(&mut self, len: usize, totals: &mut [f32]) -> Result<(), Break> {
        let nodes = self.ring.nodes.len;
        for range in chunks(0..len, MESSAGE_VALUES * nodes) {
            let owned_by = |node| piece(&range, node, nodes);
            // SAFETY: the requests are lent to this thread, and hold f32.
            unsafe {
                let totals = self.reduce(totals, owned_by)?;
                self.share(totals, owned_by)?;
            }
        }
        Ok(())
    }

    /// Totals, over the whole group, the range of the sources that this node owns.
    unsafe fn reduce<'t>(
        &mut self,
        totals: &'t mut [f32],
        owned_by: impl Fn(usize) -> Range<usize>,
    ) -> Result<&'t [f32], Break> {
        let (Ring { nodes, me }, requests, group) = (self.ring, self.requests, self.group);
        let totals = &mut totals[..owned_by(me).len()];
        // SAFETY: the requests are lent to this thread, and hold f32.
        let local_sum = |node: usize, sums: &mut [f32]| unsafe { sum(requests, group, owned_by(node).start, sums) };
        local_sum(me, totals);
        for (to, from) in self.ring.turns() {
            let sent = owned_by(to).len();
            local_sum(to, self.wire.outbox(sent));
            add(totals, self.wire.pass(nodes.member(to), sent, nodes.member(from), totals.len())?);
        }
        Ok(totals)
    }

    /// Writes each node's values into the range that it owns of every target.
    unsafe fn share<T: bytemuck::Pod>(
        &mut self,
        mine: &[T],
        owned_by: impl Fn(usize) -> Range<usize>,
    ) -> Result<(), Break> {
        let (Ring { nodes, me }, requests, group) = (self.ring, self.requests, self.group);
        // SAFETY: the requests are lent to this thread and hold `T`, and no values lie in a target.
        let deliver = |node: usize, values: &[T]| unsafe { spread(requests, group, owned_by(node).start, values) };
        deliver(me, mine);
        self.wire.outbox(mine.len()).copy_from_slice(mine);
        for (to, from) in self.ring.turns() {
            deliver(from, self.wire.pass(nodes.member(to), mine.len(), nodes.member(from), owned_by(from).len())?);
        }
        Ok(())
    }
}

/// For each node, where `range` of the shard of its member `index` lies in the whole.
fn in_whole(
    group: ProcessGroup,
    index: usize,
    shard_len: usize,
    range: &Range<usize>,
) -> impl Fn(usize) -> Range<usize> {
    move |node| {
        let shard = (node * group.len + index) * shard_len;
        shard + range.start..shard + range.end
    }
}
