//! The output head, with all its logits at once.

use super::matrix::{Matrix, log_sum_exp};
use super::{Array, rows};
use crate::BadIndex;

pub(super) struct Head<'a> {
    hidden: Matrix,
    weight: Matrix,
    targets: &'a [u32],
    /// The weight's gradient so far, if it trains.
    sum: Option<Matrix>,
    logits: Matrix,
}

impl<'a> Head<'a> {
    /// From `(hidden, weight, targets, [sum])`.
    pub(super) fn new(inputs: &[&'a Array]) -> Result<Self, BadIndex> {
        let (hidden, weight, targets) = (inputs[0].matrix(), inputs[1].matrix(), inputs[2].indices());
        rows::check(targets, weight.rows())?;
        let logits = hidden.times(&weight.transposed());
        Ok(Self { hidden, weight, targets, sum: inputs.get(3).map(|sum| sum.matrix()), logits })
    }

    /// Each row's log-probability of its target, and its log-sum-exp.
    pub(super) fn scores(&self) -> [Matrix; 2] {
        let Self { logits, targets, .. } = self;
        let lse = Matrix::from_fn(logits.rows(), 1, |row, _| log_sum_exp(logits.row(row)));
        [Matrix::from_fn(logits.rows(), 1, |row, _| logits[(row, targets[row] as usize)] - lse[(row, 0)]), lse]
    }

    /// `(dhidden, [sum + dweight])`.
    pub(super) fn gradients(&self, dlogp: &Matrix, lse: &Matrix) -> Vec<Matrix> {
        let Self { hidden, weight, targets, sum, logits } = self;
        let dlogits = Matrix::from_fn(logits.rows(), logits.cols(), |row, id| {
            let probability = (logits[(row, id)] - lse[(row, 0)]).exp();
            dlogp[(row, 0)] * (f64::from(id == targets[row] as usize) - probability)
        });
        let sum = sum.as_ref().map(|sum| sum.plus(&dlogits.transposed().times(hidden)));
        [dlogits.times(weight)].into_iter().chain(sum).collect()
    }
}
