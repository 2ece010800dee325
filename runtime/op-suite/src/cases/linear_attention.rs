//! Linear attention with and without the delta rule, over ragged records.

use ftc_ir::op::{LinearAttention, LinearAttentionGrad};
use ftc_ir::{DType, Rows};

use super::attention::positions;
use crate::case::{Case, Operands, per_token, share_of};
use crate::scope::{Scope, Sizes};
use crate::tolerance::{TRANSCENDENTAL, narrowing, sum};

/// `(records' lengths, key heads and value heads, their sizes)`.
pub type Shape = (&'static [usize], [usize; 2], [usize; 2]);

/// Records start just before, on and just after the ends of chunks.
const SHAPES: Sizes<Shape> = Sizes {
    quick: &[(&[3, 68], [1, 2], [40, 24])],
    more: &[
        (&[], [1, 1], [4, 4]),
        (&[1], [1, 1], [1, 1]),
        (&[1, 2, 9], [2, 2], [5, 3]),
        (&[32], [1, 1], [32, 8]),
        (&[31, 1, 1, 31, 33], [2, 4], [8, 33]),
        (&[66], [1, 1], [128, 128]),
        (&[2, 170], [1, 3], [16, 16]),
    ],
};

/// Some states fade within a token, and some outlast several chunks.
pub fn recurrence(
    dtype: DType,
    (records, [key_heads, value_heads], [key_size, value_size]): Shape,
    delta_rule: bool,
) -> Case {
    let (positions, keys, gates) =
        (positions(records), per_token(dtype, key_heads * key_size), per_token(dtype, value_heads));
    let (root, op) =
        ((key_size as f32).sqrt(), LinearAttention { key_heads, value_heads, key_size, value_size, delta_rule });
    // With no correction, a state holds some tens of tokens.
    let [for_q, for_k] = if delta_rule { [root, 1.4] } else { [0.3, 1.4 / root] };
    // Keys that are longer than the op expects would make the state grow.
    let operands = Operands::tokens(positions.len()).spread(keys, for_q);
    let operands = operands
        .floats(keys, |_, random| random.between(-for_k, for_k))
        .unit(per_token(dtype, value_heads * value_size));
    let operands =
        operands.floats(gates, |i, random| -random.between(-7.0, if i % 37 == 36 { 3.0 } else { -2.0 }).exp());
    let operands = operands.floats(gates, |_, random| random.between(0.0, 1.0)).indices(Rows::Tokens, &positions);
    operands.to(op)
}

pub fn forward(dtype: DType, scope: Scope) -> Vec<Case> {
    SHAPES.of(scope).flat_map(|shape| [true, false].map(|delta_rule| recurrence(dtype, shape, delta_rule))).collect()
}

pub fn gradient_of(forward: &Case) -> Case {
    let ftc_ir::op::Op::LinearAttention(op) = forward.op else { panic!("{forward} is not linear attention") };
    // The decay's gradient sums over the whole state, and over the tokens that it lasts for.
    let dy = forward.sequel().spread(forward.types[2], 0.3 * share_of(op.value_size));
    dy.result_of(forward, 1).all_of(forward).to(LinearAttentionGrad(op))
}

pub fn backward(dtype: DType, scope: Scope) -> Vec<Case> {
    forward(dtype, scope).iter().map(gradient_of).collect()
}

/// A result is at the end of a chain of four products, each of factors that may be rounded to the operands' type. Their
/// errors add as a random walk, and so do those of the tokens' decays.
pub fn noise(case: &Case, _: usize) -> Option<f64> {
    let operands = case.types[case.types.len() - 2].dtype;
    Some(2.0 * (narrowing(operands) + sum(LinearAttention::MAX_HEAD_SIZE)) + TRANSCENDENTAL + sum(case.tokens()))
}

/// The changes again, then their gradients.
pub fn gradient_noise(case: &Case, output: usize) -> Option<f64> {
    Some(2.0 * noise(case, output)?)
}
