//! Picking rows by index, and its transpose.

use ftc_ir::op::Embed;

use crate::BadIndex;
use crate::matrix::{Matrix, add_scaled};

pub(crate) fn check(indices: &[u32], rows: usize) -> Result<(), BadIndex> {
    if indices.iter().all(|&index| (index as usize) < rows) { Ok(()) } else { Err(BadIndex) }
}

pub(crate) fn gather(table: &Matrix, indices: &[u32]) -> Result<Matrix, BadIndex> {
    check(indices, table.rows())?;
    Ok(Matrix::from_fn(indices.len(), table.cols(), |row, col| table[(indices[row] as usize, col)]))
}

/// Adds each row of `x` to the row of `sum` that its index names.
pub(crate) fn scatter(mut sum: Matrix, x: &Matrix, indices: &[u32]) -> Result<Matrix, BadIndex> {
    check(indices, sum.rows())?;
    for (row, &index) in indices.iter().enumerate() {
        add_scaled(sum.row_mut(index as usize), 1.0, x.row(row));
    }
    Ok(sum)
}

/// The rows that `ids` name.
pub(crate) fn of_ids(op: Embed, ids: &[u32]) -> Vec<u32> {
    ids.iter().map(|id| id.saturating_add(op.first as u32)).collect()
}

pub(crate) fn embedding_gradient(op: Embed, sum: Matrix, mut dy: Matrix, ids: &[u32]) -> Result<Matrix, BadIndex> {
    (0..ids.len()).filter(|row| Some(ids[*row]) == op.padding).for_each(|row| dy.row_mut(row).fill(0.0));
    scatter(sum, &dy, &of_ids(op, ids))
}
