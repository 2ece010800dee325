//! Offsets for blocks of memory whose lifetimes are known: largest first, each into the tightest gap.

mod occupancy;

use std::ops::{Range, RangeInclusive};

use ftc_ir::ALIGNMENT;
use occupancy::Occupancy;

#[derive(Clone, Debug)]
pub(crate) struct Lifetime {
    pub bytes: usize,
    pub alive: RangeInclusive<usize>,
}

/// More than kernels need: a GPU moves whole 128-byte lines, and cuBLASLt is tuned for twice that.
pub(crate) fn aligned(bytes: usize) -> usize {
    bytes.next_multiple_of(ALIGNMENT.max(256))
}

/// Returns each block's offset, and the bytes that they span.
pub(crate) fn allocate(blocks: &[Lifetime]) -> (Vec<usize>, usize) {
    let mut order: Vec<usize> = (0..blocks.len()).collect();
    order.sort_by_key(|index| std::cmp::Reverse(blocks[*index].bytes));

    let mut occupancy = Occupancy::new(blocks.iter().map(|block| block.alive.end() + 1).max().unwrap_or(0));
    let (mut offsets, mut span, mut taken) = (vec![0; blocks.len()], 0, Vec::new());
    for index in order {
        let (bytes, alive) = (aligned(blocks[index].bytes), &blocks[index].alive);
        if bytes > 0 && !alive.is_empty() {
            occupancy.during(alive, &mut taken);
            offsets[index] = tightest_gap(&taken, bytes);
            occupancy.claim(alive, offsets[index]..offsets[index] + bytes);
        }
        span = span.max(offsets[index] + bytes);
    }
    (offsets, span)
}

/// The start of the smallest gap that holds `bytes`, or else the end of what is `taken`, which ascends by start.
fn tightest_gap(taken: &[Range<usize>], bytes: usize) -> usize {
    let (mut free_from, mut tightest) = (0, None);
    for run in taken {
        let gap = run.start.saturating_sub(free_from);
        if gap >= bytes && tightest.is_none_or(|(least, _)| gap < least) {
            tightest = Some((gap, free_from));
        }
        free_from = free_from.max(run.end);
    }
    tightest.map_or(free_from, |(_, offset)| offset)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dead_memory_is_reused_and_live_memory_is_not() {
        let blocks = [(1000, 0..=1), (640, 1..=3), (500, 2..=3), (300, 3..=4), (1, 4..=4)];
        let (offsets, span) = allocate(&blocks.map(|(bytes, alive)| Lifetime { bytes, alive }));
        assert_eq!((offsets, span), (vec![0, 1024, 0, 512, 0], 1792));
    }

    #[test]
    fn each_block_goes_where_a_look_at_every_larger_one_would_put_it() {
        let mut draws = (1..).map(|count: u32| ftc_ir::op::Dropout::mix(count) as usize);
        let mut below = |bound: usize| draws.next().unwrap() % bound;
        for moments in 1..100 {
            let mut block = |_| {
                let (born, longest) = (below(moments), [2, moments][below(2)]);
                Lifetime { bytes: aligned(1 + below(2000)), alive: born..=born + below(longest) }
            };
            let mut blocks = Vec::from_iter((0..60).map(&mut block));
            blocks.sort_by_key(|block| std::cmp::Reverse(block.bytes));
            let (offsets, _) = allocate(&blocks);
            for (index, Lifetime { bytes, alive }) in blocks.iter().enumerate() {
                let meets = |other: &Lifetime| other.alive.start() <= alive.end() && alive.start() <= other.alive.end();
                let rivals = blocks[..index].iter().zip(&offsets).filter(|(other, _)| meets(other));
                let mut taken = Vec::from_iter(rivals.map(|(other, at)| *at..at + other.bytes));
                taken.sort_by_key(|run| run.start);
                assert_eq!(offsets[index], tightest_gap(&taken, *bytes));
            }
        }
    }
}
