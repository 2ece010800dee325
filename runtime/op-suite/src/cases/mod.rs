//! The cases of each row, for activations of one type. The quick sizes are aligned, as a model's are. The others are
//! empty, prime, or one past a vector, tile or cache block.
//!
//! Beside an op's cases stand its noise and its least bad index, where no common one fits.

pub mod attention;
pub mod cached;
pub mod columns;
pub mod elementwise;
pub mod experts;
pub mod formulas;
pub mod grouped;
pub mod head;
pub mod linear_attention;
pub mod lora;
pub mod mamba;
pub mod matmul;
pub mod optimizer;
pub mod ranking;
pub mod rows;
pub mod sample;

use ftc_ir::DType;
use ftc_ir::op::Op;

use crate::case::Case;

/// A case for an op whose GPU kernel is printed from its own formula, with the type that sets its tolerance. `dtype` is
/// that of the op's first result.
pub fn with_formula(op: &Op, dtype: DType) -> Option<(DType, Case)> {
    Some(match op {
        Op::Map(op) => (dtype, formulas::between(&op.0, dtype, [0.25, 1.0])),
        Op::Update(op) => (op.working.unwrap_or(dtype), optimizer::later_step(*op)),
        Op::RankLoss(op) => (dtype, ranking::case(dtype, op.0.clone(), true)),
        Op::RankLossGrad(op) => (dtype, ranking::case(dtype, op.0.clone(), false)),
        _ => return None,
    })
}
