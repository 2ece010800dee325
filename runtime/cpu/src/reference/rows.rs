//! Picking rows by index, and its transpose.

use super::matrix::{Matrix, add_scaled};
use crate::BadIndex;

pub(super) fn check(indices: &[u32], rows: usize) -> Result<(), BadIndex> {
    if indices.iter().all(|&index| (index as usize) < rows) { Ok(()) } else { Err(BadIndex) }
}

pub(super) fn gather(table: &Matrix, indices: &[u32]) -> Result<Matrix, BadIndex> {
    check(indices, table.rows())?;
    Ok(Matrix::from_fn(indices.len(), table.cols(), |row, col| table[(indices[row] as usize, col)]))
}

/// Adds each row of `x` to the row of `sum` that its index names.
pub(super) fn scatter(mut sum: Matrix, x: &Matrix, indices: &[u32]) -> Result<Matrix, BadIndex> {
    check(indices, sum.rows())?;
    for (row, &index) in indices.iter().enumerate() {
        add_scaled(sum.row_mut(index as usize), 1.0, x.row(row));
    }
    Ok(sum)
}
