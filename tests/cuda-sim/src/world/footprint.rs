//! The bytes that a piece of work touches.

use std::ops::Range;

/// Addresses, as sorted ranges that do not touch.
#[derive(Default)]
pub struct Ranges(Vec<Range<u64>>);

impl FromIterator<Range<u64>> for Ranges {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        Self(ranges)
    }
}

impl Ranges {
    /// Those that start in `range`.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().filter(move |own| range.contains(&own.start)).cloned()
    }

    /// The first addresses that are in both.
    pub fn overlap(&self, other: &Self) -> Option<Range<u64>> {
        self.0.iter().find_map(|mine| {
            let theirs = other.0.get(other.0.partition_point(|theirs| theirs.end <= mine.start))?;
            (theirs.start < mine.end).then(|| mine.start.max(theirs.start)..mine.end.min(theirs.end))
        })
    }
}

pub fn span(address: u64, bytes: usize) -> Range<u64> {
    address..address.saturating_add(bytes as u64)
}

#[derive(Default)]
pub struct Footprint {
    pub reads: Ranges,
    pub writes: Ranges,
}

impl Footprint {
    pub fn new(reads: impl IntoIterator<Item = Range<u64>>, writes: impl IntoIterator<Item = Range<u64>>) -> Self {
        Self { reads: reads.into_iter().collect(), writes: writes.into_iter().collect() }
    }

    /// Where the order of the two matters, and what each does there.
    pub fn conflict(&self, other: &Self) -> Option<(Range<u64>, &'static str, &'static str)> {
        let found = |mine: &Ranges, theirs, me, them| mine.overlap(theirs).map(|range| (range, me, them));
        found(&self.reads, &other.writes, "reads", "writes")
            .or_else(|| found(&self.writes, &other.writes, "writes", "writes"))
            .or_else(|| found(&self.writes, &other.reads, "writes", "reads"))
    }
}
