//! Ops that work on an element or a row at a time.

use ftc_ir::op::{Accumulate, Cast, Dropout, Norm, NormGrad, NormWeightGrad};
use ftc_ir::{DType, Type};

use crate::case::{Case, Operands, per_token, share_of};
use crate::scope::{Scope, Sizes};
use crate::tolerance::sum;

/// `(tokens, columns)`. The last ones are enough to be split among threads.
const SHAPES: Sizes<(usize, usize)> = Sizes {
    quick: &[(71, 64)],
    more: &[
        (0, 8),
        (1, 1),
        (1, 37),
        (3, 7),
        (4, 64),
        (17, 33),
        (67, 20),
        (5, 4099),
        (1031, 67),
        (131, 1153),
        (37, 2056),
    ],
};

/// A case for each shape, from its blank operands and the type of an activation.
pub(super) fn shaped(dtype: DType, scope: Scope, case: impl Fn(Operands, Type) -> Case) -> Vec<Case> {
    SHAPES.of(scope).map(|(tokens, cols)| case(Operands::tokens(tokens), per_token(dtype, cols))).collect()
}

pub fn cast(from: DType, scope: Scope) -> Vec<Case> {
    // Ties to either side, their neighbours, a carry into the exponent, an overflow and the infinities.
    let edges =
        [0x3f80_8000, 0x3f81_8000, 0x3f80_8001, 0x3f81_7fff, 0xbfff_ffff, 0x7f7f_ffff, 0x7f80_0000, 0xff80_0000];
    // For f16: ties, the last finite value and the first overflow, and subnormals down to half of the least.
    let edges =
        [&edges[..], &[0x3f80_1000, 0x3f80_3000, 0x477f_efff, 0x477f_f000, 0x387f_e000, 0xb3c0_0000, 0x3300_0000]]
            .concat();
    let cases = crate::FLOATS.into_iter().filter(|to| *to == from || to.size() != from.size()).flat_map(|to| {
        let edges = Operands::tokens(0).floats(Type::vector(from, 43), |i, _| f32::from_bits(edges[i % edges.len()]));
        let ordinary = shaped(from, scope, |operands, x| operands.unit(x).to(Cast(to)));
        ordinary.into_iter().chain(scope.if_full(move || [edges.to(Cast(to))]))
    });
    cases.collect()
}

pub fn accumulate(dtype: DType, scope: Scope) -> Vec<Case> {
    let mut cases = shaped(dtype, scope, |operands, dy| {
        let deviation = share_of(operands.scalars.extent.tokens);
        operands.unit(Type::vector(DType::F32, dy.cols)).spread(dy, deviation).to(Accumulate)
    });
    for matrix in [Type::matrix(dtype, 3, 7), Type::matrix(dtype, 130, 72)] {
        cases.push(Operands::tokens(1).unit(matrix.with_dtype(DType::F32)).unit(matrix).to(Accumulate));
    }
    cases
}

pub fn dropout(dtype: DType, scope: Scope) -> Vec<Case> {
    let ops = [(0.0, 0), (0.1, 3), (0.9, 1)].map(|(rate, site)| Dropout { rate: rate.into(), site });
    ops.into_iter().flat_map(|op| shaped(dtype, scope, |operands, x| operands.unit(x).keys_if(true).to(op))).collect()
}

/// A case for each shape and kind of norm, from blank operands, the op, and the types of an activation and a weight.
fn norms(dtype: DType, scope: Scope, case: impl Fn(Operands, Norm, Type, Type) -> Case) -> Vec<Case> {
    // `(eps, centered, plus one, runs in a row)`. One eps is large enough to show where it is added.
    let kinds = [(1e-6, false, false, 1), (0.3, false, false, 3), (1e-2, true, false, 1), (1e-6, false, true, 2)];
    let cases = kinds.into_iter().flat_map(|(eps, centered, plus_one, runs)| {
        let op = Norm { eps: eps.into(), centered, plus_one };
        shaped(dtype, scope, |operands, x| {
            case(operands, op, per_token(dtype, runs * x.cols), Type::vector(dtype, x.cols))
        })
    });
    cases.collect()
}

/// An operand whose mean is not zero.
fn off_center(operands: Operands, x: Type) -> Operands {
    operands.floats(x, |_, random| 0.7 + 1.5 * random.bell())
}

pub fn norm(dtype: DType, scope: Scope) -> Vec<Case> {
    norms(dtype, scope, |operands, op, x, weight| {
        // Rows of every size, zero among them.
        let operands = operands.floats(x, |i, random| [1.0, 1e-3, 0.0, 1e4][i / x.cols % 4] * (0.5 + random.bell()));
        operands.unit(weight).unit_if(op.centered, weight).to(op)
    })
}

pub fn norm_grad(dtype: DType, scope: Scope) -> Vec<Case> {
    let cases = [false, true].into_iter().flat_map(|addend| {
        norms(dtype, scope, |operands, norm, x, weight| {
            off_center(operands.unit(x), x).unit(weight).unit_if(addend, x).to(NormGrad { norm, addend })
        })
    });
    cases.collect()
}

pub fn norm_weight_grad(dtype: DType, scope: Scope) -> Vec<Case> {
    norms(dtype, scope, |operands, op, x, weight| {
        let deviation = share_of(operands.scalars.extent.tokens * x.cols / weight.cols);
        off_center(operands.unit(weight.with_dtype(DType::F32)).spread(x, deviation), x).to(NormWeightGrad(op))
    })
}

pub fn norm_weight_grad_noise(case: &Case, _: usize) -> Option<f64> {
    Some(sum(case.inputs[1].cols()) + sum(case.tokens()))
}
