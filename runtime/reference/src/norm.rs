//! RMS and layer normalization, and their gradients.

use ftc_ir::op::Norm;

use crate::matrix::{Matrix, dot};

/// The same elements in rows of `cols`.
fn reshaped(x: &Matrix, cols: usize) -> Matrix {
    Matrix::from_fn(x.values().len() / cols, cols, |row, col| x.values()[row * cols + col])
}

fn centered(op: Norm, x: Matrix) -> Matrix {
    let means: Vec<f64> = (0..x.rows()).map(|row| x.row(row).iter().sum::<f64>() / x.cols() as f64).collect();
    if op.centered { Matrix::from_fn(x.rows(), x.cols(), |row, col| x[(row, col)] - means[row]) } else { x }
}

/// A row for each run of `x`, divided by its root mean square, and those roots.
fn normalized(op: Norm, x: &Matrix, run: usize) -> (Matrix, Vec<f64>) {
    let x = centered(op, reshaped(x, run));
    let mean_square = |row: usize| dot(x.row(row), x.row(row)) / run as f64;
    let roots: Vec<f64> = (0..x.rows()).map(|row| (mean_square(row) + f64::from(op.eps.0)).sqrt()).collect();
    (Matrix::from_fn(x.rows(), run, |row, col| x[(row, col)] / roots[row]), roots)
}

fn weighted(op: Norm, x: &Matrix, weight: &Matrix) -> Matrix {
    Matrix::from_fn(x.rows(), x.cols(), |row, col| x[(row, col)] * (weight[(0, col)] + f64::from(op.offset())))
}

/// Without the bias.
pub(crate) fn forward(op: Norm, x: &Matrix, weight: &Matrix) -> Matrix {
    reshaped(&weighted(op, &normalized(op, x, weight.cols()).0, weight), x.cols())
}

/// With `n` the normalized run and `dn = dy · weight`: `dx = (dn - n · mean(dn · n)) / root`, centered as `x` was.
pub(crate) fn input_gradient(op: Norm, dy: &Matrix, x: &Matrix, weight: &Matrix) -> Matrix {
    let run = weight.cols();
    let ((n, roots), dn) = (normalized(op, x, run), weighted(op, &reshaped(dy, run), weight));
    let means: Vec<f64> = (0..n.rows()).map(|row| dot(dn.row(row), n.row(row)) / run as f64).collect();
    let dx = Matrix::from_fn(n.rows(), run, |row, col| (dn[(row, col)] - n[(row, col)] * means[row]) / roots[row]);
    reshaped(&centered(op, dx), x.cols())
}

pub(crate) fn weight_gradient(op: Norm, dy: &Matrix, x: &Matrix, run: usize) -> Matrix {
    reshaped(dy, run).zip(&normalized(op, x, run).0, |dy, n| dy * n).column_sums()
}
