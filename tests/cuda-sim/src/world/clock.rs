//! Vector clocks: what is certain to have finished at some point.

/// The queue behind a stream, or behind a branch of a graph.
pub type LaneId = usize;

/// For each lane, how many of its items.
#[derive(Clone, Default)]
pub struct Clock(Vec<u64>);

impl Clock {
    pub fn at(&self, lane: LaneId) -> u64 {
        self.0.get(lane).copied().unwrap_or(0)
    }

    pub fn raise(&mut self, lane: LaneId, count: u64) {
        if self.0.len() <= lane {
            self.0.resize(lane + 1, 0);
        }
        self.0[lane] = self.0[lane].max(count);
    }

    pub fn tick(&mut self, lane: LaneId) {
        self.raise(lane, self.at(lane) + 1);
    }

    pub fn join(&mut self, other: &Self) {
        for (lane, count) in other.counts() {
            self.raise(lane, count);
        }
    }

    pub fn counts(&self) -> impl Iterator<Item = (LaneId, u64)> {
        self.0.iter().copied().enumerate().filter(|&(_, count)| count > 0)
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.counts().all(|(lane, count)| self.at(lane) >= count)
    }
}
