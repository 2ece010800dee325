//! Dealing out columns, and collecting them.

use ftc_ir::op::Split;

use crate::Tensor;
use crate::view::View;
use crate::workers::Workers;

/// Shows `copy` each piece of `whole` with the same piece in its part.
fn pair_up(workers: &mut Workers, op: &Split, whole: View, parts: &[Tensor], copy: &(dyn Fn(View, View) + Sync)) {
    let whole = whole.in_rows_of(op.round());
    for ((first, width), part) in op.places().zip(parts) {
        let (place, part) = (whole.cut_cols(first..first + width), View::from(part).in_rows_of(width));
        workers.split_rows(part, &|rows| copy(place.cut_rows(rows.clone()), part.cut_rows(rows)));
    }
}

pub unsafe fn split(workers: &mut Workers, op: &Split, whole: View, parts: &[Tensor]) {
    // SAFETY: the two have one type and shape, and the piece is this task's alone.
    pair_up(workers, op, whole, parts, &|whole, part| unsafe { whole.copy_to(part) });
}

pub unsafe fn join(workers: &mut Workers, op: &Split, parts: &[Tensor], whole: View) {
    // SAFETY: the two have one type and shape, and the piece is this task's alone.
    pair_up(workers, op, whole, parts, &|whole, part| unsafe { part.copy_to(whole) });
}
