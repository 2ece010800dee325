//! Launches of `experts.cu`.

use ftc_ir::op::{BalanceLoss, RouterTopK};

use super::operands::{OpOperands, SWEEP_THREADS, Sweep, Tensor, arguments};
use super::{Argument, Base, Float, Step};

fn by_warps(x: Tensor) -> Sweep {
    Sweep::new(Float::F32, x.rows.room.div_ceil(SWEEP_THREADS / 32))
}

/// `Router` in `experts.cu`. `x` has the logits' shape, and `gains` is the number of that operand.
fn router(operands: &OpOperands, op: RouterTopK, x: Tensor, gains: usize) -> Argument {
    let gains = op.scoring.has_gains().then(|| operands.inputs[gains]);
    arguments![x.rows, x.cols, op.k, op.renormalize, op.scoring.is_sigmoid(), op.scoring.eps(), gains].into()
}

pub(super) fn router_top_k(operands: &OpOperands, op: RouterTopK) -> Step {
    let (x, [weights, choices, probabilities]) = (operands.inputs[0], [0, 1, 2].map(Base::Output));
    let biases = op.scoring.is_sigmoid().then(|| operands.inputs[1]);
    let (groups, kept) = op.groups.map_or((1, 1), |groups| (groups.count, groups.kept));
    let arguments = arguments![router(operands, op, x, 1), groups, kept, x, biases, weights, choices, probabilities];
    by_warps(x).launch("router_top_k", arguments, operands.bytes())
}

pub(super) fn router_top_k_grad(operands: &OpOperands, op: RouterTopK) -> Step {
    let ([dweights, choices, p], out) = ([0, 1, 2].map(Base::Input), operands.outputs[0]);
    let (stats_grad, dgains) =
        (operands.inputs.last().copied().filter(|_| op.balanced), operands.outputs.get(1).copied());
    let arguments =
        arguments![router(operands, op, out, 3), dweights, choices, p, stats_grad, out, dgains, Base::Scalars];
    by_warps(out).launch("router_top_k_grad", arguments, operands.bytes())
}

pub(super) fn sort(operands: &OpOperands, experts: usize) -> Step {
    let (choices, routes, spans) = (operands.inputs[0], operands.outputs[0], operands.outputs[1]);
    let arguments = arguments![routes.rows, experts, choices, routes, spans, Base::Scalars];
    Sweep::new(Float::F32, experts).launch("sort_routes", arguments, operands.bytes())
}

/// `entry` is `dispatch` or `combine`.
pub(super) fn move_rows(operands: &OpOperands, entry: &'static str, k: usize) -> Step {
    let (x, routes, weights, out) =
        (operands.inputs[0], operands.inputs[1], operands.inputs.get(2).copied(), operands.outputs[0]);
    let arguments = arguments![out.rows, out.cols, k, x, routes, weights, out, Base::Scalars];
    Sweep::by_rows(out).launch(entry, arguments, operands.bytes())
}

pub(super) fn combine_weight_grad(operands: &OpOperands, k: usize) -> Step {
    let (dy, routed, routes) = (operands.inputs[0], operands.inputs[1], operands.inputs[2]);
    let arguments = arguments![dy.rows, dy.cols, k, dy, routed, routes, operands.outputs[0], Base::Scalars];
    Sweep::by_rows(dy).launch("combine_weight_grad", arguments, operands.bytes())
}

pub(super) fn keys(operands: &OpOperands, k: usize) -> Step {
    let (keys, routes, out) = (operands.inputs[0], operands.inputs[1], operands.outputs[0]);
    let sweep = Sweep::new(Float::F32, out.rows.room.div_ceil(SWEEP_THREADS));
    sweep.launch("routed_keys", arguments![out.rows, k, keys, routes, out, Base::Scalars], operands.bytes())
}

pub(super) fn router_stats(operands: &OpOperands) -> Step {
    let (p, spans, router_stats) = (operands.inputs[1], operands.inputs[2], operands.outputs[0]);
    Sweep::new(Float::F32, p.cols).launch(
        "router_stats",
        arguments![p.rows, p.cols, p, spans, router_stats],
        operands.bytes(),
    )
}

pub(super) fn balance_loss(operands: &OpOperands, op: BalanceLoss) -> Step {
    let (router_stats, loss, stats_grad) = (operands.inputs[1], operands.outputs[0], operands.outputs[1]);
    let arguments = arguments![stats_grad.cols, op.k, op.weight.0, router_stats, loss, stats_grad, Base::Scalars];
    Sweep { threads: 32, ..Sweep::new(Float::F32, 1) }.launch("balance_loss", arguments, operands.bytes())
}
