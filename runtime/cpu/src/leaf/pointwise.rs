//! Functions of each element by itself.

use ftc_ir::op::{Activation, Pointwise};

use crate::simd::math::{exp, sigmoid};
use crate::simd::{Element, Simd, for_vectors};
use crate::view::View;

/// `silu(x)` and its derivative.
#[inline(always)]
pub fn silu<S: Simd>(x: S) -> (S, S) {
    let gate = sigmoid(x);
    let value = x * gate;
    (value, value.mul_add(S::splat(1.0) - gate, gate))
}

#[inline(always)]
fn relu<S: Simd>(x: S) -> (S, S) {
    // The bits of a positive number, less one, are below those of -0, less one.
    let step = x.wrapping_add(S::bits(u32::MAX)).if_below(S::bits(u32::MAX >> 1), S::splat(1.0), S::splat(0.0));
    (S::splat(0.0).max(x), x.if_nan(x, step))
}

/// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, which is off by under 10⁻⁷ and shares
/// its exponential with the density.
#[inline(always)]
fn gelu<S: Simd>(x: S) -> (S, S) {
    const SERIES: [f32; 5] = [0.530_702_7, -0.726_576, 0.710_706_9, -0.142_248_37, 0.127_414_8];
    const SLOPE: f32 = 0.327_591_1 * std::f32::consts::FRAC_1_SQRT_2;
    const PEAK: f32 = 0.398_942_3;

    let (one, sign) = (S::splat(1.0), x.and(S::splat(-0.0)));
    let (t, bell) = (one / x.xor(sign).mul_add(S::splat(SLOPE), one), exp(x * x * S::splat(-0.5)));
    let mut series = S::splat(0.0);
    for coefficient in SERIES {
        series = series.mul_add(t, S::splat(coefficient));
    }
    let tail = series * t * bell;
    let below = sign.if_below(S::bits(1), one - tail, tail);
    (x * below, (x * bell).mul_add(S::splat(PEAK), below))
}

#[inline(always)]
fn gelu_tanh<S: Simd>(x: S) -> (S, S) {
    let [linear, cubic] = Activation::GELU_TANH;
    // The gate is 0 or 1 long before this limit, which keeps an infinite slope from multiplying 0.
    let (square, limit) = (x * x, S::splat(256.0));
    let square = square.if_below(limit, square, limit);
    let inner = x * square.mul_add(S::splat(cubic), S::splat(linear));
    // The gate and its complement both come from the odds: `1 - gate` would lose digits that the slope magnifies.
    let (sign, one) = (inner.and(S::splat(-0.0)), S::splat(1.0));
    let odds = exp(inner.or(S::splat(-0.0)));
    let larger = one / (one + odds);
    let gate = sign.if_below(S::bits(1), larger, odds * larger);
    let slope = square.mul_add(S::splat(3.0 * cubic), S::splat(linear));
    (x * gate, (x * (odds * larger * larger)).mul_add(slope, gate))
}

/// All the views have one shape.
#[inline(always)]
pub unsafe fn apply<S: Simd, E: Element>(op: Pointwise, inputs: &[View], outputs: &[View]) {
    macro_rules! map {
        (|$($input:ident),*| $results:expr) => {{
            let &[$($input),*] = inputs else { unreachable!("a sound launch has the op's operands") };
            let (first, last) = (outputs[0], outputs[outputs.len() - 1]);
            for row in 0..first.rows {
                for_vectors!(S, first.cols, |at, count| {
                    // SAFETY: the vector lies in every view.
                    $(let $input = unsafe { S::read($input.row::<E>(row).add(at), count) };)*
                    for (result, output) in $results.into_iter().zip([first, last]) {
                        // SAFETY: as above.
                        unsafe { result.write(output.row::<E>(row).add(at), count) }
                    }
                });
            }
        }};
    }
    match op {
        Pointwise::Add => map!(|a, b| [a + b]),
        Pointwise::Mul => map!(|a, b| [a * b]),
        Pointwise::Scale(factor) => map!(|x| [x * S::splat(factor.0)]),
        Pointwise::Activate(Activation::Silu) => map!(|x| [silu(x).0]),
        Pointwise::ActivateGrad(Activation::Silu) => map!(|dy, x| [dy * silu(x).1]),
        Pointwise::Activate(Activation::Relu) => map!(|x| [relu(x).0]),
        Pointwise::ActivateGrad(Activation::Relu) => map!(|dy, x| [dy * relu(x).1]),
        Pointwise::Activate(Activation::Gelu) => map!(|x| [gelu(x).0]),
        Pointwise::ActivateGrad(Activation::Gelu) => map!(|dy, x| [dy * gelu(x).1]),
        Pointwise::Activate(Activation::GeluTanh) => map!(|x| [gelu_tanh(x).0]),
        Pointwise::ActivateGrad(Activation::GeluTanh) => map!(|dy, x| [dy * gelu_tanh(x).1]),
        Pointwise::SwiGlu => map!(|gate, up| [silu(gate).0 * up]),
        Pointwise::SwiGluGrad => map!(|dy, gate, up| {
            let (value, slope) = silu(gate);
            [dy * up * slope, dy * value]
        }),
    }
}
