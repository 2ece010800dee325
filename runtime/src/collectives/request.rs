//! What a rank brings to a collective, and the arithmetic on buffers that ranks have lent each other.

use std::ops::Range;
use std::{fmt, ptr};

use ftc_ir::plan::Scope;

use super::group::{ProcessGroup, chunks, piece};

/// Elements summed at a time, few enough to stay in the first-level cache.
const TILE: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// Of this many bytes from each rank.
    AllGather(usize),
    /// Of this many elements to each rank.
    ReduceScatter(usize),
    AllReduce(usize, Scope),
    Exchange,
    /// The end of a rank's work, so that one who ends early is a mismatch and not a stall.
    Finish,
    /// A node's last word before it shuts MPI down.
    Leave,
}

impl Op {
    pub const fn scope(self) -> Scope {
        match self {
            Self::AllGather(_) | Self::ReduceScatter(_) => Scope::Shards,
            Self::AllReduce(_, scope) => scope,
            Self::Exchange | Self::Finish | Self::Leave => Scope::World,
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AllGather(bytes) => write!(f, "an all-gather of {bytes} bytes"),
            Self::ReduceScatter(len) => write!(f, "a reduce-scatter of {len} values"),
            Self::AllReduce(len, scope) => write!(f, "an all-reduce of {len} values among {scope:?}"),
            Self::Exchange => f.write_str("a barrier"),
            Self::Finish => f.write_str("the end of the work"),
            Self::Leave => f.write_str("the end of the job"),
        }
    }
}

/// A rank's buffers for one collective. They are *lent* from when all of the node's ranks have requested the same op
/// until the work is done: all that time their owner waits, and cannot be called away.
#[derive(Clone, Copy)]
pub struct CollectiveRequest {
    pub op: Op,
    source: *const [u8],
    target: *mut [u8],
}

// SAFETY: the pointers are to plain bytes, and only unsafe functions that require them to be lent follow them.
unsafe impl Send for CollectiveRequest {}

impl CollectiveRequest {
    pub fn new(op: Op, source: &[u8], target: &mut [u8]) -> Self {
        Self { op, source, target }
    }

    pub fn in_place(op: Op, values: &mut [u8]) -> Self {
        let target = ptr::from_mut(values);
        Self { op, source: target, target }
    }

    /// # Safety
    /// The buffers are lent, and nothing writes the source while the result lives.
    pub unsafe fn message(&self) -> &[u8] {
        // SAFETY: the caller's promise.
        unsafe { &*self.source }
    }

    /// # Safety
    /// The buffers are lent, were made from slices of `T`, and nothing writes `range` while the result lives.
    pub unsafe fn source<T>(&self, range: Range<usize>) -> &[T] {
        assert!(range.start <= range.end && range.end <= self.source.len() / size_of::<T>());
        // SAFETY: in bounds by the assertion; live, aligned and unchanging by the caller's promise.
        unsafe { std::slice::from_raw_parts(self.source.cast::<T>().add(range.start), range.len()) }
    }

    /// # Safety
    /// The buffers are lent, were made from slices of `T`, and nothing else uses `range` while the result lives.
    #[expect(clippy::mut_from_ref, reason = "several threads write disjoint ranges of one buffer")]
    unsafe fn target<T>(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.target.len() / size_of::<T>());
        // SAFETY: in bounds by the assertion; live, aligned and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.target.cast::<T>().add(range.start), range.len()) }
    }

    /// # Safety
    /// As for [`Self::target`], over `values.len()` elements from `start`.
    pub unsafe fn write<T: Copy>(&self, start: usize, values: &[T]) {
        // SAFETY: the caller's promise.
        unsafe { self.target(start..start + values.len()) }.copy_from_slice(values);
    }

    /// # Safety
    /// As for [`Self::write`].
    pub unsafe fn accumulate(&self, start: usize, values: &[f32]) {
        // SAFETY: the caller's promise.
        add(unsafe { self.target(start..start + values.len()) }, values);
    }
}

pub fn add(sums: &mut [f32], values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += value;
    }
}

/// Sets `sums` to the total of the group's sources from `start` on, in rank order.
///
/// # Safety
/// As for [`CollectiveRequest::source`], for each member.
pub unsafe fn sum(requests: &[CollectiveRequest], group: ProcessGroup, start: usize, sums: &mut [f32]) {
    let range = start..start + sums.len();
    // SAFETY: the caller's promise.
    let source = |index: usize| unsafe { requests[group.member(index)].source(range.clone()) };
    sums.copy_from_slice(source(0));
    (1..group.len).for_each(|index| add(sums, source(index)));
}

/// Writes `values` into each of the group's targets.
///
/// # Safety
/// As for [`CollectiveRequest::write`], for each member.
pub unsafe fn spread<T: Copy>(requests: &[CollectiveRequest], group: ProcessGroup, start: usize, values: &[T]) {
    // SAFETY: the caller's promise.
    group.members().for_each(|member| unsafe { requests[member].write(start, values) });
}

/// The part of `requests[me]` in a collective whose group is all on this node. Returns an exchange's messages.
///
/// # Safety
/// The requests are lent, and all that uses them meanwhile is one such call for each rank.
pub unsafe fn take_part(requests: &[CollectiveRequest], group: ProcessGroup, me: usize) -> Vec<Vec<u8>> {
    let (mine, index) = (&requests[me], group.index_of(me));
    let mut tile = [0.0; TILE];
    match mine.op {
        Op::AllGather(len) => {
            for (index, member) in group.members().enumerate() {
                // SAFETY: sources are only read, and each rank writes only its own target.
                unsafe { mine.write(index * len, requests[member].message()) };
            }
        }
        Op::ReduceScatter(len) => {
            for range in chunks(0..len, TILE) {
                let tile = &mut tile[..range.len()];
                // SAFETY: the buffers are f32, sources are only read, and each rank writes only its own target.
                unsafe {
                    sum(requests, group, index * len + range.start, tile);
                    mine.accumulate(range.start, tile);
                }
            }
        }
        Op::AllReduce(len, _) if group.len > 1 => {
            for range in chunks(piece(&(0..len), index, group.len), TILE) {
                let tile = &mut tile[..range.len()];
                // SAFETY: the buffers are f32, and this rank alone reads and writes its piece of each.
                unsafe {
                    sum(requests, group, range.start, tile);
                    spread(requests, group, range.start, tile);
                }
            }
        }
        // SAFETY: an exchange writes nothing.
        Op::Exchange => return requests.iter().map(|request| unsafe { request.message() }.to_vec()).collect(),
        Op::AllReduce(..) | Op::Finish | Op::Leave => {}
    }
    Vec::new()
}
