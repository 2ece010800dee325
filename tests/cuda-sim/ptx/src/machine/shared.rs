//! A block's shared memory, which finds races whatever the order in which the warps happen to run.
//!
//! A clock ticks at each barrier. Every byte remembers who last wrote and read it, and when; an access that conflicts
//! with one of those must be separated from it by a barrier that both threads took part in.

use std::ops::Range;

use super::history::{History, Party, Stamp};
use super::{WARP, lanes};
use crate::{Fault, FaultKind};

/// The most that any device gives a block.
pub const MAX_SHARED_BYTES: usize = 227 << 10;
/// Static variables, with the gaps between them, lie below this address.
pub const DYNAMIC_SHARED_START: usize = 64 << 10;

#[derive(Default)]
pub struct Shared {
    bytes: Vec<u8>,
    writers: History,
    readers: History,
    static_end: usize,
    dynamic: Range<usize>,
    now: u32,
    /// Stamps below this precede the block's latest barrier.
    settled: u32,
    /// For each thread, the time of its latest `bar.warp.sync`.
    warp_syncs: Vec<u32>,
    /// The same for `fence.proxy.async`.
    proxy_fences: Vec<u32>,
}

impl Shared {
    /// Makes all of it unwritten, for a new block.
    pub fn reset(&mut self, variables: &[Range<usize>], dynamic: Range<usize>, threads: usize) {
        self.static_end = variables.last().map_or(0, |last| last.end);
        if self.bytes.len() < dynamic.end {
            self.bytes.resize(dynamic.end, 0);
            self.writers.resize(dynamic.end);
            self.readers.resize(dynamic.end);
        }
        self.writers.fill(0..self.static_end, Stamp::GAP);
        for range in variables.iter().chain([&dynamic]) {
            self.writers.fill(range.clone(), Stamp::NEVER);
            self.readers.fill(range.clone(), Stamp::NEVER);
        }
        self.warp_syncs.clear();
        self.warp_syncs.resize(threads, 0);
        self.proxy_fences.clone_from(&self.warp_syncs);
        (self.dynamic, self.now, self.settled) = (dynamic, 1, Stamp::new(1, Party::Thread, 0).0);
    }

    pub fn block_barrier(&mut self) -> Result<(), Fault> {
        self.tick()?;
        self.settled = Stamp::new(self.now, Party::Thread, 0).0;
        Ok(())
    }

    pub fn warp_barrier(&mut self, first_thread: usize, members: u32) -> Result<(), Fault> {
        self.tick()?;
        lanes(members).for_each(|lane| self.warp_syncs[first_thread + lane] = self.now);
        Ok(())
    }

    pub fn proxy_fence(&mut self, first_thread: usize, members: u32) -> Result<(), Fault> {
        self.tick()?;
        lanes(members).for_each(|lane| self.proxy_fences[first_thread + lane] = self.now);
        Ok(())
    }

    pub const fn now(&self) -> u32 {
        self.now
    }

    /// Tensor cores see a write only after a fence, on the writer's side of the barrier or on the reader's.
    #[inline(always)]
    pub fn load_for_product(&mut self, address: usize, thread: usize) -> Result<[u8; 16], Fault> {
        let bytes = *self.load(address as u64, thread, Party::Warp)?;
        let fence = |writer: Stamp| self.proxy_fences[writer.thread()].max(self.proxy_fences[thread]);
        if self.writers.all(address, 16, |writer| fence(writer) > writer.time()) {
            return Ok(bytes);
        }
        Err(Fault::new(FaultKind::Unfenced, "no `fence.proxy.async` since a tile was written")
            .at_address(address as u64))
    }

    /// Prolongs a warp's read of a line, which began at `time`. `false` if the line has been written since.
    #[inline(always)]
    pub fn read_until_now(&mut self, address: usize, time: u32, thread: usize) -> bool {
        self.writers.all(address, 16, |writer| writer.time() < time)
            && self.load::<16>(address as u64, thread, Party::Warp).is_ok()
    }

    fn tick(&mut self) -> Result<(), Fault> {
        if self.now == Stamp::MAX_TIME {
            return Err(Fault::new(FaultKind::Runaway, format!("the block has passed {} barriers", self.now)));
        }
        self.now += 1;
        Ok(())
    }

    #[inline(always)]
    pub fn load<const N: usize>(&mut self, address: u64, thread: usize, party: Party) -> Result<&[u8; N], Fault> {
        let range = self.range(address, N)?;
        if !self.writers.all(range.start, N, |writer| (writer != Stamp::NEVER) & (writer.0 < self.settled)) {
            self.check_read(range.clone(), thread, party)?;
        }
        let stamp = Stamp::new(self.now, party, thread);
        match self.readers.common(range.start, N) {
            Some(reader) => self.readers.set(range.start, N, self.join(reader, stamp)),
            None => self.join_each(range.clone(), stamp),
        }
        Ok(self.bytes[range].first_chunk().expect("the range has N bytes"))
    }

    #[inline(always)]
    pub fn store<const N: usize>(&mut self, address: u64, bytes: [u8; N], thread: usize) -> Result<(), Fault> {
        self.put(address, bytes, thread, Stamp::new(self.now, Party::Thread, thread))
    }

    /// Stores bytes that nobody may use until [`Self::finish_copy`].
    #[inline(always)]
    pub fn begin_copy<const N: usize>(&mut self, address: u64, bytes: [u8; N], thread: usize) -> Result<(), Fault> {
        self.put(address, bytes, thread, Stamp::IN_FLIGHT)
    }

    /// Counts the copy as written by the thread now, so that others still need a barrier to see it.
    #[inline(always)]
    pub fn finish_copy(&mut self, start: usize, len: usize, thread: usize) {
        self.writers.set(start, len, Stamp::new(self.now, Party::Thread, thread));
    }

    /// The bytes for an atomic update, which does not race with other atomics.
    pub fn update(&mut self, address: u64, len: usize, thread: usize) -> Result<&mut [u8], Fault> {
        let range = self.range(address, len)?;
        self.check_read(range.clone(), thread, Party::Atomic)?;
        self.check_readers(range.clone(), thread)?;
        self.writers.set(range.start, len, Stamp::new(self.now, Party::Atomic, thread));
        Ok(&mut self.bytes[range])
    }

    #[inline(always)]
    fn put<const N: usize>(&mut self, address: u64, bytes: [u8; N], thread: usize, stamp: Stamp) -> Result<(), Fault> {
        let range = self.range(address, N)?;
        let is_settled = |stamp: Stamp| stamp.0 < self.settled;
        if !self.writers.all(range.start, N, is_settled) {
            self.check_writers(range.start, &bytes, thread)?;
        }
        if !self.readers.all(range.start, N, is_settled) {
            self.check_readers(range.clone(), thread)?;
        }
        self.writers.set(range.start, N, stamp);
        self.bytes[range].copy_from_slice(&bytes);
        Ok(())
    }

    #[inline(always)]
    fn range(&self, address: u64, len: usize) -> Result<Range<usize>, Fault> {
        let range = address as usize..address as usize + len;
        if range.end <= self.static_end || (range.start >= self.dynamic.start && range.end <= self.dynamic.end) {
            Ok(range)
        } else {
            Err(self.refusal(range.start, Stamp::GAP, "access", ""))
        }
    }

    /// Whether the stamped access happened before what the thread does now.
    #[inline(always)]
    fn precedes(&self, stamp: Stamp, thread: usize) -> bool {
        let other = stamp.thread();
        stamp.0 < self.settled
            || (stamp < Stamp::IN_FLIGHT && other / WARP == thread / WARP && !stamp.by(Party::SeveralWarps))
                && (stamp.by(Party::Warp)
                    || (other == thread && !stamp.by(Party::SeveralLanes))
                    || stamp.time() < self.warp_syncs[other].min(self.warp_syncs[thread]))
    }

    /// One stamp that stands for two reads.
    #[inline(always)]
    fn join(&self, old: Stamp, new: Stamp) -> Stamp {
        if self.precedes(old, new.thread()) {
            return new;
        }
        let one_warp = old.thread() / WARP == new.thread() / WARP && !old.by(Party::SeveralWarps);
        Stamp::new(self.now, if one_warp { Party::SeveralLanes } else { Party::SeveralWarps }, old.thread())
    }

    fn join_each(&mut self, range: Range<usize>, new: Stamp) {
        range.for_each(|at| self.readers.set(at, 1, self.join(self.readers.get(at), new)));
    }

    fn check_read(&self, range: Range<usize>, thread: usize, party: Party) -> Result<(), Fault> {
        if self
            .writers
            .common(range.start, range.len())
            .is_some_and(|writer| writer != Stamp::NEVER && self.precedes(writer, thread))
        {
            return Ok(());
        }
        for at in range {
            let writer = self.writers.get(at);
            let both_atomic = party == Party::Atomic && writer.by(Party::Atomic);
            if writer == Stamp::NEVER || !(both_atomic || self.precedes(writer, thread)) {
                return Err(self.refusal(at, writer, "read", "wrote"));
            }
        }
        Ok(())
    }

    /// Threads may all store the same value, as they do with a replicated tile or a flag.
    fn check_writers(&self, start: usize, bytes: &[u8], thread: usize) -> Result<(), Fault> {
        for (at, &byte) in (start..).zip(bytes) {
            let writer = self.writers.get(at);
            if writer >= Stamp::IN_FLIGHT || !(self.precedes(writer, thread) || self.bytes[at] == byte) {
                return Err(self.refusal(at, writer, "write", "wrote"));
            }
        }
        Ok(())
    }

    fn check_readers(&self, mut range: Range<usize>, thread: usize) -> Result<(), Fault> {
        match range.find(|&at| !self.precedes(self.readers.get(at), thread)) {
            Some(at) => Err(self.refusal(at, self.readers.get(at), "write", "read")),
            None => Ok(()),
        }
    }

    #[cold]
    fn refusal(&self, at: usize, other: Stamp, access: &str, other_access: &str) -> Fault {
        let (kind, what) = match other {
            Stamp::NEVER => (FaultKind::Unwritten, "that nothing has written".to_owned()),
            Stamp::IN_FLIGHT => (FaultKind::CopyInFlight, "that a cp.async fills, before its wait".to_owned()),
            Stamp::GAP => (FaultKind::OutOfBounds, "outside every variable".to_owned()),
            _ => {
                let others =
                    if other.by(Party::SeveralLanes) || other.by(Party::SeveralWarps) { " and others" } else { "" };
                let thread = other.thread();
                (FaultKind::SharedRace, format!("that thread {thread}{others} {other_access}, with no barrier since"))
            }
        };
        let dynamic = at
            .checked_sub(self.dynamic.start)
            .map_or(String::new(), |offset| format!(" (offset {offset} in {} dynamic bytes)", self.dynamic.len()));
        Fault::new(kind, format!("{access} of shared memory {what}{dynamic}")).at_address(at as u64)
    }
}
