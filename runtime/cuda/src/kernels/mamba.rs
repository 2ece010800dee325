//! Launches of `convolve.cu` and `scan.cu`.

use ftc_ir::op::{Convolve, ConvolveGrad, Scan, ScanGrad};
use ftc_ir::{DType, Extent, Type};

use super::module::Constants;
use super::norm::add_column_sums;
use super::operands::{OpOperands, Rows, Sweep, Tensor, arguments, narrowed};
use super::{Argument, Base, Family, Launch, Module, Step, Work};

const CONVOLVE_THREADS: usize = 128;
/// The channels of a thread. More would not fit its registers.
const CONVOLVE_WIDTH: usize = 4;
const SCAN_THREADS: usize = 128;

pub(super) fn convolve_constants() -> Constants {
    vec![
        ("CONVOLVE_THREADS", CONVOLVE_THREADS),
        ("CONVOLVE_WIDTH", CONVOLVE_WIDTH),
        ("MAX_TAPS", Convolve::MAX_TAPS),
        ("RUN", ConvolveGrad::RUN),
    ]
}

pub(super) fn scan_constants() -> Constants {
    vec![("SCAN_THREADS", SCAN_THREADS), ("TILE", Scan::TILE), ("MAX_STATES", Scan::MAX_STATES)]
}

/// The grid, and `Convolution` in `convolve.cu`, given the forward op's operands.
pub(super) fn convolution(op: Convolve, operands: &[Tensor]) -> (Sweep, Vec<Argument>) {
    let (x, positions, weight, bias) = (operands[0], operands[1], operands[2], op.bias.then(|| operands[3]));
    let across = Sweep::vectors(x.cols, CONVOLVE_WIDTH).div_ceil(CONVOLVE_THREADS);
    let blocks = [x.rows.room.div_ceil(ConvolveGrad::RUN), across];
    let fields = arguments![x.rows, x.cols, weight.cols, op.silu, x, positions, weight, bias, Base::Scalars];
    (Sweep { float: x.float(), blocks, threads: CONVOLVE_THREADS }, fields)
}

pub(super) fn convolve(operands: &OpOperands, op: Convolve) -> Step {
    let (sweep, op) = convolution(op, &operands.inputs);
    sweep.launch("convolve", arguments![op, operands.outputs[0]], operands.bytes())
}

pub(super) fn convolve_grad(operands: &OpOperands, op: ConvolveGrad) -> Vec<Step> {
    let (sweep, op) = convolution(op.forward, &operands.inputs[1..]);
    let (runs, mut used) = (sweep.blocks[0], 0);
    let mut partial = |sum: &Tensor| {
        let mut shares =
            Tensor::new(Base::Workspace, Type::matrix(DType::F32, runs, sum.elements()), Extent::default());
        shares.address = shares.address.plus(used);
        used += shares.bytes();
        (Tensor { rows: Rows::fixed(1), cols: shares.cols, pitch: shares.cols, ..*sum }, shares)
    };
    let sums = [1, 2].map(|output| operands.outputs.get(output).map(&mut partial));
    let [weight, bias] = sums.map(|sum| sum.map(|(_, shares)| shares));
    let first = sweep.launch(
        "convolve_grad",
        arguments![op, operands.inputs[0], operands.outputs[0], weight, bias],
        operands.bytes(),
    );
    let totals = sums.into_iter().flatten().flat_map(|(sum, shares)| add_column_sums(sum, shares, None));
    [first].into_iter().chain(totals).collect()
}

fn launch(x: Tensor, entry: &'static str, blocks: usize, arguments: Vec<Argument>, bytes: usize) -> Step {
    Step::Kernel(Launch {
        module: Module { family: Family::Scan, float: x.float() },
        entry,
        grid: [if x.rows.room == 0 { 0 } else { narrowed(blocks) }, 1, 1],
        threads: narrowed(SCAN_THREADS),
        shared_bytes: 0,
        arguments,
        work: Work { flops: 0.0, bytes: bytes as f64 },
    })
}

/// `Scan` in `scan.cu`, given the forward op's operands.
pub(super) fn fields(operands: &[Tensor]) -> Vec<Argument> {
    let [x, dt, b, c, positions, a_log, d] = std::array::from_fn(|input| operands[input]);
    arguments![x.rows, x.cols, b.cols, x, dt, b, c, positions, a_log, d]
}

pub(super) fn scan(operands: &OpOperands) -> Step {
    let (y, checkpoints) = (operands.outputs[0], operands.outputs[1]);
    launch(
        y,
        "scan",
        y.cols.div_ceil(Scan::TILE),
        arguments![fields(&operands.inputs), y, checkpoints],
        operands.bytes(),
    )
}

pub(super) fn scan_grad(operands: &OpOperands) -> Vec<Step> {
    let ([dy, checkpoints], [dx, ddt, db, dc]) =
        ([0, 1].map(|i| operands.inputs[i]), [0, 1, 2, 3].map(|i| operands.outputs[i]));
    let [a_log_sum, d_sum] = [4, 5].map(|output| operands.outputs.get(output).copied());
    let (tokens, bands) = (dy.rows.room, dy.cols.div_ceil(Scan::TILE));
    let shares = tokens * bands * ScanGrad::SHARE * size_of::<f32>();
    let by_band =
        arguments![fields(&operands.inputs[2..]), dy, checkpoints, dx, ddt, Base::Workspace, a_log_sum, d_sum];
    let by_token = arguments![dy.rows, bands, db.cols, Base::Workspace, db, dc];
    vec![
        launch(dy, "scan_grad", bands, by_band, operands.bytes() + shares),
        launch(dy, "scan_totals", tokens.div_ceil(SCAN_THREADS / 32), by_token, shares),
    ]
}
