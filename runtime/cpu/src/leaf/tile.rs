//! The microkernel and the epilogue.

use super::Panels;
use crate::simd::{Element, Simd, for_vectors};
use crate::view::View;

/// The left operand, wherever its words lie. The microkernel broadcasts them one by one, so it needs no packing.
#[derive(Clone, Copy)]
pub struct Words {
    pub data: *const u32,
    pub row_stride: usize,
    pub step_stride: usize,
}

impl Words {
    /// The rows of a matrix of the packed type, which are whole words apart.
    pub fn of_rows(rows: View) -> Self {
        Self { data: rows.address(0, 0).cast(), row_stride: rows.stride * rows.dtype.size() / 4, step_stride: 1 }
    }
}

/// `sums = factor · lhs · rhs`, or `sums +=` that, for as many rows as a tile has.
pub struct Strip {
    pub lhs: Words,
    pub rhs: Panels,
    pub steps: usize,
    pub factor: f32,
    pub adds: bool,
    /// f32, with room for each row to end on a whole vector.
    pub sums: View,
}

/// The microkernels and their numbers of rows, tallest first.
pub const fn strips<S: Simd>() -> &'static [(usize, unsafe fn(&Strip))] {
    if S::TILE_ROWS == 12 {
        &[(12, strip::<S, 12>), (8, strip::<S, 8>), (4, strip::<S, 4>), (2, strip::<S, 2>), (1, strip::<S, 1>)]
    } else {
        &[(6, strip::<S, 6>), (4, strip::<S, 4>), (2, strip::<S, 2>), (1, strip::<S, 1>)]
    }
}

unsafe fn strip<S: Simd, const ROWS: usize>(strip: &Strip) {
    // SAFETY: the table that holds this is of a detected level, and the tiles cover the vectors of `sums` and no more.
    unsafe {
        S::enter(
            #[inline(always)]
            || {
                let mut col = 0;
                while col + S::LANES < strip.sums.cols {
                    tile::<S, ROWS, 2>(strip, col);
                    col += 2 * S::LANES;
                }
                if col < strip.sums.cols {
                    tile::<S, ROWS, 1>(strip, col);
                }
            },
        );
    }
}

/// Every element takes its steps in order from zero, so its bits do not depend on the tile that it falls in.
#[inline(always)]
unsafe fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(strip: &Strip, col: usize) {
    let Words { data: mut lhs, row_stride, step_stride } = strip.lhs;
    let mut rhs = strip.rhs.column::<S>(col);
    let mut tile = [[S::splat(0.0); VECTORS]; ROWS];
    // SAFETY: both operands have `steps` steps, `lhs` and `sums` have `ROWS` rows, and the vectors lie in the strip.
    unsafe {
        for _ in 0..strip.steps {
            let mut columns = [S::splat(0.0); VECTORS];
            for (vector, column) in columns.iter_mut().enumerate() {
                *column = S::load(rhs.add(vector * S::LANES));
            }
            for (row, sums) in tile.iter_mut().enumerate() {
                let word = S::bits(lhs.add(row * row_stride).read_unaligned());
                for (sum, column) in sums.iter_mut().zip(columns) {
                    *sum = column.dot(word, *sum);
                }
            }
            lhs = lhs.wrapping_add(step_stride);
            rhs = rhs.wrapping_add(2 * S::LANES);
        }
        let (factor, adds, target) = (S::splat(strip.factor), strip.adds, strip.sums);
        for (row, sums) in tile.iter().enumerate() {
            for (vector, &sum) in sums.iter().enumerate() {
                let target = target.row::<f32>(row).add(col + vector * S::LANES);
                sum.mul_add(factor, if adds { S::load(target) } else { S::splat(0.0) }).store(target);
            }
        }
    }
}

/// `to = start + bias + scale · sums`. `sums` and the row `bias` are f32; `start` may be `to` itself.
#[inline(always)]
pub unsafe fn finish<S: Simd, E: Element>(sums: View, scale: f32, bias: Option<View>, start: Option<View>, to: View) {
    for row in 0..to.rows {
        // SAFETY: every view has the columns of `to`, and all but the bias have its rows.
        unsafe {
            for_vectors!(S, to.cols, |at, count| {
                let mut result = S::read(sums.row::<f32>(row).add(at), count) * S::splat(scale);
                if let Some(bias) = bias {
                    result = result + S::read(bias.row::<f32>(0).add(at), count);
                }
                if let Some(start) = start {
                    result = result + S::read(start.row::<E>(row).add(at), count);
                }
                result.write(to.row::<E>(row).add(at), count);
            });
        }
    }
}
