//! Who last touched each byte of shared memory, and when.

use std::ops::Range;

use super::MAX_THREADS;

/// The widest access. As accesses are aligned, none crosses from one line into the next.
const LINE: usize = 16;

/// Who made an access.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Party {
    Thread,
    Atomic,
    /// The whole warp as one, as in `ldmatrix`, which no lane gets past before all have read.
    Warp,
    SeveralLanes,
    SeveralWarps,
}

/// The time, the party and a thread of it, from the high bits to the low.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(pub u32);

impl Stamp {
    pub const NEVER: Self = Self(0);
    const MIXED: Self = Self(u32::MAX - 2);
    pub const IN_FLIGHT: Self = Self(u32::MAX - 1);
    pub const GAP: Self = Self(u32::MAX);
    pub const MAX_TIME: u32 = (u32::MAX >> 13) - 1;

    #[inline(always)]
    pub fn new(time: u32, party: Party, thread: usize) -> Self {
        Self(time << 13 | (party as u32) << 10 | thread as u32)
    }

    #[inline(always)]
    pub fn time(self) -> u32 {
        self.0 >> 13
    }

    #[inline(always)]
    pub fn by(self, party: Party) -> bool {
        self.0 >> 10 & 7 == party as u32
    }

    #[inline(always)]
    pub fn thread(self) -> usize {
        self.0 as usize % MAX_THREADS
    }
}

/// A stamp for each byte. Most lines are touched whole, and then need only one.
#[derive(Default)]
pub struct History {
    lines: Vec<Stamp>,
    /// Meaningful only in the lines that are `MIXED`.
    bytes: Vec<[Stamp; LINE]>,
}

impl History {
    pub fn resize(&mut self, len: usize) {
        self.lines.resize(len.div_ceil(LINE), Stamp::NEVER);
        self.bytes.resize(len.div_ceil(LINE), [Stamp::NEVER; LINE]);
    }

    #[inline(always)]
    pub fn get(&self, at: usize) -> Stamp {
        match self.lines[at / LINE] {
            Stamp::MIXED => self.bytes[at / LINE][at % LINE],
            stamp => stamp,
        }
    }

    /// Whether the stamps of an access's bytes all pass. It has no early exit, so that it is vectorized.
    #[inline(always)]
    pub fn all(&self, start: usize, len: usize, test: impl Fn(Stamp) -> bool) -> bool {
        match self.lines[start / LINE] {
            Stamp::MIXED => {
                self.bytes[start / LINE][start % LINE..][..len].iter().fold(true, |all, &stamp| all & test(stamp))
            }
            stamp => test(stamp),
        }
    }

    /// The stamp of an access's bytes, if they all have the same.
    #[inline(always)]
    pub fn common(&self, start: usize, len: usize) -> Option<Stamp> {
        let first = self.get(start);
        self.all(start, len, |stamp| stamp == first).then_some(first)
    }

    /// Stamps bytes that lie in one line.
    #[inline(always)]
    pub fn set(&mut self, start: usize, len: usize, stamp: Stamp) {
        let line = &mut self.lines[start / LINE];
        if len == LINE {
            *line = stamp;
        } else if *line != stamp {
            let bytes = &mut self.bytes[start / LINE];
            if *line != Stamp::MIXED {
                *bytes = [std::mem::replace(line, Stamp::MIXED); LINE];
            }
            bytes[start % LINE..][..len].fill(stamp);
        }
    }

    pub fn fill(&mut self, range: Range<usize>, stamp: Stamp) {
        let start = range.start.next_multiple_of(LINE).min(range.end);
        let end = (range.end / LINE * LINE).max(start);
        self.lines[start / LINE..end / LINE].fill(stamp);
        (range.start..start).chain(end..range.end).for_each(|at| self.set(at, 1, stamp));
    }
}
