//! Launches of `elementwise.cu` and `map.cu`.

use ftc_ir::formula::Formula;

use super::site::{Site, Sweep, Tensor, arguments};
use super::{Argument, Base, Family, Float, Step};

pub(super) fn zero(site: &Site) -> Step {
    let out = site.outputs[0];
    Sweep::flat(out).launch("zero", arguments![out.rows, out.cols as u64, out], site.bytes())
}

pub(super) fn cast(site: &Site) -> Step {
    let (x, out) = (site.inputs[0], site.outputs[0]);
    let entry = match out.float() {
        Float::F32 => "cast_to_f32",
        Float::Bf16 => "cast_to_bf16",
        Float::F16 => "cast_to_f16",
    };
    Sweep::flat(x).launch(entry, arguments![x.rows, x.cols as u64, x, out], site.bytes())
}

pub(super) fn map(site: &Site, formula: &Formula) -> Step {
    let out = site.outputs[0];
    let pointers = |tensors: &[Tensor]| Vec::from_iter(tensors.iter().copied().map(Argument::from));
    let bit = |(input, x): (usize, &Tensor)| u32::from(x.rows.room < out.rows.room) << input;
    let broadcast: u32 = site.inputs.iter().enumerate().map(bit).sum();
    let op = arguments![out.rows, out.cols as u64, pointers(&site.inputs), pointers(&site.outputs), broadcast];
    Sweep::flat(out).launch_in(Family::Map(formula.clone()), "map", arguments![op], site.bytes())
}

pub(super) fn not_finite(x: Tensor) -> Step {
    Sweep::flat(x).launch("not_finite", arguments![x.rows, x.cols as u64, x, Base::Output(0)], x.bytes())
}
