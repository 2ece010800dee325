//! Offsets for blocks of memory whose lifetimes are known: largest first, each into the tightest gap.

use std::ops::RangeInclusive;

use ftc_ir::ALIGNMENT;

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

    // Start, end, first and last moment of the blocks so far, by start.
    let mut placed: Vec<[usize; 4]> = Vec::with_capacity(blocks.len());
    let (mut offsets, mut span) = (vec![0; blocks.len()], 0);
    for index in order {
        let (bytes, born, dies) =
            (aligned(blocks[index].bytes), *blocks[index].alive.start(), *blocks[index].alive.end());
        let (mut free_from, mut tightest) = (0, None);
        for &[start, end, ..] in placed.iter().filter(|[.., first, last]| *first <= dies && born <= *last) {
            let gap = start.saturating_sub(free_from);
            if gap >= bytes && tightest.is_none_or(|(least, _)| gap < least) {
                tightest = Some((gap, free_from));
            }
            free_from = free_from.max(end);
        }
        let offset = tightest.map_or(free_from, |(_, offset)| offset);
        placed.insert(placed.partition_point(|[start, ..]| *start < offset), [offset, offset + bytes, born, dies]);
        offsets[index] = offset;
        span = span.max(offset + bytes);
    }
    (offsets, span)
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
}
