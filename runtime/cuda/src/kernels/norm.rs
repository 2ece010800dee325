//! Launches of `norm.cu`.

use ftc_ir::op::Norm;
use ftc_ir::{DType, Extent, Type};

use super::operands::{OpOperands, Rows, SWEEP_THREADS, Sweep, Tensor, arguments};
use super::{Address, Argument, Base, SCRATCH_BYTES, Step};

/// The first half of the scratch memory holds partial column sums, and the second each run's two statistics.
const HALF_SCRATCH: usize = SCRATCH_BYTES / 2;
const SCRATCH_FLOATS: usize = HALF_SCRATCH / size_of::<f32>();

/// The grid and the `Norm` of a kernel that takes `x` in runs of `cols`.
fn by_runs(op: Norm, x: Tensor, cols: usize) -> (Sweep, Vec<Argument>) {
    let runs = x.cols / cols;
    let threads = (32 * runs).min(SWEEP_THREADS);
    let by_warps = Sweep { float: x.float(), blocks: [x.rows.room, (32 * runs).div_ceil(threads)], threads };
    (
        if runs == 1 { Sweep::by_rows(x) } else { by_warps },
        arguments![x.rows, runs, cols, op.eps.0, op.offset(), op.centered],
    )
}

pub(super) fn forward(operands: &OpOperands, op: Norm) -> Step {
    let (x, weight, bias) = (operands.inputs[0], operands.inputs[1], operands.inputs.get(2).copied());
    let (sweep, op) = by_runs(op, x, weight.cols);
    sweep.launch(
        "norm_forward",
        arguments![op, x.strided(), weight, bias, operands.outputs[0].strided()],
        operands.bytes(),
    )
}

pub(super) fn input_grad(operands: &OpOperands, op: Norm) -> Step {
    let (dy, x, weight, addend) =
        (operands.inputs[0], operands.inputs[1], operands.inputs[2], operands.inputs.get(3).copied());
    let (sweep, op) = by_runs(op, x, weight.cols);
    let addend = addend.map_or_else(|| arguments![None::<Address>, 0u32].into(), Tensor::strided);
    sweep.launch(
        "norm_grad",
        arguments![op, dy.strided(), x.strided(), weight, addend, operands.outputs[0].strided()],
        operands.bytes(),
    )
}

pub(super) fn weight_grad(operands: &OpOperands, op: Norm) -> Vec<Step> {
    let (statistics, sum) = (Address::from(Base::Scratch).plus(HALF_SCRATCH), operands.outputs[0]);
    let rows = SCRATCH_FLOATS / 2 / (operands.inputs[1].cols / sum.cols);
    let mut steps = vec![];
    for first in (0..operands.inputs[1].rows.room).step_by(rows) {
        let [dy, x] = [1, 2].map(|input| operands.inputs[input].window(first, rows));
        let (sweep, op) = by_runs(op, x, sum.cols);
        steps.push(sweep.launch("norm_statistics", arguments![op, x, statistics], x.bytes()));
        steps.extend(add_column_sums(sum, dy, Some((x, statistics))));
    }
    steps
}

pub(super) fn accumulate(operands: &OpOperands) -> Vec<Step> {
    let (sum, dy) = (operands.outputs[0], operands.inputs[1]);
    if sum.rows.room == 1 {
        return add_column_sums(sum, dy, None);
    }
    // Matrices of one shape add as long rows, each short enough for a 32-bit width.
    let rows = ((1 << 30) / sum.cols).max(1);
    let flat = |x: Tensor| Tensor { rows: Rows::fixed(1), cols: x.elements(), pitch: x.elements(), ..x };
    let part = |first| add_column_sums(flat(sum.window(first, rows)), flat(dy.window(first, rows)), None);
    (0..sum.rows.room).step_by(rows).flat_map(part).collect()
}

/// Adds up the runs of `dy` that are as long as `sum`. Many are summed in slices first, so that there are enough blocks.
pub(super) fn add_column_sums(sum: Tensor, dy: Tensor, normalized: Option<(Tensor, Address)>) -> Vec<Step> {
    const THREADS: usize = 64;
    let launch = |dy: Tensor, normalized: Option<(Tensor, Address)>, start: Option<Tensor>, out: Tensor| {
        let ((x, statistics), runs) = (normalized.unzip(), dy.cols / sum.cols);
        let blocks = [Sweep::vectors(sum.cols, dy.float().vector()).div_ceil(THREADS), out.rows.room];
        let bytes = dy.bytes() + x.map_or(0, Tensor::bytes) + out.bytes();
        let arguments = arguments![dy.rows, runs, sum.cols, dy.pitch / runs, dy, x, statistics, start, out];
        Sweep { float: dy.float(), blocks, threads: THREADS }.launch("column_sums", arguments, bytes)
    };
    let runs = dy.elements() / sum.cols;
    let slices = (runs / 16).min(runs.isqrt()).min(SCRATCH_FLOATS / sum.cols);
    if slices < 2 {
        return vec![launch(dy, normalized, Some(sum), sum)];
    }
    let partial = Tensor::new(Base::Scratch, Type::matrix(DType::F32, slices, sum.cols), Extent::default());
    vec![launch(dy, normalized, None, partial), launch(partial, None, Some(sum), sum)]
}
