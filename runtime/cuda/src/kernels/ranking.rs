//! RRHF and DPO: one warp of `ranking.cu`.

use ftc_ir::op::Ranking;

use super::site::{Site, Sweep, Tensor, arguments};
use super::{Base, Float, Step};

/// A lane holds a response.
const WARP: usize = Ranking::MAX_RESPONSES;
const _: () = assert!(WARP == 32);

fn launch(site: &Site, op: Ranking, x: &[Tensor], totals: Option<Tensor>, slopes: Option<Tensor>) -> Step {
    let (is_dpo, factor, length_penalty) = match op {
        Ranking::Rrhf { weight, length_penalty } => (0usize, weight.0, length_penalty.0),
        Ranking::Dpo { beta } => (1, beta.0, 0.0),
    };
    let op = arguments![x[0].rows, is_dpo, factor, length_penalty, x[0], x[1], x[2], totals, slopes, Base::Scalars];
    Sweep { threads: WARP, ..Sweep::new(Float::F32, 1) }.launch("rank_responses", arguments![op], site.bytes())
}

pub(super) fn loss(site: &Site, op: Ranking) -> Step {
    launch(site, op, &site.inputs[1..], Some(site.outputs[0]), None)
}

pub(super) fn gradient(site: &Site, op: Ranking) -> Step {
    launch(site, op, &site.inputs, None, Some(site.outputs[0]))
}
