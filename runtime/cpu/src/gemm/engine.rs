//! Packing and multiplying, for blocks that fit a cache. Matrix products and attention are both built on these.
//!
//! Each method needs its views valid, and what it writes to be this thread's alone.

use std::ops::Range;
use std::ptr::NonNull;

use ftc_ir::DType;

use crate::microkernels::{Ahead, Coded, KernelTable, Mask, Panels, Strip, Sums, Words};
use crate::simd::MAX_LANES;
use crate::view::{CACHE_LINE, View, pieces};
use crate::workers::Scratch;

/// Columns and depth are cut at multiples of this: whole panels, whole steps and whole runs of codes on every ISA.
pub const UNIT: usize = 2 * MAX_LANES;

/// The rows of the tallest tile on any ISA.
pub const MAX_TILE_ROWS: usize = 12;

/// The direction in which a matrix holds the depth of a product.
#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    AlongRows,
    DownColumns,
}

impl Depth {
    /// The rows and columns of a matrix that hold some depth of some rows, or columns, of a result.
    pub fn locate(self, outer: Range<usize>, depth: Range<usize>) -> (Range<usize>, Range<usize>) {
        match self {
            Self::AlongRows => (outer, depth),
            Self::DownColumns => (depth, outer),
        }
    }
}

impl KernelTable {
    pub fn panel_width(&self) -> usize {
        2 * self.lanes
    }

    pub fn steps(&self, depth: usize) -> usize {
        if self.packed == DType::Bf16 { depth.div_ceil(2) } else { depth }
    }

    /// Rounds up to whole panels, whose width is a power of two.
    pub fn whole_panels(&self, cols: usize) -> usize {
        (cols + self.panel_width() - 1) & !(self.panel_width() - 1)
    }

    pub fn panel_bytes(&self, cols: usize, depth: usize) -> usize {
        self.whole_panels(cols) * self.steps(depth).next_multiple_of(Panels::STEP_UNIT) * 4
    }

    pub fn panels(&self, scratch: &mut Scratch, cols: usize, depth: usize) -> Panels {
        let data = scratch.bytes(self.panel_bytes(cols, depth)).cast();
        Panels { data, stride: self.panel_bytes(1, depth) / 4 }
    }

    /// The panels from a column and a depth on, which are whole panels and whole steps.
    pub fn skip(&self, panels: Panels, cols: usize, depth: usize) -> Panels {
        let words = (cols >> self.panel_width().ilog2()) * panels.stride + self.steps(depth) * self.panel_width();
        Panels { data: panels.data.wrapping_add(words), ..panels }
    }

    /// Packs a right operand.
    pub unsafe fn pack(&self, from: View, depth: Depth, to: Panels) {
        // SAFETY: the caller made the panels for this much depth and this many columns.
        unsafe {
            match depth {
                Depth::AlongRows => (self.typed.pack_across)(from, to),
                Depth::DownColumns => (self.typed.pack_down)(from, to),
            }
        }
    }

    /// Packs a rectangle that `produce` makes, a few rows at a time, in `staging`.
    pub unsafe fn pack_staged(
        &self,
        staging: View,
        rows: usize,
        depth: Depth,
        to: Panels,
        produce: impl Fn(usize, View),
    ) {
        for rows in pieces(0..rows, UNIT) {
            let staged = staging.cut_rows(0..rows.len());
            produce(rows.start, staged);
            let to = match depth {
                Depth::AlongRows => self.skip(to, rows.start, 0),
                Depth::DownColumns => self.skip(to, 0, rows.start),
            };
            // SAFETY: the staged rows are a part of what the caller made the panels for.
            unsafe { self.pack(staged, depth, to) }
        }
    }

    /// Packs a rectangle of a 4-bit right operand, cut at multiples of [`UNIT`].
    pub unsafe fn decode(
        &self,
        weight: &Coded,
        (rows, cols): (Range<usize>, Range<usize>),
        depth: Depth,
        staging: View,
        to: Panels,
    ) {
        // SAFETY: the rectangle lies in the weight, and the caller made the panels for it.
        unsafe {
            match depth {
                Depth::AlongRows if weight.is_aligned() => (self.typed.decode_across)(weight, rows, cols, to),
                Depth::DownColumns if weight.is_aligned() => (self.typed.decode_down)(weight, rows, cols, to),
                _ => self.pack_staged(staging.cut_cols(0..cols.len()), rows.len(), depth, to, |first, staged| {
                    for row in 0..staged.rows {
                        let element = (rows.start + first + row) * weight.shape.cols + cols.start;
                        (self.exact.decode)(weight, element, staged.cut_row(row));
                    }
                }),
            }
        }
    }

    /// Copies an operand to a matrix of its shape and of the packed type.
    #[inline]
    pub unsafe fn stage(&self, from: View, mask: Option<&Mask>, to: View) {
        // SAFETY: `to` has the type that each microkernel writes.
        unsafe {
            match mask {
                None if from.dtype == to.dtype => from.copy_to(to),
                _ if from.dtype == to.dtype => (self.typed.mask)(from, to, mask),
                _ => (self.typed.widen)(from, to, mask),
            }
        }
    }

    /// A left operand whose depth runs along its rows: where it lies if it can be read there, or else in `buffer`.
    #[inline]
    pub unsafe fn words(&self, from: View, mask: Option<&Mask>, buffer: View) -> Words {
        let size = from.dtype.size();
        let whole_words = (from.cols * size).is_multiple_of(4) && (from.stride * size).is_multiple_of(4);
        // Rows this far apart would compete for one or two sets of the first cache.
        let crowded = (from.stride * size).is_multiple_of(2048);
        if from.dtype == self.packed && mask.is_none() && whole_words && !crowded {
            return Words::of_rows(from);
        }
        let to = buffer.like(from);
        // SAFETY: the cuts check that the buffer, which is of the packed type, has room.
        unsafe {
            self.stage(from, mask, to);
            if !to.row_bytes().is_multiple_of(4) {
                buffer.cut(0..from.rows, from.cols..from.cols + 1).clear();
            }
        }
        Words::of_rows(to)
    }

    /// As [`Self::words`], but the buffer may be filled only by the first product, which must have `cols` columns.
    #[inline]
    pub unsafe fn words_for(&self, cols: usize, from: View, mask: Option<&Mask>, buffer: View) -> Words {
        if self.widens && mask.is_none() && cols > self.lanes && from.cols.is_multiple_of(self.lanes) {
            let unwidened = NonNull::new(from.address(0, 0).cast()).map(|first| (first, from.stride));
            return Words { unwidened, ..Words::of_rows(buffer.like(from)) };
        }
        // SAFETY: this asks no more of the caller.
        unsafe { self.words(from, mask, buffer) }
    }

    /// A left operand whose depth runs down its columns, which are no more than one panel: in place, or in `panel`.
    pub unsafe fn transposed_words(&self, from: View, panel: Panels) -> Words {
        // Rows that are an odd number of cache lines apart spread over the cache as well as a panel's do.
        if from.dtype == DType::F32 && from.stride * 4 % (2 * CACHE_LINE) == CACHE_LINE {
            return Words::new(from.address(0, 0).cast(), 1, from.stride);
        }
        // SAFETY: the caller made the panel for this much depth.
        unsafe { self.pack(from, Depth::DownColumns, panel) };
        Words::new(panel.data.cast(), 1, self.panel_width())
    }

    #[inline]
    pub unsafe fn multiply(&self, lhs: Words, rhs: Panels, depth: usize, sums: Sums, ahead: &mut Ahead) {
        assert!(lhs.unwidened.is_none() || sums.view.cols > self.lanes, "only a tile of two vectors widens");
        let mut row = 0;
        while row < sums.view.rows {
            let left = sums.view.rows - row;
            // Two tiles of two thirds the height beat a whole one and a third, which has too few sums in flight.
            let most = if 3 * left == 4 * self.tile_rows { left / 2 } else { left };
            let &(rows, strip) = self.strips.iter().find(|(rows, _)| *rows <= most).expect("one strip has one row");
            let lhs = lhs.skip_rows(row);
            let sums = Sums { view: sums.view.cut_rows(row..row + rows), ..sums };
            // SAFETY: the caller vouches that the operands cover the sums to this depth.
            unsafe { strip(&Strip { lhs, rhs, steps: self.steps(depth), sums }, ahead) };
            row += rows;
        }
    }
}
