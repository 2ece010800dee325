//! The microkernel and the epilogue.

use std::ptr::NonNull;

use half::bf16;

use super::{Ahead, Panels};
use crate::simd::{Element, Simd, for_vectors};
use crate::view::View;

/// The left operand, wherever its words lie. The microkernel broadcasts them one by one, so it needs no packing.
#[derive(Clone, Copy)]
pub struct Words {
    pub data: *mut u32,
    pub row_stride: usize,
    pub step_stride: usize,
    /// Rows of bf16, each of whole vectors, and their stride, if they are yet to be widened into `data`.
    pub unwidened: Option<(NonNull<bf16>, usize)>,
}

impl Words {
    pub fn new(data: *mut u32, row_stride: usize, step_stride: usize) -> Self {
        Self { data, row_stride, step_stride, unwidened: None }
    }

    #[inline]
    pub fn skip_rows(self, rows: usize) -> Self {
        let skip = |(first, stride): (NonNull<bf16>, usize)| {
            Some((NonNull::new(first.as_ptr().wrapping_add(rows * stride))?, stride))
        };
        Self { data: self.data.wrapping_add(rows * self.row_stride), unwidened: self.unwidened.and_then(skip), ..self }
    }

    /// The rows of a matrix of the packed type, which are whole words apart.
    pub fn of_rows(rows: View) -> Self {
        Self::new(rows.address(0, 0).cast(), rows.stride * rows.dtype.size() / 4, 1)
    }
}

/// Where a product goes.
#[derive(Clone, Copy)]
pub struct Sums {
    /// f32, with room for each row to end on a whole vector.
    pub view: View,
    pub factor: f32,
    /// Whether the product adds to what is there.
    pub adds: bool,
}

/// A product with as many rows as a tile.
pub struct Strip {
    pub lhs: Words,
    pub rhs: Panels,
    pub steps: usize,
    pub sums: Sums,
}

/// A microkernel and its number of rows.
pub type Microkernel = (usize, unsafe fn(&Strip, &mut Ahead));

/// Tallest first.
pub const fn strips<S: Simd>() -> &'static [Microkernel] {
    if S::TILE_ROWS == 12 {
        &[(12, strip::<S, 12>), (8, strip::<S, 8>), (4, strip::<S, 4>), (2, strip::<S, 2>), (1, strip::<S, 1>)]
    } else {
        &[(6, strip::<S, 6>), (4, strip::<S, 4>), (2, strip::<S, 2>), (1, strip::<S, 1>)]
    }
}

unsafe fn strip<S: Simd, const ROWS: usize>(strip: &Strip, ahead: &mut Ahead) {
    // SAFETY: the table that holds this is of a detected ISA, and the tiles cover the vectors of `sums` and no more.
    unsafe {
        S::enter(
            #[inline(always)]
            || {
                let mut col = 0;
                while col + S::LANES < strip.sums.view.cols {
                    tile::<S, ROWS, 2>(strip, col, ahead);
                    col += 2 * S::LANES;
                }
                if col < strip.sums.view.cols {
                    tile::<S, ROWS, 1>(strip, col, ahead);
                }
            },
        );
    }
}

/// Hides a pointer's history from the optimizer, at no cost.
///
/// If it sees that a tile's rows advance together, it gives each an address of its own, and they spill; or it reaches
/// each row by adding to the last, in a chain that is slower than the arithmetic.
#[inline(always)]
fn opaque<T>(pointer: *mut T) -> *mut T {
    cfg_select! {
        any(target_arch = "x86_64", target_arch = "aarch64") => {
            let mut pointer = pointer;
            // SAFETY: there is no instruction.
            unsafe {
                std::arch::asm!("/* {0} */", inout(reg) pointer, options(pure, readonly, nostack, preserves_flags));
            }
            pointer
        }
        _ => pointer,
    }
}

/// The rows that are reached from one address. A taller tile has two, and uses the same offsets from both.
const HALF: usize = 6;

/// Sums in registers, and the next step of their operands.
struct Tile<S, const ROWS: usize, const VECTORS: usize> {
    sums: [[S; VECTORS]; ROWS],
    halves: [*mut u32; 2],
    rhs: *const f32,
}

impl<S: Simd, const ROWS: usize, const VECTORS: usize> Tile<S, ROWS, VECTORS> {
    #[inline(always)]
    unsafe fn step(&mut self, lhs: Words) {
        let mut columns = [S::splat(0.0); VECTORS];
        // SAFETY: the caller vouches that both operands have another step.
        unsafe {
            for (vector, column) in columns.iter_mut().enumerate() {
                *column = S::load(self.rhs.add(vector * S::LANES));
            }
            for (row, sums) in self.sums.iter_mut().enumerate() {
                let word = self.halves[row / HALF].add(row % HALF * lhs.row_stride);
                let word = S::bits(word.read_unaligned());
                for (sum, column) in sums.iter_mut().zip(columns) {
                    *sum = column.dot(word, *sum);
                }
            }
        }
        for half in &mut self.halves {
            *half = opaque(half.wrapping_add(lhs.step_stride));
        }
        self.rhs = self.rhs.wrapping_add(2 * S::LANES);
    }

    /// Widens all of `rows` into the left operand, a little ahead of the steps that it takes, and gives their number.
    ///
    /// One vector between two steps costs nothing. Several in a row hold up the arithmetic, as a pass of their own does.
    #[inline(always)]
    unsafe fn widen_and_step(&mut self, strip: &Strip, rows: *mut bf16, stride: usize, mut ahead: *mut Ahead) -> usize {
        let (lhs, lead) = (Words { step_stride: 1, ..strip.lhs }, 2 * S::LANES);
        // SAFETY: the caller vouches for `ROWS` rows of both, and for their steps, which are whole vectors.
        unsafe {
            for at in (0..lead.min(strip.steps)).step_by(S::LANES) {
                for row in 0..ROWS {
                    S::load_bf16(rows.add(row * stride + at).cast())
                        .store(lhs.data.add(row * lhs.row_stride + at).cast());
                }
            }
            for at in (lead..strip.steps).step_by(S::LANES) {
                ahead = opaque(ahead);
                (*ahead).fetch();
                let mut from = rows.add(at);
                // The optimizer would not unroll a loop that is this long.
                macro_rules! steps {
                    ($($step:literal)*) => {$(
                        if $step < ROWS {
                            let to = self.halves[0].add($step * lhs.row_stride).add(lead - $step);
                            S::load_bf16(from.cast()).store(to.cast());
                            from = opaque(from.wrapping_add(stride));
                        }
                        self.step(lhs);
                    )*};
                }
                steps!(0 1 2 3 4 5 6 7);
                _ = from;
            }
        }
        strip.steps.saturating_sub(lead)
    }
}

/// Whether a strip's first tile of two vectors can widen its left operand as it goes: a vector of each row in a period.
pub const fn widens<S: Simd>() -> bool {
    !S::PAIRED && S::LANES == 8 && Ahead::PERIOD == 2 * S::TILE_ROWS * S::LANES
}

/// Every element takes its steps in order from zero, so its bits do not depend on the tile that it falls in.
#[inline(always)]
unsafe fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(strip: &Strip, col: usize, ahead: &mut Ahead) {
    let (period, lhs) = (Ahead::PERIOD / (VECTORS * S::TILE_ROWS), strip.lhs);
    let mut ahead = std::ptr::from_mut(ahead);
    let mut tile = Tile {
        sums: [[S::splat(0.0); VECTORS]; ROWS],
        halves: [lhs.data, lhs.data.wrapping_add(HALF * lhs.row_stride)],
        rhs: strip.rhs.column::<S>(col),
    };
    // SAFETY: both operands have `steps` steps, `lhs` and `sums` have `ROWS` rows, and the vectors lie in the strip.
    unsafe {
        let unwidened = lhs.unwidened.filter(|_| widens::<S>() && VECTORS == 2 && col == 0);
        let done = match unwidened {
            Some((rows, stride)) => tile.widen_and_step(strip, rows.as_ptr(), stride, ahead),
            None => 0,
        };
        for _ in 0..(strip.steps - done) / period {
            // This keeps the queue's state in memory, and the registers for the tile.
            ahead = opaque(ahead);
            (*ahead).fetch();
            for _ in 0..period {
                tile.step(lhs);
            }
        }
        for _ in 0..strip.steps % period {
            tile.step(lhs);
        }
        let Sums { view, factor, adds } = strip.sums;
        for (row, sums) in tile.sums.iter().enumerate() {
            for (vector, &sum) in sums.iter().enumerate() {
                let target = view.row::<f32>(row).add(col + vector * S::LANES);
                sum.mul_add(S::splat(factor), if adds { S::load(target) } else { S::splat(0.0) }).store(target);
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
