//! Launches of `squares.cu` and `update.cu`.

use ftc_ir::op::{MomentFormat, Update};

use super::operands::{OpOperands, SWEEP_THREADS, Sweep, arguments};
use super::{Base, Family, Float, Step};

/// Threads stride over a long group, so that partial sums are few and Adam's corrections are derived seldom.
fn sweep(float: Float, len: usize) -> Sweep {
    const MAX_BLOCKS: usize = 4096;
    Sweep::new(float, Sweep::vectors(len, Float::F32.vector()).div_ceil(4 * SWEEP_THREADS).min(MAX_BLOCKS))
}

pub(super) fn square_sum(operands: &OpOperands) -> Vec<Step> {
    let x = operands.inputs[1];
    let sweep = sweep(Float::F32, x.cols);
    let (blocks, sum) = (sweep.blocks[0], operands.outputs[0]);
    vec![
        sweep.launch("square_sums", arguments![x.cols as u64, x, Base::Scratch], x.bytes()),
        Sweep::new(Float::F32, 1).launch(
            "add_squares",
            arguments![blocks, Base::Scratch, sum],
            blocks * size_of::<f64>(),
        ),
    ]
}

pub(super) fn update(operands: &OpOperands, op: Update) -> Step {
    let ((state, working), len) = (operands.outputs.split_at(op.states()), operands.outputs[0].cols);
    let ([first, second], working) = (op.optimizer.betas(), working.first().copied());
    let update = arguments![len as u64, state[0], state.get(2).copied(), state.get(3).copied(), state[1], working];
    let update = arguments![update, Base::Scalars, first, second, op.decay_end as u64, op.optimizer.scales_gradient()];
    let name = if op.moments == MomentFormat::EightBit { "update_8_bit" } else { op.optimizer.name() };
    let sweep = sweep(op.working.map_or(Float::F32, Float::of), len);
    sweep.launch_in(Family::Update(op.optimizer), name, arguments![update], operands.bytes())
}
