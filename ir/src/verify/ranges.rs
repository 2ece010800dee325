//! Byte ranges, and a map from bytes to whatever last claimed them.

use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub start: usize,
    pub end: usize,
}

impl From<std::ops::Range<usize>> for Span {
    fn from(range: std::ops::Range<usize>) -> Self {
        Self { start: range.start, end: range.end.max(range.start) }
    }
}

impl Span {
    pub const fn new(start: usize, len: usize) -> Self {
        Self { start, end: start.saturating_add(len) }
    }

    pub const fn is_empty(self) -> bool {
        self.start == self.end
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.start.max(other.start) < self.end.min(other.end)
    }
}

/// Two of `items` that overlap although one of them is exclusive, if there are such. `items` ascend by start.
pub(super) fn clash<T>(items: &[T], describe: impl Fn(&T) -> (Span, bool)) -> Option<(&T, &T)> {
    // The item that reaches furthest so far: of all, and of the exclusive ones.
    let mut furthest: [Option<(usize, &T)>; 2] = [None, None];
    for item in items {
        let (span, exclusive) = describe(item);
        if span.is_empty() {
            continue;
        }
        if let Some((_, rival)) = furthest[usize::from(!exclusive)].filter(|(end, _)| *end > span.start) {
            return Some((rival, item));
        }
        for leader in &mut furthest[..=usize::from(exclusive)] {
            if leader.is_none_or(|(end, _)| end < span.end) {
                *leader = Some((span.end, item));
            }
        }
    }
    None
}

/// Disjoint runs of bytes, each with a value.
#[derive(Debug)]
pub(super) struct SpanMap<T> {
    /// The start and the value, by the end.
    runs: BTreeMap<usize, (usize, T)>,
}

impl<T> Default for SpanMap<T> {
    fn default() -> Self {
        Self { runs: BTreeMap::new() }
    }
}

impl<T: Copy> SpanMap<T> {
    /// The runs that overlap `span`, ascending and uncut.
    pub fn within(&self, span: Span) -> impl Iterator<Item = (Span, T)> {
        let later = self.runs.range(span.start.saturating_add(1)..);
        later.map(|(&end, &(start, value))| (Span { start, end }, value)).take_while(move |(run, _)| run.overlaps(span))
    }

    pub fn insert(&mut self, span: Span, value: T) {
        if span.is_empty() {
            return;
        }
        loop {
            let Some((run, old)) = self.within(span).next() else { break };
            self.runs.remove(&run.end);
            if run.start < span.start {
                self.runs.insert(span.start, (run.start, old));
            }
            if run.end > span.end {
                self.runs.insert(run.end, (span.end, old));
            }
        }
        self.runs.insert(span.end, (span.start, value));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_takes_only_its_own_bytes() {
        let mut map = SpanMap::default();
        for (start, len, value) in [(0, 10, 'a'), (12, 4, 'b'), (4, 2, 'c'), (8, 6, 'd'), (1, 0, 'e')] {
            map.insert(Span::new(start, len), value);
        }
        let runs = |span| map.within(span).map(|(run, value)| (run.start, run.end, value)).collect::<Vec<_>>();
        assert_eq!(runs(Span::new(0, 99)), [(0, 4, 'a'), (4, 6, 'c'), (6, 8, 'a'), (8, 14, 'd'), (14, 16, 'b')]);
        assert_eq!(runs(Span::new(4, 4)), [(4, 6, 'c'), (6, 8, 'a')]);
        assert_eq!(runs(Span::new(5, 0)), []);
    }

    #[test]
    fn only_exclusive_spans_clash() {
        let clashes = |items: &[(usize, usize, bool)]| {
            clash(items, |&(start, len, exclusive)| (Span::new(start, len), exclusive)).map(|(a, b)| (a.0, b.0))
        };
        assert_eq!(clashes(&[(0, 9, false), (1, 2, false), (4, 0, true), (9, 1, true)]), None);
        assert_eq!(clashes(&[(0, 9, false), (1, 2, false), (8, 1, true)]), Some((0, 8)));
        assert_eq!(clashes(&[(0, 9, true), (8, 2, false)]), Some((0, 8)));
    }
}
