//! Prefetching, paced by the microkernel.
//!
//! Packing and epilogues do little but wait for memory, while the microkernel leaves memory idle. So a driver names
//! what it will touch next, and the microkernel asks for two cache lines of that every few steps.

use crate::view::{CACHE_LINE, View};

/// Rectangles to bring into the cache. They are only hints: the views need not be valid.
pub struct Ahead {
    operands: Queue<24>,
    /// For work that is done on the side.
    spare: Queue<5>,
}

struct Queue<const ROOM: usize> {
    /// The next line of the current row, and that row's end.
    line: usize,
    row_end: usize,
    /// The current rectangle, whose `rows` counts those not yet begun.
    current: Rectangle,
    queue: [Rectangle; ROOM],
    begun: usize,
    len: usize,
}

/// In bytes.
#[derive(Clone, Copy, Default)]
struct Rectangle {
    start: usize,
    width: usize,
    stride: usize,
    rows: usize,
}

impl Ahead {
    /// The multiplications of vectors from one fetch to the next. They take 48 cycles, in which memory gives a core
    /// about the lines of a fetch.
    pub const PERIOD: usize = 96;
    pub const LINES: usize = 2;

    pub fn new() -> Self {
        Self { operands: Queue::new(), spare: Queue::new() }
    }

    /// Drops whatever was not fetched in time.
    #[inline]
    pub fn restart(&mut self) {
        self.operands.restart();
        self.spare.restart();
    }

    #[inline]
    pub fn push(&mut self, view: View) {
        self.operands.push(view);
    }

    #[inline]
    pub fn push_spare(&mut self, view: View) {
        self.spare.push(view);
    }

    /// Asks for the next lines of each queue. This is all integer work, for units that the microkernel leaves idle.
    #[inline(always)]
    pub fn fetch(&mut self) {
        self.operands.fetch();
        self.spare.fetch();
    }
}

impl<const ROOM: usize> Queue<ROOM> {
    fn new() -> Self {
        let none = Rectangle::default();
        Self { line: 0, row_end: 0, current: none, queue: [none; ROOM], begun: 0, len: 0 }
    }

    #[inline]
    fn restart(&mut self) {
        (self.line, self.row_end, self.current.rows, self.begun, self.len) = (0, 0, 0, 0, 0);
    }

    #[inline]
    fn push(&mut self, view: View) {
        if view.rows > 0 && self.len < ROOM {
            let (start, stride) = (view.address(0, 0).addr(), view.stride * view.dtype.size());
            // The end of a row costs the microkernel a mispredicted branch, so rows that touch go as one.
            let (width, rows) =
                if view.cols == view.stride { (stride * view.rows, 1) } else { (view.row_bytes(), view.rows) };
            self.queue[self.len] = Rectangle { start, width, stride, rows };
            self.len += 1;
        }
    }

    #[inline(always)]
    fn fetch(&mut self) {
        if self.line >= self.row_end {
            if self.current.rows == 0 {
                if self.begun == self.len {
                    return;
                }
                self.current = self.queue[self.begun.min(ROOM - 1)];
                self.begun += 1;
            }
            let Rectangle { start, width, stride, rows } = self.current;
            (self.line, self.row_end) = (start - start % CACHE_LINE, start.wrapping_add(width));
            (self.current.start, self.current.rows) = (start.wrapping_add(stride), rows - 1);
        }
        let second = self.line.wrapping_add(CACHE_LINE);
        prefetch(self.line);
        prefetch(if second < self.row_end { second } else { self.line });
        self.line = self.line.wrapping_add(Ahead::LINES * CACHE_LINE);
    }
}

#[inline(always)]
pub(super) fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
