//! When to save, where the spec does not say.

use std::time::{Duration, Instant};

/// Training runs this many times as long as the last save took, so that saving takes at most 5% of the time.
const WORK_PER_SAVE: u32 = 19;

pub struct SaveTimer {
    period: Duration,
    /// The end of the last save, or the start of the run.
    since: Instant,
    last_save: Duration,
}

impl SaveTimer {
    pub const fn new(period: Duration, now: Instant) -> Self {
        Self { period, since: now, last_save: Duration::ZERO }
    }

    pub fn is_due(&self, now: Instant) -> bool {
        now - self.since >= self.period.max(self.last_save * WORK_PER_SAVE)
    }

    /// After any save, even one that failed.
    pub fn restart(&mut self, began: Instant, ended: Instant) {
        (self.since, self.last_save) = (ended, ended - began);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RunOptions;

    #[test]
    fn saves_come_every_five_minutes_unless_they_would_take_over_a_twentieth_of_the_time() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut timer = SaveTimer::new(RunOptions::default().save_period, start);
        let due_from = |timer: &SaveTimer| (0..).find(|seconds| timer.is_due(at(*seconds))).unwrap();
        assert_eq!(due_from(&timer), 300);
        timer.restart(at(300), at(315));
        assert_eq!(due_from(&timer), 615);
        timer.restart(at(1000), at(1060));
        assert_eq!(due_from(&timer), 1000 + 20 * 60);
    }
}
