//! The elements that still await their update, as sorted ranges.

use std::ops::Range;

pub struct Waiting {
    ranges: Vec<Range<usize>>,
    /// Where [`Waiting::take_next`] starts to look.
    pub cursor: usize,
}

impl Waiting {
    /// The list never grows past this.
    pub const ROOM: usize = 2048;

    pub fn new() -> Self {
        Self { ranges: Vec::with_capacity(Self::ROOM), cursor: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.ranges.len() == Self::ROOM
    }

    /// Adds a range that lies after all the others. It is never joined to them.
    pub fn push(&mut self, range: Range<usize>) {
        self.ranges.push(range);
    }

    /// Removes the first run of waiting elements in `wanted`. With no room for a gap, it takes the run to its end.
    pub fn take(&mut self, wanted: &Range<usize>) -> Option<Range<usize>> {
        let at = self.ranges.partition_point(|range| range.end <= wanted.start);
        let Range { start, end } = *self.ranges.get(at)?;
        let mut taken = Some(start.max(wanted.start)..end.min(wanted.end)).filter(|taken| !taken.is_empty())?;
        if start < taken.start && self.is_full() {
            taken.end = end;
        }
        match (start < taken.start, taken.end < end) {
            (true, true) => {
                self.ranges[at].end = taken.start;
                self.ranges.insert(at + 1, taken.end..end);
            }
            (true, false) => self.ranges[at].end = taken.start,
            (false, true) => self.ranges[at].start = taken.end,
            (false, false) => drop(self.ranges.remove(at)),
        }
        Some(taken)
    }

    /// Removes up to `most` elements from the front of the first range that ends after the cursor, or else of the first.
    pub fn take_next(&mut self, most: usize) -> Option<Range<usize>> {
        let at = self.ranges.partition_point(|range| range.end <= self.cursor);
        let start = self.ranges.get(at).or(self.ranges.first())?.start;
        self.take(&(start..start + most))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waiting(len: usize) -> Waiting {
        let mut waiting = Waiting::new();
        waiting.push(0..len);
        waiting
    }

    #[test]
    fn what_follows_the_cursor_goes_first() {
        let mut waiting = waiting(100);
        assert_eq!(waiting.take(&(40..50)), Some(40..50));
        assert_eq!(waiting.take(&(42..48)), None);
        waiting.cursor = 50;
        let order = Vec::from_iter(std::iter::from_fn(|| waiting.take_next(30)));
        assert_eq!(order, [50..80, 80..100, 0..30, 30..40]);
    }

    #[test]
    fn each_element_is_taken_once_even_when_gaps_fill_the_list() {
        let len = 6 * Waiting::ROOM;
        let (mut waiting, mut counts) = (waiting(len), vec![0; len]);
        for wanted in (1..len).step_by(3) {
            waiting.take(&(wanted..wanted + 1)).into_iter().flatten().for_each(|element| counts[element] += 1);
            assert_eq!(counts[wanted], 1);
        }
        assert_eq!(waiting.ranges.capacity(), Waiting::ROOM);
        std::iter::from_fn(|| waiting.take_next(7)).flatten().for_each(|element| counts[element] += 1);
        assert_eq!(counts, vec![1; len]);
    }
}
