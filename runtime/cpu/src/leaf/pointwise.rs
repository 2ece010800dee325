//! Functions of each element by itself.

use ftc_ir::op::Pointwise;

use crate::simd::math::sigmoid;
use crate::simd::{Element, Simd, for_vectors};
use crate::view::View;

/// `silu(x)` and its derivative.
#[inline(always)]
fn silu<S: Simd>(x: S) -> (S, S) {
    let gate = sigmoid(x);
    let value = x * gate;
    (value, value.mul_add(S::splat(1.0) - gate, gate))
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
        Pointwise::Silu => map!(|x| [silu(x).0]),
        Pointwise::SiluGrad => map!(|dy, x| [dy * silu(x).1]),
        Pointwise::SwiGlu => map!(|gate, up| [silu(gate).0 * up]),
        Pointwise::SwiGluGrad => map!(|dy, gate, up| {
            let (value, slope) = silu(gate);
            [dy * up * slope, dy * value]
        }),
    }
}
