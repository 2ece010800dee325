//! Launches of `optimizer.cu`.

use ftc_ir::op::{AdamW, Update};

use super::head::add_total;
use super::operands::{OpOperands, Rows, SWEEP_THREADS, Sweep, arguments};
use super::{Base, Float, Step};

/// Threads stride over a long group, so that partial sums are few and Adam's corrections are derived seldom.
fn sweep(float: Float, len: usize) -> Sweep {
    const MAX_BLOCKS: usize = 4096;
    Sweep::new(float, Sweep::vectors(len, Float::F32.vector()).div_ceil(4 * SWEEP_THREADS).min(MAX_BLOCKS))
}

pub(super) fn square_sum(operands: &OpOperands) -> Vec<Step> {
    let x = operands.inputs[1];
    let sweep = sweep(Float::F32, x.cols);
    vec![
        sweep.launch("square_sums", arguments![x.cols as u64, x, Base::Scratch], x.bytes()),
        add_total(operands.outputs[0], Rows::fixed(sweep.blocks[0]), Base::Scratch.into(), None),
    ]
}

pub(super) fn update(operands: &OpOperands, op: Update) -> Step {
    let (state, len) = (&operands.outputs, operands.outputs[0].cols);
    let group = arguments![len as u64, state[0], state[1], state.get(op.states()).copied(), Base::Scalars];
    let sweep = sweep(op.working.map_or(Float::F32, Float::of), len);
    let Some(AdamW { beta1, beta2, eps, weight_decay, decay_end }) = op.adamw else {
        return sweep.launch("sgd", arguments![group], operands.bytes());
    };
    let (eps, decay) = (eps.0 as f32, weight_decay.0 as f32);
    let arguments = arguments![group, state[2], state[3], beta1.0, beta2.0, eps, decay, decay_end as u64];
    sweep.launch("adamw", arguments, operands.bytes())
}
