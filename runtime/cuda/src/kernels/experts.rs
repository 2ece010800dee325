//! Launches of `experts.cu`.

use ftc_ir::op::{BalanceLoss, Choose};

use super::site::{SWEEP_THREADS, Site, Sweep, Tensor, arguments};
use super::{Base, Float, Step};

fn by_warps(x: Tensor) -> Sweep {
    Sweep::new(Float::F32, x.rows.room.div_ceil(SWEEP_THREADS / 32))
}

pub(super) fn choose(site: &Site, op: Choose) -> Step {
    let (x, [weights, choices, probabilities]) = (site.inputs[0], [0, 1, 2].map(Base::Output));
    let arguments = arguments![x.rows, x.cols, op.k, op.renormalize, x, weights, choices, probabilities];
    by_warps(x).launch("choose", arguments, site.bytes())
}

pub(super) fn choose_grad(site: &Site, op: Choose) -> Step {
    let ([dweights, choices, p], slopes, out) =
        ([0, 1, 2].map(Base::Input), site.inputs.get(3).copied(), site.outputs[0]);
    let arguments =
        arguments![out.rows, out.cols, op.k, op.renormalize, dweights, choices, p, slopes, out, Base::Scalars];
    by_warps(out).launch("choose_grad", arguments, site.bytes())
}

pub(super) fn sort(site: &Site, experts: usize) -> Step {
    let (choices, routes, spans) = (site.inputs[0], site.outputs[0], site.outputs[1]);
    let arguments = arguments![routes.rows, experts, choices, routes, spans, Base::Scalars];
    Sweep::new(Float::F32, experts).launch("sort_routes", arguments, site.bytes())
}

/// `entry` is `dispatch` or `combine`.
pub(super) fn move_rows(site: &Site, entry: &'static str, k: usize) -> Step {
    let (x, routes, weights, out) = (site.inputs[0], site.inputs[1], site.inputs.get(2).copied(), site.outputs[0]);
    let arguments = arguments![out.rows, out.cols, k, x, routes, weights, out, Base::Scalars];
    Sweep::by_rows(out).launch(entry, arguments, site.bytes())
}

pub(super) fn combine_weight_grad(site: &Site, k: usize) -> Step {
    let (dy, routed, routes) = (site.inputs[0], site.inputs[1], site.inputs[2]);
    let arguments = arguments![dy.rows, dy.cols, k, dy, routed, routes, site.outputs[0], Base::Scalars];
    Sweep::by_rows(dy).launch("combine_weight_grad", arguments, site.bytes())
}

pub(super) fn keys(site: &Site, k: usize) -> Step {
    let (keys, routes, out) = (site.inputs[0], site.inputs[1], site.outputs[0]);
    let sweep = Sweep::new(Float::F32, out.rows.room.div_ceil(SWEEP_THREADS));
    sweep.launch("routed_keys", arguments![out.rows, k, keys, routes, out, Base::Scalars], site.bytes())
}

pub(super) fn tally(site: &Site) -> Step {
    let (p, spans, tally) = (site.inputs[1], site.inputs[2], site.outputs[0]);
    Sweep::new(Float::F32, p.cols).launch("tally", arguments![p.rows, p.cols, p, spans, tally], site.bytes())
}

pub(super) fn balance_loss(site: &Site, op: BalanceLoss) -> Step {
    let (tally, loss, slopes) = (site.inputs[1], site.outputs[0], site.outputs[1]);
    let arguments = arguments![slopes.cols, op.k, op.weight.0, tally, loss, slopes, Base::Scalars];
    Sweep { threads: 32, ..Sweep::new(Float::F32, 1) }.launch("balance_loss", arguments, site.bytes())
}
