//! Launches of `rrhf.cu` and `pair_loss.cu`, which each take one warp.

use ftc_ir::op::Ranking;

use super::operands::{OpOperands, Sweep, Tensor, arguments};
use super::{Base, Family, Float, Step};

/// A lane holds a response.
const WARP: usize = Ranking::MAX_RESPONSES;
const _: () = assert!(WARP == 32);

fn launch(operands: &OpOperands, op: &Ranking, x: &[Tensor], totals: Option<Tensor>, slopes: Option<Tensor>) -> Step {
    let records = arguments![x[0].rows, x[0], x[1], x[2], totals, slopes, Base::Scalars];
    let sweep = Sweep { threads: WARP, ..Sweep::new(Float::F32, 1) };
    match op {
        Ranking::Rrhf { weight, length_penalty } => {
            sweep.launch("rrhf", arguments![records, weight.0, length_penalty.0], operands.bytes())
        }
        Ranking::Pair(formula) => {
            sweep.launch_in(Family::PairLoss(formula.clone()), "pair_loss", arguments![records], operands.bytes())
        }
    }
}

pub(super) fn loss(operands: &OpOperands, op: &Ranking) -> Step {
    launch(operands, op, &operands.inputs[1..], Some(operands.outputs[0]), None)
}

pub(super) fn gradient(operands: &OpOperands, op: &Ranking) -> Step {
    launch(operands, op, &operands.inputs, None, Some(operands.outputs[0]))
}
