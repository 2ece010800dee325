//! Packing of dense operands into the panels that the microkernel streams.
//!
//! A product advances in *steps*. A step takes one 32-bit *word* from each row and column: an f32, or two bf16 values
//! that are neighbours in depth. Whatever a panel holds beyond its operand's edges is zero.

use std::ptr;

use ftc_ir::DType;

use crate::simd::math::transpose_quads;
use crate::simd::{Element, MAX_LANES, Simd, for_vectors};
use crate::view::{View, pieces};

/// The bytes of a row that are transposed at a time.
pub const QUAD: usize = 16;

/// Columns in panels two vectors wide. A panel holds all its steps, one after another.
#[derive(Clone, Copy)]
pub struct Panels {
    pub data: *mut f32,
    /// Words from one panel to the next.
    pub stride: usize,
}

impl Panels {
    /// Packing may write steps up to the next multiple of this.
    pub const STEP_UNIT: usize = QUAD / 2;

    /// The first step of the vector that starts at column `col`.
    #[inline(always)]
    pub fn column<S: Simd>(self, col: usize) -> *mut f32 {
        self.data.wrapping_add(col / (2 * S::LANES) * self.stride + col % (2 * S::LANES))
    }
}

/// The elements of depth in a step.
pub const fn step_depth<S: Simd>() -> usize {
    if S::PAIRED { 2 } else { 1 }
}

/// Packs a matrix whose depth runs down its columns.
#[inline(always)]
pub unsafe fn down<S: Simd, E: Element>(from: View, to: Panels) {
    // Several rows at a time: enough to repay finding a column, and few enough to stay in the first cache.
    for rows in pieces(0..from.rows, 8) {
        let first_step = rows.start / step_depth::<S>();
        // SAFETY: the rows that are read lie in `from`, and the panels have room for its steps and columns.
        unsafe {
            for_vectors!(S, from.cols, |at, count| {
                let source = from.row::<E>(rows.start).add(at);
                let target = to.column::<S>(at).add(first_step * 2 * S::LANES);
                if count == S::LANES && rows.len() == 8 {
                    down_vector::<S, E>(source, from.stride, 8, count, target);
                } else {
                    down_vector::<S, E>(source, from.stride, rows.len(), count, target);
                }
            });
        }
    }
}

#[inline(always)]
unsafe fn down_vector<S: Simd, E: Element>(from: *const E, stride: usize, rows: usize, count: usize, to: *mut f32) {
    for step in 0..rows.div_ceil(step_depth::<S>()) {
        let row = step * step_depth::<S>();
        // SAFETY: the caller vouches for `count` elements in each row, and for the steps.
        unsafe {
            let mut words = S::read(from.add(row * stride), count);
            if S::PAIRED {
                let high = if row + 1 < rows { S::read(from.add((row + 1) * stride), count) } else { S::splat(0.0) };
                words = words.shift_right(16).or(high);
            }
            words.store(to.add(step * 2 * S::LANES));
        }
    }
}

/// Reads 16 bytes from each of `LANES` rows. Vector `i` of the result has word `i` of every row.
#[inline(always)]
pub unsafe fn transposed_words<S: Simd>(from: *const u8, stride: usize) -> [S; 4] {
    let mut quads = [S::splat(0.0); 4];
    for (row, quad) in quads.iter_mut().enumerate() {
        // SAFETY: this reads rows `row`, `row + 4` and so on, all below `LANES`.
        *quad = unsafe { S::load_quads(from.add(row * stride), 4 * stride) };
    }
    transpose_quads(quads)
}

/// Copies a corner of at most [`QUAD`] bytes by [`MAX_LANES`] rows, and fills the rest with zeros.
#[inline(never)]
unsafe fn padded(corner: View) -> [[u8; QUAD]; MAX_LANES] {
    let mut padded = [[0; QUAD]; MAX_LANES];
    for (row, to) in padded.iter_mut().enumerate().take(corner.rows) {
        // SAFETY: the row lies in `corner`, and is no longer than `to`.
        unsafe {
            match corner.row_bytes() {
                QUAD => *to = *corner.address(row, 0).cast(),
                bytes => ptr::copy_nonoverlapping(corner.address(row, 0), to.as_mut_ptr(), bytes),
            }
        }
    }
    padded
}

/// Packs the transpose of a matrix whose depth runs along its rows.
#[inline(always)]
pub unsafe fn across<S: Simd, E: Element>(from: View, to: Panels) {
    let quad = QUAD / size_of::<E>();
    for row in (0..from.rows).step_by(S::LANES) {
        let rows = row..from.rows.min(row + S::LANES);
        let mut target = to.column::<S>(row);
        for col in (0..from.cols).step_by(quad) {
            // SAFETY: only whole blocks are read in place, and the panels have room up to a `STEP_UNIT` of steps.
            unsafe {
                let words = if rows.len() == S::LANES && col + quad <= from.cols {
                    transposed_words::<S>(from.row::<E>(row).add(col).cast(), from.stride * size_of::<E>())
                } else {
                    let corner = padded(from.cut(rows.clone(), col..from.cols.min(col + quad)));
                    transposed_words::<S>(corner.as_ptr().cast(), QUAD)
                };
                for word in words {
                    if E::DTYPE == DType::Bf16 && !S::PAIRED {
                        word.shift_left(16).store(target);
                        word.and(S::bits(0xffff_0000)).store(target.add(2 * S::LANES));
                        target = target.wrapping_add(4 * S::LANES);
                    } else if E::DTYPE == DType::F16 {
                        crate::simd::math::from_f16_bits(word).store(target);
                        crate::simd::math::from_f16_bits(word.shift_right(16)).store(target.add(2 * S::LANES));
                        target = target.wrapping_add(4 * S::LANES);
                    } else {
                        word.store(target);
                        target = target.wrapping_add(2 * S::LANES);
                    }
                }
            }
        }
    }
}
