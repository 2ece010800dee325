//! Launches of `elementwise.cu` and `map.cu`.

use ftc_ir::formula::Formula;

use super::operands::{OpOperands, Sweep, Tensor, arguments};
use super::{Base, Family, Float, Step};

pub(super) fn zero(operands: &OpOperands) -> Step {
    let out = operands.outputs[0];
    Sweep::flat(out).launch("zero", arguments![out.rows, out.cols as u64, out], operands.bytes())
}

pub(super) fn cast(operands: &OpOperands) -> Step {
    let (x, out) = (operands.inputs[0], operands.outputs[0]);
    let entry = match out.float() {
        Float::F32 => "cast_to_f32",
        Float::Bf16 => "cast_to_bf16",
        Float::F16 => "cast_to_f16",
    };
    Sweep::flat(x).launch(entry, arguments![x.rows, x.cols as u64, x, out], operands.bytes())
}

pub(super) fn map(operands: &OpOperands, formula: &Formula) -> Step {
    let out = operands.outputs[0];
    let pointers = |tensors: &[Tensor]| Vec::from_iter(tensors.iter().map(|tensor| tensor.strided()));
    let bit = |(input, x): (usize, &Tensor)| u32::from(x.rows.room < out.rows.room) << input;
    let broadcast: u32 = operands.inputs.iter().enumerate().map(bit).sum();
    let needs_rows = broadcast != 0 || operands.inputs.iter().chain(&operands.outputs).any(|it| it.pitch != it.cols);
    let op = arguments![
        out.rows,
        out.cols as u64,
        pointers(&operands.inputs),
        pointers(&operands.outputs),
        broadcast,
        needs_rows
    ];
    Sweep::flat(out).launch_in(Family::Map(formula.clone()), "map", arguments![op], operands.bytes())
}

pub(super) fn not_finite(x: Tensor) -> Step {
    Sweep::flat(x).launch("not_finite", arguments![x.rows, x.cols as u64, x.strided(), Base::Output(0)], x.bytes())
}
