//! Normalization, and the gradients of weights that are one row. Microkernels see a row for each run of channels.

use ftc_ir::op::Norm;

use crate::view::{View, pieces};
use crate::workers::Workers;

pub unsafe fn norm(workers: &mut Workers, op: Norm, x: View, weight: View, bias: Option<View>, result: View) {
    let norm = workers.kernels.of(x.dtype).typed.norm;
    let [x, result] = [x, result].map(|view| view.in_rows_of(weight.cols));
    // SAFETY: the shapes are the op's, and these rows are this task's alone.
    workers.split_rows(x, &|rows| unsafe { norm(op, x.cut_rows(rows.clone()), weight, bias, result.cut_rows(rows)) });
}

pub unsafe fn norm_grad(workers: &mut Workers, op: Norm, [dy, x, weight]: [View; 3], addend: Option<View>, dx: View) {
    let grad = workers.kernels.of(x.dtype).typed.norm_grad;
    workers.split_rows(x.in_rows_of(weight.cols), &|rows| {
        let cut = |view: View| view.in_rows_of(weight.cols).cut_rows(rows.clone());
        // SAFETY: the shapes are the op's, and these rows are this task's alone.
        unsafe { grad(op, cut(dy), cut(x), weight, addend.map(cut), cut(dx)) }
    });
}

pub unsafe fn norm_weight_grad(workers: &mut Workers, op: Norm, dy: View, x: View, sum: View) {
    const ROWS: usize = 1024;
    let measure = workers.kernels.of(x.dtype).typed.statistics;
    let [dy, x] = [dy, x].map(|view| view.in_rows_of(sum.cols));
    let mut statistics = [[0.0; 2]; ROWS];
    for rows in pieces(0..x.rows, ROWS) {
        let (dy, x) = (dy.cut_rows(rows.clone()), x.cut_rows(rows));
        let slots = View::column_of(statistics.as_flattened_mut());
        // SAFETY: there are two slots for each row, which are one task's alone, and the rest is as the op has it.
        unsafe {
            workers.split_rows(x, &|rows| {
                for row in rows {
                    *slots.row::<f32>(2 * row).cast() = measure(op, x.cut_row(row)).map(|number| number as f32);
                }
            });
            add_column_sums(workers, dy, Some((x, &statistics)), sum);
        }
    }
}

/// Adds the rows of `dy` to `sum`, each times a row of a like matrix normalized by its statistics, if there is one.
pub unsafe fn add_column_sums(workers: &mut Workers, dy: View, factors: Option<(View, &[[f32; 2]])>, sum: View) {
    let add = workers.kernels.of(dy.dtype).typed.add_column_sums;
    workers.split_cols(dy, &|cols| {
        let cut = |view: View| view.cut_cols(cols.clone());
        // SAFETY: the sum is an f32 row, of which these columns are this task's alone.
        unsafe { add(cut(dy), factors.map(|(x, statistics)| (cut(x), statistics)), cut(sum)) }
    });
}
