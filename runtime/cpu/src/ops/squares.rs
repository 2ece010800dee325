//! The gradient's norm.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::view::{View, piece};
use crate::workers::Workers;

pub unsafe fn square_sum(workers: &mut Workers, x: View, sum: View) {
    const PARTS: usize = 256;
    // The parts depend on the length alone, so the total does not depend on the threads.
    let size = x.cols.div_ceil(PARTS).max(1).next_multiple_of(8192);
    let (squares, parts) = (workers.kernels.optimizer.squares, [const { AtomicU64::new(0) }; PARTS]);
    workers.run(x.cols.div_ceil(size), &|part, _| {
        // SAFETY: the operand is an f32 row.
        parts[part].store(unsafe { squares(x.cut_cols(piece(x.cols, size, part))) }.to_bits(), Ordering::Relaxed);
    });
    // SAFETY: the sum is two f32.
    let sum = unsafe { &mut *sum.row::<f32>(0).cast::<[f32; 2]>() };
    let total: f64 = sum.map(f64::from).into_iter().chain(parts.map(|part| f64::from_bits(part.into_inner()))).sum();
    *sum = [total as f32, (total - f64::from(total as f32)) as f32];
}
