//! A formula over strips of elements. Each operation makes one pass over a strip, which stays in the nearest cache.

use std::mem::MaybeUninit;

use ftc_ir::formula::{Binary, Formula, Operation, Unary};

use crate::simd::{Element, Simd, for_vectors, math};
use crate::view::{View, pieces};

/// Long enough to hide the choice of an operation's loop.
const STRIP: usize = 256;
const ABREAST: usize = 4;

#[repr(align(64))]
struct Strips(MaybeUninit<[[f32; STRIP]; Formula::MAX_VALUES]>);

/// All the views have one shape, and the formula has passed its check.
#[inline(always)]
pub unsafe fn apply<S: Simd, E: Element>(formula: &Formula, inputs: &[View], outputs: &[View]) {
    let mut strips = Strips(MaybeUninit::uninit());
    let start = strips.0.as_mut_ptr().cast::<f32>();
    let strip = |value: usize| start.wrapping_add(value * STRIP);
    // SAFETY: the check bounds each value's number, and has each written before it is read. A strip is a whole number
    // of vectors, and only `count` elements of a view are touched.
    unsafe {
        for (value, operation) in formula.numbered() {
            if let Operation::Constant(constant) = operation {
                (0..STRIP).for_each(|at| strip(value).add(at).write(constant.0));
            }
        }
        for row in 0..outputs[0].rows {
            for cols in pieces(0..outputs[0].cols, STRIP) {
                for (value, input) in inputs.iter().enumerate() {
                    let (from, to) = (input.row::<E>(row).add(cols.start), strip(value));
                    for_vectors!(S, cols.len(), |at, count| S::read(from.add(at), count).store(to.add(at)));
                }
                for (value, operation) in formula.numbered() {
                    run::<S>(operation, start, strip(value), cols.len().div_ceil(S::LANES));
                }
                for (value, output) in formula.results.iter().zip(outputs) {
                    let (from, to) = (strip(*value), output.row::<E>(row).add(cols.start));
                    for_vectors!(S, cols.len(), |at, count| S::load(from.add(at)).write(to.add(at), count));
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn run<S: Simd>(operation: Operation, strips: *const f32, to: *mut f32, vectors: usize) {
    macro_rules! each {
        (|$($operand:ident),*| $result:expr) => {
            for vector in 0..vectors {
                // SAFETY: the caller vouches for that many vectors of each operand's strip, and of `to`.
                unsafe {
                    $(let $operand = S::load(strips.add($operand * STRIP + vector * S::LANES));)*
                    $result.store(to.add(vector * S::LANES));
                }
            }
        };
    }
    // The exponential is a chain too long to overlap with the next vector's, so several go in step.
    macro_rules! each_exp {
        (|$operand:ident| $exponent:expr, |$power:ident| $result:expr) => {
            for first in (0..vectors).step_by(ABREAST) {
                let mut exponents = [S::splat(0.0); ABREAST];
                for (vector, exponent) in (first..).zip(&mut exponents) {
                    let at = $operand * STRIP + vector.min(vectors - 1) * S::LANES;
                    // SAFETY: the caller vouches for that many vectors of the operand's strip.
                    let $operand = unsafe { S::load(strips.add(at)) };
                    *exponent = $exponent;
                }
                for (vector, $power) in (first..).zip(math::exps(exponents)) {
                    // SAFETY: a strip is a whole number of such groups.
                    unsafe { $result.store(to.add(vector * S::LANES)) };
                }
            }
        };
    }
    let one = S::splat(1.0);
    match operation {
        Operation::Constant(_) => {}
        Operation::Unary(function, x) => match function {
            Unary::Neg => each!(|x| x.xor(S::splat(-0.0))),
            Unary::Exp => each_exp!(|x| math::min(S::splat(89.0), x), |power| power),
            Unary::Log => each!(|x| math::log(x)),
            Unary::Sqrt => each!(|x| x.sqrt()),
            Unary::Sigmoid => each_exp!(|x| S::splat(0.0) - S::splat(-89.0).max(x), |power| one / (one + power)),
            Unary::Softplus => each!(|x| math::softplus(x)),
            Unary::NormalCdf => each!(|x| math::normal_cdf(x)),
            Unary::Relu => each!(|x| S::splat(0.0).max(x)),
            Unary::Step => each!(|x| math::step(x)),
            Unary::Detach => each!(|x| x),
        },
        Operation::Binary(function, a, b) => match function {
            Binary::Add => each!(|a, b| a + b),
            Binary::Sub => each!(|a, b| a - b),
            Binary::Mul => each!(|a, b| a * b),
            Binary::Div => each!(|a, b| a / b),
            Binary::Min => each!(|a, b| a.if_nan(a, math::min(a, b))),
        },
    }
}
