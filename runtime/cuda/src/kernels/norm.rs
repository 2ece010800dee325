//! Launches of `norm.cu`.

use ftc_ir::{DType, Extent, Type};

use super::site::{Site, Sweep, Tensor, arguments};
use super::{Address, Base, SCRATCH_BYTES, Step};

/// The first half of the scratch memory holds partial column sums, and the second each row's factor.
const HALF_SCRATCH: usize = SCRATCH_BYTES / 2;
const SCRATCH_FLOATS: usize = HALF_SCRATCH / size_of::<f32>();

pub(super) fn forward(site: &Site, eps: f32) -> Step {
    let (x, weight, out) = (site.inputs[0], site.inputs[1], site.outputs[0]);
    Sweep::by_rows(x).launch("rms_norm", arguments![x.rows, x.cols, eps, x, weight, out], site.bytes())
}

pub(super) fn input_grad(site: &Site, eps: f32) -> Step {
    let (dy, x, weight, addend) = (site.inputs[0], site.inputs[1], site.inputs[2], site.inputs.get(3).copied());
    let arguments = arguments![x.rows, x.cols, eps, dy, x, weight, addend, site.outputs[0]];
    Sweep::by_rows(x).launch("rms_norm_grad", arguments, site.bytes())
}

pub(super) fn weight_grad(site: &Site, eps: f32) -> Vec<Step> {
    let factors = Address::from(Base::Scratch).plus(HALF_SCRATCH);
    let mut steps = vec![];
    for first in (0..site.inputs[1].rows.room).step_by(SCRATCH_FLOATS) {
        let [dy, x] = [1, 2].map(|input| site.inputs[input].window(first, SCRATCH_FLOATS));
        steps.push(Sweep::by_rows(x).launch(
            "rms_norm_factors",
            arguments![x.rows, x.cols, eps, x, factors],
            x.bytes(),
        ));
        steps.extend(add_column_sums(site.outputs[0], dy, Some((x, factors))));
    }
    steps
}

pub(super) fn bias_grad(site: &Site) -> Vec<Step> {
    add_column_sums(site.outputs[0], site.inputs[1], None)
}

/// Many rows are summed in slices first, so that there are enough blocks.
fn add_column_sums(sum: Tensor, dy: Tensor, normalized: Option<(Tensor, Address)>) -> Vec<Step> {
    const THREADS: usize = 64;
    let launch = |dy: Tensor, normalized: Option<(Tensor, Address)>, start: Option<Tensor>, out: Tensor| {
        let (x, factors) = normalized.unzip();
        let blocks = [Sweep::vectors(dy.cols, dy.float().vector()).div_ceil(THREADS), out.rows.room];
        let bytes = dy.bytes() + x.map_or(0, Tensor::bytes) + out.bytes();
        let arguments = arguments![dy.rows, dy.cols, dy, x, factors, start, out];
        Sweep { float: dy.float(), blocks, threads: THREADS }.launch("column_sums", arguments, bytes)
    };
    let slices = (dy.rows.room / 16).min(dy.rows.room.isqrt()).min(SCRATCH_FLOATS / dy.cols.max(1));
    if slices < 2 {
        return vec![launch(dy, normalized, Some(sum), sum)];
    }
    let partial = Tensor::new(Base::Scratch, Type::matrix(DType::F32, slices, dy.cols), Extent::default());
    vec![launch(dy, normalized, None, partial), launch(partial, None, Some(sum), sum)]
}
