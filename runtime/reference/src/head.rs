//! The output head, with all its logits at once.

use ftc_ir::Real;

use crate::BadIndex;
use crate::matrix::{Matrix, log_sum_exp};
use crate::pointwise::{cap_slope, capped};
use crate::{Array, rows};

pub(crate) struct Head<'a> {
    hidden: Matrix,
    weight: Matrix,
    targets: &'a [u32],
    /// The gradients so far of the weight and the bias, as far as they train.
    sums: Vec<Matrix>,
    cap: Option<Real>,
    logits: Matrix,
}

impl<'a> Head<'a> {
    /// From `(hidden, weight, targets, [bias], [sums])`.
    pub(crate) fn new(inputs: &[&'a Array], bias: bool, cap: Option<Real>) -> Result<Self, BadIndex> {
        let (hidden, weight, targets) = (inputs[0].matrix(), inputs[1].matrix(), inputs[2].indices());
        rows::check(targets, weight.rows())?;
        let logits = hidden.times(&weight.transposed());
        let logits = if bias { logits.plus_row(&inputs[3].matrix()) } else { logits };
        let sums = inputs[3 + usize::from(bias)..].iter().map(|sum| sum.matrix()).collect();
        Ok(Self { hidden, weight, targets, sums, cap, logits: logits.map(|logit| capped(cap, logit)) })
    }

    /// Each row's log-probability of its target, and its log-sum-exp.
    pub(crate) fn scores(&self) -> [Matrix; 2] {
        let Self { logits, targets, .. } = self;
        let lse = Matrix::from_fn(logits.rows(), 1, |row, _| log_sum_exp(logits.row(row)));
        [Matrix::from_fn(logits.rows(), 1, |row, _| logits[(row, targets[row] as usize)] - lse[(row, 0)]), lse]
    }

    /// Each row's log-probability of its target, and the target's lead over the other tokens.
    pub(crate) fn leads(&self) -> [Matrix; 2] {
        let (Self { logits, targets, .. }, [logp, _]) = (self, self.scores());
        let lead = |row: usize, _| {
            let target = targets[row] as usize;
            let others = (0..logits.cols()).filter(|id| *id != target).map(|id| logits[(row, id)]);
            logits[(row, target)] - others.fold(f32::MIN.into(), f64::max)
        };
        [logp, Matrix::from_fn(logits.rows(), 1, lead)]
    }

    /// `(dhidden, [sums + gradients])`.
    pub(crate) fn gradients(&self, dlogp: &Matrix, lse: &Matrix) -> Vec<Matrix> {
        let Self { hidden, weight, targets, sums, cap, logits } = self;
        let dlogits = Matrix::from_fn(logits.rows(), logits.cols(), |row, id| {
            let probability = (logits[(row, id)] - lse[(row, 0)]).exp();
            dlogp[(row, 0)]
                * (f64::from(id == targets[row] as usize) - probability)
                * cap_slope(*cap, logits[(row, id)])
        });
        let gradients = [dlogits.transposed().times(hidden), dlogits.column_sums()];
        let sums = sums.iter().zip(&gradients).map(|(sum, gradient)| sum.plus(gradient));
        [dlogits.times(weight)].into_iter().chain(sums).collect()
    }
}
