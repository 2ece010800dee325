//! The causal convolution and the selective scan, over ragged records.

use ftc_ir::op::{Convolve, ConvolveGrad, Op, Scan, ScanGrad};
use ftc_ir::{DType, Rows, Type};

use super::attention::{RECORDS, positions};
use crate::case::{Case, Operands, per_token, share_of};
use crate::scope::{Scope, Sizes};
use crate::tolerance::{FORMULA, TRANSCENDENTAL, sum};

/// `(records' lengths, channels, taps or states)`.
pub(super) type Shape = (&'static [usize], usize, usize);

/// Records start just before, on and just after the ends of runs and chunks.
const CONVOLUTIONS: Sizes<Shape> = Sizes {
    quick: &[(RECORDS, 64, Convolve::MAX_TAPS)],
    more: &[
        (&[], 8, 4),
        (&[1], 1, 1),
        (&[1, 2, 3, 9], 12, 4),
        (&[7, 4], 21, 2),
        (&[31, 1, 1, 32, 33], 20, 4),
        (&[34, 30], 67, 3),
        (&[3, 600], 8, 4),
        (&[5, 40], 1092, 4),
    ],
};

const SCANS: Sizes<Shape> = Sizes {
    quick: &[(RECORDS, 64, Scan::MAX_STATES)],
    more: &[
        (&[], 8, 4),
        (&[1], 1, 1),
        (&[1, 2, 3, 9], 12, 8),
        (&[32], 32, 16),
        (&[31, 1, 1, 32, 33], 9, 5),
        (&[70], 33, 3),
        (&[64, 3, 70], 100, 16),
        (&[3, 400], 16, 16),
    ],
};

pub fn convolution(dtype: DType, (records, channels, taps): Shape, bias: bool) -> Case {
    let positions = positions(records);
    let operands = Operands::tokens(positions.len()).unit(per_token(dtype, channels)).indices(Rows::Tokens, &positions);
    let operands = operands.spread(Type::matrix(dtype, channels, taps), share_of(taps));
    operands.unit_if(bias, Type::vector(dtype, channels)).to(Convolve { bias, silu: true })
}

pub fn without_silu(case: Case) -> Case {
    let Op::Convolve(op) = case.op else { panic!("{case} is not a convolution") };
    Case { op: Convolve { silu: false, ..op }.into(), ..case }
}

pub fn convolve(dtype: DType, scope: Scope) -> Vec<Case> {
    let plain = [((RECORDS, 21, 3), false), ((&[7, 4][..], 64, 2), true)];
    let plain = plain.map(|(shape, bias)| without_silu(convolution(dtype, shape, bias)));
    let activated = CONVOLUTIONS.of(scope).flat_map(|shape| [true, false].map(|bias| convolution(dtype, shape, bias)));
    activated.chain(plain).collect()
}

/// Some states fade within a token, and some outlast several chunks.
pub fn selective_scan(dtype: DType, (records, channels, states): Shape) -> Case {
    let (positions, x, mix) = (positions(records), per_token(dtype, channels), per_token(dtype, states));
    let operands = Operands::tokens(positions.len()).unit(x).floats(x, |_, random| random.between(-6.0, 1.5));
    let operands = operands.unit(mix).spread(mix, share_of(states)).indices(Rows::Tokens, &positions);
    let operands = operands.floats(Type::matrix(dtype, channels, states), |_, random| random.between(-3.0, 2.5));
    operands.unit(Type::vector(dtype, channels)).to(Scan)
}

pub fn scan(dtype: DType, scope: Scope) -> Vec<Case> {
    // Where a bare `exp` in the softplus gives infinity or 0.
    let extreme = selective_scan(dtype, (&[9], 4, 2)).edited(1, |dt| dt[8..10].copy_from_slice(&[100.0, -100.0]));
    let extreme = extreme.edited(0, |x| x[8] = 0.01);
    SCANS.of(scope).map(|shape| selective_scan(dtype, shape)).chain(scope.if_full(|| [extreme])).collect()
}

/// The gradient of a forward case of either op, for a random `dy`.
pub fn gradient_of(forward: &Case, trains: bool) -> Case {
    let operands = forward.sequel().spread(forward.types[0], share_of(forward.types[0].cols).max(0.25));
    let (operands, op): (_, Op) = match forward.op {
        Op::Convolve(op) => (operands, ConvolveGrad { forward: op, trains }.into()),
        _ => (operands.array(forward.outputs()[1], forward.evaluate().remove(1)), ScanGrad { trains }.into()),
    };
    let parameters = forward.types.iter().filter(|ty| trains && ty.rows != Rows::Tokens);
    parameters.fold(operands.all_of(forward), |operands, ty| operands.unit(ty.with_dtype(DType::F32))).to(op)
}

fn gradients(forward: &[Case]) -> Vec<Case> {
    let frozen = forward.iter().skip(2).step_by(3).map(|case| gradient_of(case, false));
    forward.iter().map(|case| gradient_of(case, true)).chain(frozen).collect()
}

pub fn convolve_grad(dtype: DType, scope: Scope) -> Vec<Case> {
    gradients(&convolve(dtype, scope))
}

pub fn scan_grad(dtype: DType, scope: Scope) -> Vec<Case> {
    gradients(&scan(dtype, scope))
}

/// Also of the gradient, whose later results are the parameters' sums.
pub fn convolve_noise(case: &Case, output: usize) -> Option<f64> {
    Some(FORMULA + TRANSCENDENTAL + if output > 0 { sum(case.tokens()) } else { 0.0 })
}

/// Each token's decay puts its own error on a state, and those add as a random walk too.
pub fn scan_noise(case: &Case, _: usize) -> Option<f64> {
    Some(TRANSCENDENTAL + 2.0 * sum(case.tokens()))
}

/// The states again, then their gradients, then a sum over the channels or the tokens.
pub fn scan_grad_noise(case: &Case, output: usize) -> Option<f64> {
    Some(2.0 * scan_noise(case, output)? + sum(case.tokens().max(case.types[0].cols)))
}
