//! RMS normalization, and the gradients of weights that are one row.

use crate::leaf::inverse_rms;
use crate::team::Team;
use crate::view::{View, pieces};

pub unsafe fn rms_norm(team: &mut Team, eps: f32, x: View, weight: View, result: View) {
    let norm = team.kernels.of(x.dtype).typed.rms_norm;
    // SAFETY: the shapes are the op's, and these rows are this task's alone.
    team.split_rows(x, &|rows| unsafe { norm(x.cut_rows(rows.clone()), weight, eps, result.cut_rows(rows)) });
}

pub unsafe fn rms_norm_grad(team: &mut Team, eps: f32, [dy, x, weight]: [View; 3], addend: Option<View>, dx: View) {
    let grad = team.kernels.of(x.dtype).typed.rms_norm_grad;
    team.split_rows(x, &|rows| {
        let cut = |view: View| view.cut_rows(rows.clone());
        // SAFETY: the shapes are the op's, and these rows are this task's alone.
        unsafe { grad(cut(dy), cut(x), weight, eps, addend.map(cut), cut(dx)) }
    });
}

pub unsafe fn rms_norm_weight_grad(team: &mut Team, eps: f32, dy: View, x: View, sum: View) {
    let dots = team.kernels.of(x.dtype).typed.dots;
    let mut factors = [0.0; 1024];
    for rows in pieces(0..x.rows, factors.len()) {
        let (dy, x, factors) = (dy.cut_rows(rows.clone()), x.cut_rows(rows.clone()), &mut factors[..rows.len()]);
        let squares = View::column_of(factors);
        // SAFETY: there is a square for each row, which is one task's alone.
        team.split_rows(x, &|rows| unsafe {
            dots(x.cut_rows(rows.clone()), x.cut_rows(rows.clone()), squares.cut_rows(rows))
        });
        factors.iter_mut().for_each(|factor| *factor = inverse_rms(f64::from(*factor), x.cols, eps) as f32);
        // SAFETY: the shapes are the op's.
        unsafe { add_column_sums(team, dy, Some((x, factors)), sum) }
    }
}

/// Adds the rows of `dy` to `sum`, each times a row of a like matrix and a number, if there are `factors`.
pub unsafe fn add_column_sums(team: &mut Team, dy: View, factors: Option<(View, &[f32])>, sum: View) {
    let add = team.kernels.of(dy.dtype).typed.add_column_sums;
    team.split_cols(dy, &|cols| {
        let cut = |view: View| view.cut_cols(cols.clone());
        // SAFETY: the sum is an f32 row, of which these columns are this task's alone.
        unsafe { add(cut(dy), factors.map(|(x, numbers)| (cut(x), numbers)), cut(sum)) }
    });
}
