//! Picking rows by index, and putting them back.

use ftc_ir::op::Embed;

use super::elementwise;
use crate::BadIndex;
use crate::indices::checked_indices;
use crate::view::View;
use crate::workers::Workers;

pub unsafe fn gather(workers: &mut Workers, table: View, indices: View, result: View) -> Result<(), BadIndex> {
    // SAFETY: the indices are an operand.
    let indices = unsafe { checked_indices(indices, table.rows)? };
    workers.split_rows(result, &|rows| {
        for row in rows {
            // SAFETY: the two rows have one type and length, and the result's is this task's alone.
            unsafe { table.cut_row(indices[row] as usize).copy_to(result.cut_row(row)) }
        }
    });
    Ok(())
}

/// Visits the rows in order within each task, so an index may repeat. Rows whose index is `skipped` go nowhere.
unsafe fn scatter(
    workers: &mut Workers,
    x: View,
    indices: View,
    skipped: Option<u32>,
    to: View,
    put: &(dyn Fn(View, View) + Sync),
) -> Result<(), BadIndex> {
    // SAFETY: the indices are an operand.
    let indices = unsafe { checked_indices(indices, to.rows)? };
    workers.split_cols(x, &|cols| {
        for (row, &index) in indices.iter().enumerate().filter(|(_, index)| Some(**index) != skipped) {
            put(x.cut_row(row).cut_cols(cols.clone()), to.cut_row(index as usize).cut_cols(cols.clone()));
        }
    });
    Ok(())
}

pub unsafe fn embed_grad(workers: &mut Workers, op: Embed, dy: View, ids: View, sum: View) -> Result<(), BadIndex> {
    let add_into = workers.kernels.of(dy.dtype).typed.add_into;
    // SAFETY: the sum is f32, and `scatter` gives each task its own columns.
    unsafe {
        scatter(workers, dy, ids, op.padding, sum.cut_rows(op.first..sum.rows), &|from, to| add_into(from, to, None))
    }
}

pub unsafe fn select_rows_grad(workers: &mut Workers, dy: View, rows: View, dx: View) -> Result<(), BadIndex> {
    // SAFETY: the two have one type, and `scatter` gives each task its own columns.
    unsafe {
        elementwise::zero(workers, dx);
        scatter(workers, dy, rows, None, dx, &|from, to| from.copy_to(to))
    }
}
