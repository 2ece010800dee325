//! Ops whose every result depends on the operands at its own place.

use std::array;

use ftc_ir::DType;
use ftc_ir::formula::Formula;
use ftc_ir::op::{Dropout, Rope};

use crate::indices::checked_indices;
use crate::microkernels::{Coded, Mask};
use crate::view::View;
use crate::workers::Workers;
use crate::{BadIndex, Tensor};

pub unsafe fn zero(workers: &mut Workers, result: View) {
    let result = result.flat();
    // SAFETY: the result is valid, and these columns are this task's alone.
    workers.split_cols(result, &|cols| unsafe { result.cut_cols(cols).clear() });
}

pub unsafe fn cast(workers: &mut Workers, x: View, result: View) {
    let (kernels, x, result) = (workers.kernels, x.flat(), result.flat());
    workers.split_cols(x, &|cols| {
        let (from, to) = (x.cut_cols(cols.clone()), result.cut_cols(cols));
        // SAFETY: the two have one shape, and these columns are this task's alone.
        unsafe {
            match from.dtype {
                dtype if dtype == to.dtype => from.copy_to(to),
                DType::F32 => (kernels.of(to.dtype).exact.narrow)(from, to, None),
                dtype => (kernels.of(dtype).typed.widen)(from, to, None),
            }
        }
    });
}

pub unsafe fn dequantize(workers: &mut Workers, weight: Coded, result: View) {
    let decode = workers.kernels.of(result.dtype).exact.decode;
    for index in 0..weight.shape.matrices {
        let (weight, result) = (weight.matrix(index), result.unstack(index, weight.shape.matrices).flat());
        // SAFETY: the result has the weight's elements, and these are this task's alone.
        workers.split_cols(result, &|cols| unsafe { decode(&weight, cols.start, result.cut_cols(cols)) });
    }
}

pub unsafe fn map(workers: &mut Workers, formula: &Formula, inputs: &[Tensor], outputs: &[Tensor]) {
    let (apply, first) = (workers.kernels.of(outputs[0].dtype).typed.map, View::from(&outputs[0]));
    let views = |tensors: &[Tensor]| -> [View; Formula::MAX_OPERANDS] {
        array::from_fn(|at| tensors.get(at).map_or(first, View::from))
    };
    let (operands, results) = (views(inputs), views(outputs));
    let run = |part: &dyn Fn(View) -> View| {
        // SAFETY: all the parts have one type and shape, and those of the results are this task's alone.
        unsafe { apply(formula, &operands.map(part)[..formula.inputs], &results.map(part)[..formula.results.len()]) }
    };
    if inputs.iter().all(|input| input.rows == first.rows) {
        workers.split_cols(first.flat(), &|cols| run(&|view| view.flat().cut_cols(cols.clone())));
    } else {
        let whole = |view: View| if view.rows == first.rows { view } else { view.repeated(first.rows) };
        workers.split_rows(first, &|rows| run(&|view| whole(view).cut_rows(rows.clone())));
    }
}

pub unsafe fn dropout(workers: &mut Workers, op: Dropout, block: u32, x: View, keys: View, result: View) {
    let (apply, mask) =
        (workers.kernels.of(x.dtype).typed.mask, Mask { scale: op.scale(), ..Mask::unscaled(op, block, keys) });
    workers.split_rows(x, &|rows| {
        // SAFETY: the two have one type and a key for each row, and these rows are this task's alone.
        unsafe { apply(x.cut_rows(rows.clone()), result.cut_rows(rows.clone()), Some(&mask.cut(rows, 0))) }
    });
}

pub unsafe fn rope(
    workers: &mut Workers,
    op: Rope,
    [x, angles, positions]: [View; 3],
    result: View,
) -> Result<(), BadIndex> {
    // SAFETY: the positions are an operand.
    let positions = unsafe { checked_indices(positions, angles.rows)? };
    let rotate = workers.kernels.of(x.dtype).typed.rope;
    workers.split_rows(x, &|rows| {
        // SAFETY: the positions are checked, and these rows are this task's alone.
        unsafe { rotate(op, x.cut_rows(rows.clone()), angles, &positions[rows.clone()], result.cut_rows(rows)) }
    });
    Ok(())
}
