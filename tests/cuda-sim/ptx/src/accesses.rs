//! Which bytes of global memory a launch touches, and through which pointer.

use std::ops::Range;

/// Tags lie above all global addresses, and below the windows of the other state spaces.
const TAG_SHIFT: u32 = 48;

/// The same place to a kernel. Addresses that it derives keep the tag, so its accesses can be told apart.
pub fn tagged(address: u64, tag: u8) -> u64 {
    address | u64::from(tag) << TAG_SHIFT
}

#[inline(always)]
pub(crate) fn untagged(address: u64) -> (usize, u64) {
    (usize::from((address >> TAG_SHIFT) as u8), address & !tagged(0, u8::MAX))
}

/// Addresses without their tag, in no order, and with repeats.
#[derive(Default)]
pub struct Accesses {
    pub reads: Vec<Range<u64>>,
    pub writes: Vec<Range<u64>>,
}

impl Accesses {
    #[inline(always)]
    pub(crate) fn note(&mut self, start: u64, len: usize, write: bool) {
        let (ranges, end) = (if write { &mut self.writes } else { &mut self.reads }, start.saturating_add(len as u64));
        match ranges.last_mut() {
            Some(last) if last.start <= start && start <= last.end => last.end = last.end.max(end),
            _ => ranges.push(start..end),
        }
    }
}
