//! Ops that treat each element by itself.

use ftc_ir::formula::Formula;
use ftc_ir::op::Dropout;

use crate::Matrix;

pub(crate) fn map(formula: &Formula, inputs: &[Matrix]) -> Vec<Matrix> {
    let rows = inputs.iter().map(Matrix::rows).find(|rows| *rows != 1).unwrap_or(1);
    let element = |result: usize, row: usize, col: usize| {
        let at = Vec::from_iter(inputs.iter().map(|input| input[(row % input.rows(), col)]));
        formula.evaluate(&at).nth(result).expect("one of the formula's results")
    };
    let matrix = |result| Matrix::from_fn(rows, inputs[0].cols(), |row, col| element(result, row, col));
    (0..formula.results.len()).map(matrix).collect()
}

/// One element after dropout.
pub(crate) fn masked(op: Dropout, row_seed: u32, channel: usize, x: f64) -> f64 {
    if Dropout::keeps(row_seed, channel as u32, op.threshold()) { x * f64::from(op.scale()) } else { 0.0 }
}

pub(crate) fn dropout(op: Dropout, x: &Matrix, keys: &[u32], block: u32) -> Matrix {
    Matrix::from_fn(x.rows(), x.cols(), |row, col| masked(op, op.row_seed(keys[row], block, 0), col, x[(row, col)]))
}

/// `cap · tanh(x / cap)`, if there is a cap.
pub(crate) fn capped(cap: Option<ftc_ir::Real>, x: f64) -> f64 {
    cap.map_or(x, |cap| f64::from(cap.0) * (x / f64::from(cap.0)).tanh())
}

/// The derivative of [`capped`] where it gives `y`.
pub(crate) fn cap_slope(cap: Option<ftc_ir::Real>, y: f64) -> f64 {
    cap.map_or(1.0, |cap| 1.0 - (y / f64::from(cap.0)).powi(2))
}
