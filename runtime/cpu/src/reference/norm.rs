//! RMS normalization and its gradients.

use ftc_ir::Real;

use super::matrix::{Matrix, dot};

/// `x` with each row divided by its root mean square, and those roots.
fn normalized(eps: Real, x: &Matrix) -> (Matrix, Vec<f64>) {
    let mean_square = |row: usize| dot(x.row(row), x.row(row)) / x.cols() as f64;
    let roots: Vec<f64> = (0..x.rows()).map(|row| (mean_square(row) + f64::from(eps.0)).sqrt()).collect();
    (Matrix::from_fn(x.rows(), x.cols(), |row, col| x[(row, col)] / roots[row]), roots)
}

fn weighted(x: &Matrix, weight: &Matrix) -> Matrix {
    Matrix::from_fn(x.rows(), x.cols(), |row, col| x[(row, col)] * weight[(0, col)])
}

pub(super) fn forward(eps: Real, x: &Matrix, weight: &Matrix) -> Matrix {
    weighted(&normalized(eps, x).0, weight)
}

/// With `n` the normalized row and `dn = dy · weight`: `dx = (dn - n · mean(dn · n)) / root`.
pub(super) fn input_gradient(eps: Real, dy: &Matrix, x: &Matrix, weight: &Matrix) -> Matrix {
    let ((n, roots), dn) = (normalized(eps, x), weighted(dy, weight));
    let means: Vec<f64> = (0..x.rows()).map(|row| dot(dn.row(row), n.row(row)) / x.cols() as f64).collect();
    Matrix::from_fn(x.rows(), x.cols(), |row, col| (dn[(row, col)] - n[(row, col)] * means[row]) / roots[row])
}

pub(super) fn weight_gradient(eps: Real, dy: &Matrix, x: &Matrix) -> Matrix {
    dy.zip(&normalized(eps, x).0, |dy, n| dy * n).column_sums()
}
