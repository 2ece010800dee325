//! Dealing out columns, and collecting them.

use ftc_ir::op::Split;

use crate::Matrix;

/// The part that each of `cols` columns goes to.
fn owners(op: &Split, cols: usize) -> Vec<usize> {
    let round = op.widths.iter().enumerate().flat_map(|(part, &width)| std::iter::repeat_n(part, width));
    round.cycle().take(cols).collect()
}

pub(crate) fn split(op: &Split, x: &Matrix) -> Vec<Matrix> {
    let owners = owners(op, x.cols());
    let part = |part: usize| {
        let own: Vec<usize> = (0..x.cols()).filter(|col| owners[*col] == part).collect();
        Matrix::from_fn(x.rows(), own.len(), |row, col| x[(row, own[col])])
    };
    (0..op.widths.len()).map(part).collect()
}

pub(crate) fn join(op: &Split, parts: &[Matrix]) -> Matrix {
    let owners = owners(op, parts.iter().map(Matrix::cols).sum());
    let (mut whole, mut taken) = (Matrix::zeros(parts[0].rows(), owners.len()), vec![0; parts.len()]);
    for (col, part) in owners.into_iter().enumerate() {
        (0..whole.rows()).for_each(|row| whole[(row, col)] = parts[part][(row, taken[part])]);
        taken[part] += 1;
    }
    whole
}
