//! The time of one op: a roofline of its arithmetic and the bytes that it moves.

use ftc_ir::op::Op;
use ftc_ir::plan::Rates;
use ftc_ir::{Extent, Type};

/// Attention's rate as a share of a plain product's, as the softmax comes between its products.
const ATTENTION: f64 = 0.7;

pub(crate) fn op_seconds(op: &Op, inputs: &[Type], results: &[Type], extent: Extent, rates: &Rates) -> f64 {
    let moved: f64 = inputs.iter().chain(results).map(|ty| ty.bytes(extent) as f64).sum();
    let share = if matches!(op, Op::Attention(_) | Op::AttentionGrad(_)) { ATTENTION } else { 1.0 };
    let (arithmetic, traffic) = (op.flops(inputs, extent) / rates.flops / share, moved / rates.memory);
    rates.launch + if rates.overlaps { arithmetic.max(traffic) } else { arithmetic + traffic }
}
