//! What a run remembers of its evaluations, for the best checkpoint and for `train.patience`.

use serde::{Deserialize, Serialize};

/// Each pair is a step and its evaluation loss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Evaluations {
    pub last: Option<(usize, f64)>,
    pub best: Option<(usize, f64)>,
    /// Evaluations since the best.
    pub misses: usize,
    /// Whether the current step's evaluation is still to be made.
    pub pending: bool,
}

impl Evaluations {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Of two equal losses, the earlier stays the best.
    pub fn record(&mut self, step: usize, loss: f64) {
        let is_best = self.best.is_none_or(|(_, best)| loss < best);
        let (best, misses) = if is_best { (Some((step, loss)), 0) } else { (self.best, self.misses.saturating_add(1)) };
        *self = Self { last: Some((step, loss)), best, misses, pending: false };
    }

    pub fn best_step(&self) -> Option<usize> {
        self.best.map(|(step, _)| step)
    }

    pub fn loss_at(&self, step: usize) -> Option<f64> {
        self.last.into_iter().chain(self.best).find(|(at, _)| *at == step).map(|(_, loss)| loss)
    }
}
