//! Launches of `rrhf.cu` and `pair_loss.cu`, which each take one warp.

use ftc_ir::op::Ranking;

use super::site::{Site, Sweep, Tensor, arguments};
use super::{Base, Family, Float, Step};

/// A lane holds a response.
const WARP: usize = Ranking::MAX_RESPONSES;
const _: () = assert!(WARP == 32);

fn launch(site: &Site, op: &Ranking, x: &[Tensor], totals: Option<Tensor>, slopes: Option<Tensor>) -> Step {
    let records = arguments![x[0].rows, x[0], x[1], x[2], totals, slopes, Base::Scalars];
    let sweep = Sweep { threads: WARP, ..Sweep::new(Float::F32, 1) };
    match op {
        Ranking::Rrhf { weight, length_penalty } => {
            sweep.launch("rrhf", arguments![records, weight.0, length_penalty.0], site.bytes())
        }
        Ranking::Pair(formula) => {
            sweep.launch_in(Family::PairLoss(formula.clone()), "pair_loss", arguments![records], site.bytes())
        }
    }
}

pub(super) fn loss(site: &Site, op: &Ranking) -> Step {
    launch(site, op, &site.inputs[1..], Some(site.outputs[0]), None)
}

pub(super) fn gradient(site: &Site, op: &Ranking) -> Step {
    launch(site, op, &site.inputs, None, Some(site.outputs[0]))
}
