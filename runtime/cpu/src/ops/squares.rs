//! The gradient's norm.

use crate::view::{View, piece};
use crate::workers::Workers;

pub unsafe fn square_sum(workers: &mut Workers, x: View, sum: View) {
    const PARTS: usize = 256;
    // The parts depend on the length alone, so the total does not depend on the threads.
    let size = x.cols.div_ceil(PARTS).max(1).next_multiple_of(8192);
    let (dots, mut parts) = (workers.kernels.f32.typed.dots, [0.0; PARTS]);
    let squares = View::column_of(&mut parts);
    workers.run(x.cols.div_ceil(size), &|part, _| {
        let x = x.cut_cols(piece(x.cols, size, part));
        // SAFETY: the operand is an f32 row, and the part's square is this task's alone.
        unsafe { dots(x, x, squares.cut_row(part)) }
    });
    let total: f64 = parts.into_iter().map(f64::from).sum();
    // SAFETY: the sum is one f32.
    unsafe { *sum.row::<f32>(0) = (f64::from(*sum.row::<f32>(0)) + total) as f32 }
}
