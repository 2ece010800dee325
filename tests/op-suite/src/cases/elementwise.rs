//! Ops that work on an element or a row at a time.

use ftc_ir::op::{AddBias, BiasGrad, Cast, Dropout, Pointwise, RmsNorm, RmsNormGrad, RmsNormWeightGrad};
use ftc_ir::{DType, Type};

use crate::case::{Case, Operands, per_token, share_of};

/// `(tokens, columns)`. The last ones are enough to be split among threads.
const SHAPES: [(usize, usize); 11] =
    [(0, 8), (1, 1), (1, 37), (3, 7), (4, 64), (17, 33), (67, 20), (5, 4099), (1031, 67), (131, 1153), (37, 2056)];

/// A case for each shape, from its blank operands and the type of an activation.
fn shaped(dtype: DType, case: impl Fn(Operands, Type) -> Case) -> Vec<Case> {
    SHAPES.into_iter().map(|(tokens, cols)| case(Operands::tokens(tokens), per_token(dtype, cols))).collect()
}

pub fn cast(from: DType) -> Vec<Case> {
    // Ties to either side, their neighbours, a carry into the exponent, an overflow and the infinities.
    let edges =
        [0x3f80_8000, 0x3f81_8000, 0x3f80_8001, 0x3f81_7fff, 0xbfff_ffff, 0x7f7f_ffff, 0x7f80_0000, 0xff80_0000];
    // For f16: ties, the last finite value and the first overflow, and subnormals down to half of the least.
    let edges =
        [&edges[..], &[0x3f80_1000, 0x3f80_3000, 0x477f_efff, 0x477f_f000, 0x387f_e000, 0xb3c0_0000, 0x3300_0000]]
            .concat();
    let cases = crate::FLOATS.into_iter().filter(|to| *to == from || to.size() != from.size()).flat_map(|to| {
        let edges = Operands::tokens(0).floats(Type::vector(from, 43), |i, _| f32::from_bits(edges[i % edges.len()]));
        shaped(from, |operands, x| operands.unit(x).to(Cast(to))).into_iter().chain([edges.to(Cast(to))])
    });
    cases.collect()
}

pub fn pointwise(op: Pointwise, arity: usize) -> impl Fn(DType) -> Vec<Case> {
    // Around and far beyond where `exp` overflows. Each has a row to itself, so that it sets no other's tolerance.
    const EXTREMES: [f32; 11] = [0.0, 1e-20, 17.0, -17.0, 87.0, -87.0, 89.0, -89.0, 200.0, -200.0, -1e30];
    move |dtype| {
        let mut cases = shaped(dtype, |operands, x| (0..arity).fold(operands, |operands, _| operands.unit(x)).to(op));
        let (x, gate) = (per_token(dtype, 1), usize::from(matches!(op, Pointwise::SiluGrad | Pointwise::SwiGluGrad)));
        let least = if dtype == DType::F16 { -6e4 } else { f32::MIN };
        let extremes = (0..arity).fold(Operands::tokens(37), |operands, input| {
            if input == gate {
                operands.floats(x, |i, _| EXTREMES[i % EXTREMES.len()].max(least))
            } else {
                operands.unit(x)
            }
        });
        cases.push(extremes.to(op));
        cases
    }
}

pub fn add_bias(dtype: DType) -> Vec<Case> {
    shaped(dtype, |operands, x| operands.unit(x).unit(Type::vector(dtype, x.cols)).to(AddBias))
}

/// A running sum of the columns' width, and a gradient whose columns sum to about 1.
fn sum_and_gradient(operands: Operands, dy: Type) -> Operands {
    let deviation = share_of(operands.scalars.extent.tokens);
    operands.unit(Type::vector(DType::F32, dy.cols)).spread(dy, deviation)
}

pub fn bias_grad(dtype: DType) -> Vec<Case> {
    shaped(dtype, |operands, dy| sum_and_gradient(operands, dy).to(BiasGrad))
}

pub fn dropout(dtype: DType) -> Vec<Case> {
    let ops = [(0.0, 0), (0.1, 3), (0.9, 1)].map(|(rate, site)| Dropout { rate: rate.into(), site });
    ops.into_iter().flat_map(|op| shaped(dtype, |operands, x| operands.unit(x).keys_if(true).to(op))).collect()
}

/// The usual one, and one large enough to show where it is added.
const EPSILONS: [f32; 2] = [1e-6, 0.3];

pub fn rms_norm(dtype: DType) -> Vec<Case> {
    let cases = EPSILONS.into_iter().flat_map(|eps| {
        shaped(dtype, |operands, x| {
            // Rows of every size, zero among them.
            let operands = operands.floats(x, |i, random| [1.0, 1e-3, 0.0, 1e4][i / x.cols % 4] * random.bell());
            operands.unit(Type::vector(dtype, x.cols)).to(RmsNorm { eps: eps.into() })
        })
    });
    cases.collect()
}

pub fn rms_norm_grad(dtype: DType) -> Vec<Case> {
    let cases = EPSILONS.into_iter().flat_map(|eps| [(eps, false), (eps, true)]).flat_map(|(eps, addend)| {
        shaped(dtype, |operands, x| {
            let operands = operands.unit(x).spread(x, 1.5).unit(Type::vector(dtype, x.cols));
            operands.unit_if(addend, x).to(RmsNormGrad { eps: eps.into(), addend })
        })
    });
    cases.collect()
}

pub fn rms_norm_weight_grad(dtype: DType) -> Vec<Case> {
    let cases = EPSILONS.into_iter().flat_map(|eps| {
        shaped(dtype, |operands, x| {
            sum_and_gradient(operands, x).spread(x, 1.5).to(RmsNormWeightGrad { eps: eps.into() })
        })
    });
    cases.collect()
}
