//! Picking rows by index, and putting them back.

use ftc_ir::DType;
use ftc_ir::op::Embed;

use super::elementwise;
use crate::BadIndex;
use crate::indices::checked_indices;
use crate::view::{View, pieces};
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

pub unsafe fn embed_grad(workers: &mut Workers, op: Embed, dy: View, ids: View, sum: View) -> Result<(), BadIndex> {
    let (add_into, sum) = (workers.kernels.of(dy.dtype).typed.add_into, sum.cut_rows(op.first..sum.rows));
    // SAFETY: the ids are an operand.
    let ids = unsafe { checked_indices(ids, sum.rows)? };
    workers.split_cols(dy, &|cols| {
        for (row, &id) in ids.iter().enumerate().filter(|(_, id)| Some(**id) != op.padding) {
            let [from, to] = [dy.cut_row(row), sum.cut_row(id as usize)].map(|row| row.cut_cols(cols.clone()));
            // SAFETY: the sum is f32, and these columns of it are this task's alone.
            unsafe { add_into(from, to, None) }
        }
    });
    Ok(())
}

pub unsafe fn select_rows_grad(workers: &mut Workers, dy: View, rows: View, dx: View) -> Result<(), BadIndex> {
    const STRIP: usize = 1024;
    let table = workers.kernels.of(dy.dtype);
    // SAFETY: the rows are an operand, and `dx` is the result.
    let rows = unsafe {
        elementwise::zero(workers, dx);
        checked_indices(rows, dx.rows)?
    };
    workers.split_cols(dy, &|cols| {
        let mut floats = [0f32; STRIP];
        for cols in pieces(cols, STRIP) {
            let sum = View::dense(floats.as_mut_ptr().cast(), DType::F32, 1, cols.len());
            let mut from = (0..dy.rows).map(|row| dy.cut(row..row + 1, cols.clone()));
            for run in rows.chunk_by(u32::eq) {
                // SAFETY: all the views have one shape, and these columns of the result are this task's alone.
                unsafe {
                    for (number, row) in from.by_ref().take(run.len()).enumerate() {
                        (if number == 0 { table.typed.widen } else { table.typed.add_into })(row, sum, None);
                    }
                    (table.exact.narrow)(sum, dx.cut_row(run[0] as usize).cut_cols(cols.clone()), None);
                }
            }
        }
    });
    Ok(())
}
