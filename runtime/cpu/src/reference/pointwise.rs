//! Ops that treat each element by itself.

use std::f64::consts::{PI, SQRT_2};

use ftc_ir::op::{Activation, Dropout, Pointwise};

use super::Matrix;

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn silu(x: f64) -> f64 {
    x * sigmoid(x)
}

fn silu_slope(x: f64) -> f64 {
    sigmoid(x) + x * sigmoid(x) * sigmoid(-x)
}

/// The value and the slope.
fn activate(function: Activation, x: f64) -> (f64, f64) {
    match function {
        Activation::Silu => (silu(x), silu_slope(x)),
        Activation::Relu if x.is_nan() => (x, x),
        Activation::Relu => (x.max(0.0), f64::from(x > 0.0)),
        Activation::Gelu => {
            let below = libm::erfc(-x / SQRT_2) / 2.0;
            (x * below, below + x * (-x * x / 2.0).exp() / (2.0 * PI).sqrt())
        }
        Activation::GeluTanh => {
            let (scale, cubic) = ((2.0 / PI).sqrt(), 0.044_715);
            let tanh = (scale * (x + cubic * x.powi(3))).tanh();
            let tanh_slope = (1.0 - tanh * tanh) * scale * (1.0 + 3.0 * cubic * x * x);
            (x * (1.0 + tanh) / 2.0, (1.0 + tanh + x * tanh_slope) / 2.0)
        }
    }
}

/// `x` gives an operand by its number.
pub(super) fn apply(op: Pointwise, x: impl Fn(usize) -> Matrix) -> Vec<Matrix> {
    match op {
        Pointwise::Add => vec![x(0).plus(&x(1))],
        Pointwise::Mul => vec![x(0).zip(&x(1), |a, b| a * b)],
        Pointwise::Scale(factor) => vec![x(0).map(|x| f64::from(factor.0) * x)],
        Pointwise::Activate(function) => vec![x(0).map(|x| activate(function, x).0)],
        Pointwise::ActivateGrad(function) => vec![x(0).zip(&x(1), |dy, x| dy * activate(function, x).1)],
        Pointwise::SwiGlu => vec![x(0).zip(&x(1), |gate, up| silu(gate) * up)],
        Pointwise::SwiGluGrad => {
            let (dy, gate, up) = (x(0), x(1), x(2));
            let dgate = dy.zip(&up, |dy, up| dy * up).zip(&gate, |dsilu, gate| dsilu * silu_slope(gate));
            vec![dgate, dy.zip(&gate, |dy, gate| dy * silu(gate))]
        }
    }
}

/// One element after dropout.
pub(super) fn masked(op: Dropout, row_seed: u32, channel: usize, x: f64) -> f64 {
    if Dropout::keeps(row_seed, channel as u32, op.threshold()) { x * f64::from(op.scale()) } else { 0.0 }
}

pub(super) fn dropout(op: Dropout, x: &Matrix, keys: &[u32], block: u32) -> Matrix {
    Matrix::from_fn(x.rows(), x.cols(), |row, col| masked(op, op.row_seed(keys[row], block, 0), col, x[(row, col)]))
}
