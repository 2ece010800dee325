//! Which bytes are taken during a span of time.
//!
//! A layer's buffer outlives those of all later layers, so to list the blocks that meet each one would take time
//! quadratic in the depth. But such blocks lie end to end, and a tree over time holds them as a few merged runs.

use std::ops::{Range, RangeInclusive};

/// Ranges of bytes, ascending, of which no two touch.
#[derive(Clone, Default)]
struct Runs(Vec<Range<usize>>);

impl Runs {
    /// Returns whether any of the bytes are new.
    fn add(&mut self, bytes: &Range<usize>) -> bool {
        let from = self.0.partition_point(|run| run.end < bytes.start);
        let to = self.0.partition_point(|run| run.start <= bytes.end);
        if from == to {
            self.0.insert(from, bytes.clone());
            return true;
        }
        let merged = self.0[from].start.min(bytes.start)..self.0[to - 1].end.max(bytes.end);
        let grows = merged != self.0[from];
        self.0[from] = merged;
        self.0.drain(from + 1..to);
        grows
    }
}

/// A segment tree: node `n` has the children `2n` and `2n + 1`, and the moments are the leaves.
pub(super) struct Occupancy {
    moments: usize,
    /// The blocks whose life has the node as one of its tiles.
    throughout: Vec<Runs>,
    /// The blocks that are born or die within the node.
    ending: Vec<Runs>,
}

/// The leaf of a moment, and the nodes above it.
fn path(moments: usize, moment: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(moments + moment), |node| (*node > 1).then_some(node / 2))
}

/// The fewest nodes that make up a span of time.
fn tiles(moments: usize, span: &RangeInclusive<usize>) -> impl Iterator<Item = usize> {
    let leaves = (moments + span.start(), moments + span.end() + 1);
    let levels = std::iter::successors(Some(leaves), |(from, to)| Some((from.div_ceil(2), to / 2)));
    let edges = |(from, to): (usize, usize)| [(from % 2 == 1).then_some(from), (to % 2 == 1).then_some(to - 1)];
    levels.take_while(|(from, to)| from < to).flat_map(edges).flatten()
}

impl Occupancy {
    pub fn new(moments: usize) -> Self {
        let nodes = vec![Runs::default(); 2 * moments];
        Self { moments, throughout: nodes.clone(), ending: nodes }
    }

    pub fn claim(&mut self, alive: &RangeInclusive<usize>, bytes: Range<usize>) {
        for node in tiles(self.moments, alive) {
            self.throughout[node].add(&bytes);
        }
        for moment in [alive.start(), alive.end()] {
            // What a node has already, those above it have too.
            path(self.moments, *moment).all(|node| self.ending[node].add(&bytes));
        }
    }

    /// Fills `taken` with runs that ascend by start, and may overlap.
    pub fn during(&self, span: &RangeInclusive<usize>, taken: &mut Vec<Range<usize>>) {
        // A block meets the span if it is alive as that starts, or is born within it.
        let at_start = path(self.moments, *span.start()).map(|node| &self.throughout[node]);
        let within = tiles(self.moments, span).map(|node| &self.ending[node]);
        taken.clear();
        at_start.chain(within).for_each(|runs| taken.extend_from_slice(&runs.0));
        taken.sort_unstable_by_key(|run| run.start);
    }
}
