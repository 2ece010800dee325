//! One block of a group's results.
//!
//! The terms' depth is cut into *segments*. A *round* packs the right operand of as many segments as the second cache
//! holds, then takes the block's rows a *band* at a time through all of them. In the last round a band's sums go
//! straight on to the epilogue, while they are in the first cache.

use std::ops::Range;

use ftc_ir::DType;
use ftc_ir::op::Layout;

use super::engine::{Depth, UNIT};
use super::tiling::Tiling;
use super::{Factor, Gemm, Group, Product, Term};
use crate::leaf::{Kernels, Leaves, Panels, Words};
use crate::team::Scratch;
use crate::view::{View, even_size, pieces};

/// The most steps in a segment: a band of the left operand stays in the first cache.
const SEGMENT_STEPS: usize = 384;
/// The most bytes of panels in a round. Any one segment fits.
const ROUND_BYTES: usize = SEGMENT_STEPS * Tiling::MAX_COLS * 4;

/// The rows that go through a round together.
pub(super) fn band_rows(leaves: &Leaves, terms: &[Term]) -> usize {
    // A transposed left operand is packed a panel at a time.
    if terms.iter().any(|term| term.layout == Layout::Tn) { leaves.panel_width() } else { leaves.tile_rows }
}

/// Some of the depth of one term, in every product of the group.
#[derive(Clone)]
struct Segment {
    term: usize,
    depth: Range<usize>,
}

struct Block<'a> {
    gemm: &'a Gemm,
    group: &'a Group,
    kernels: &'a Kernels,
    leaves: &'a Leaves,
    products: &'a [Product],
    cols: Range<usize>,
    /// Where a band of a left operand is copied to, as it lies or transposed.
    row_buffer: View,
    column_buffer: Panels,
    /// Where a right operand is masked or decoded, if that cannot be done while packing it.
    staging: View,
    /// A band's sums for one segment, before dropout masks them.
    partial: View,
    bias: View,
}

/// # Safety
///
/// The group's operands are valid, and no one else uses this block of its results.
pub(super) unsafe fn compute(gemm: &Gemm, kernels: &Kernels, group: &Group, index: usize, mut scratch: Scratch) {
    let (rows, cols) = group.tiling.block(index);
    let products = &gemm.products[group.products.clone()];
    let (terms, dtype) = (gemm.terms(&products[0]), gemm.dtype(&products[0]));
    let leaves = kernels.of(dtype);
    let (band_rows, deepest) = (band_rows(leaves, terms), SEGMENT_STEPS * 4 / leaves.packed.size());
    let block = Block {
        gemm,
        group,
        kernels,
        leaves,
        products,
        row_buffer: scratch.matrix(leaves.packed, band_rows, deepest),
        column_buffer: leaves.panels(&mut scratch, 1, deepest),
        staging: scratch.matrix(dtype, UNIT, deepest),
        partial: scratch.matrix(DType::F32, band_rows, cols.len()),
        bias: scratch.matrix(DType::F32, 1, cols.len()),
        cols,
    };
    let slot = block.cols.len().next_multiple_of(leaves.lanes);
    let sums = scratch.matrix(DType::F32, rows.len(), products.len() * slot);

    // A term with no depth has one empty segment, which clears the sums.
    let mut segments = terms.iter().enumerate().flat_map(|(term, own)| {
        let depth = own.depth();
        let pieces = pieces(0..depth.max(1), even_size(depth, deepest, 2 * UNIT));
        pieces.map(move |piece| Segment { term, depth: piece.start..piece.end.min(depth) })
    });
    let (mut left, mut adds) = (segments.clone().count(), false);
    while left > 0 {
        let count = block.round_len(segments.clone());
        let round = segments.clone().take(count);
        segments.nth(count - 1);
        left -= count;
        // SAFETY: the caller vouches for the operands and results. All else is this task's scratch, in which packing
        // and multiplying lay out the panels alike.
        unsafe {
            block.pack(round.clone(), scratch.clone());
            for band in pieces(rows.clone(), band_rows) {
                // Sums that need not outlast a round all use the same rows.
                let first = if left == 0 && !adds { 0 } else { band.start - rows.start };
                let sums = |product: usize| {
                    sums.cut(first..first + band.len(), product * slot..product * slot + block.cols.len())
                };
                let mut panels = scratch.clone();
                for (number, segment) in round.clone().enumerate() {
                    block.multiply(&segment, &band, &mut panels, adds || number > 0, sums);
                }
                if left == 0 {
                    products
                        .iter()
                        .enumerate()
                        .for_each(|(number, product)| block.finish(product, &band, sums(number)));
                }
            }
        }
        adds = true;
    }
}

impl Block<'_> {
    /// The products whose right operands are packed.
    fn packers(&self) -> &[Product] {
        if self.group.shares_rhs { &self.products[..1] } else { self.products }
    }

    /// How many of the segments make the next round.
    fn round_len(&self, segments: impl Iterator<Item = Segment>) -> usize {
        let mut bytes = 0;
        let fitting = segments.take_while(|segment| {
            bytes += self.packers().len() * self.leaves.panel_bytes(self.cols.len(), segment.depth.len());
            bytes <= ROUND_BYTES
        });
        fitting.count()
    }

    unsafe fn pack(&self, round: impl Iterator<Item = Segment>, mut scratch: Scratch) {
        let leaves = self.leaves;
        for segment in round {
            for product in self.packers() {
                let term = &self.gemm.terms(product)[segment.term];
                let to = leaves.panels(&mut scratch, self.cols.len(), segment.depth.len());
                let (rows, cols) = term.rhs_depth().locate(self.cols.clone(), segment.depth.clone());
                // SAFETY: the rectangle lies in the operand, and the panels were made for it.
                unsafe {
                    match (&term.rhs, term.mask_if(Layout::Tn)) {
                        (Factor::Coded(rhs), _) => leaves.decode(rhs, (rows, cols), term.rhs_depth(), self.staging, to),
                        (Factor::Dense(rhs), None) => leaves.pack(rhs.cut(rows, cols), term.rhs_depth(), to),
                        (Factor::Dense(rhs), Some(mask)) => {
                            let staging = self.staging.cut_cols(0..cols.len());
                            leaves.pack_staged(staging, rows.len(), Depth::DownColumns, to, |first, staged| {
                                let rows = rows.start + first..rows.start + first + staged.rows;
                                let mask = mask.cut(rows.clone(), cols.start);
                                (leaves.typed.mask)(rhs.cut(rows, cols.clone()), staged, Some(&mask));
                            });
                        }
                    }
                }
            }
        }
    }

    unsafe fn words(&self, term: &Term, band: Range<usize>, depth: Range<usize>) -> Words {
        // SAFETY: the buffers have room for a band of a segment.
        unsafe {
            if term.layout == Layout::Tn {
                return self.leaves.transposed_words(term.lhs.cut(depth, band), self.column_buffer);
            }
            let mask = term.mask_if(Layout::Nt).map(|mask| mask.cut(band.clone(), depth.start));
            self.leaves.words(term.lhs.cut(band, depth), mask.as_ref(), self.row_buffer)
        }
    }

    /// Takes a band through a segment, whose panels are the next in `panels`.
    unsafe fn multiply(
        &self,
        segment: &Segment,
        band: &Range<usize>,
        panels: &mut Scratch,
        adds: bool,
        sums: impl Fn(usize) -> View,
    ) {
        let (leaves, depth) = (self.leaves, segment.depth.len());
        let (mut shared_lhs, mut shared_rhs) = (None, None);
        for (number, product) in self.products.iter().enumerate() {
            let (term, sums) = (&self.gemm.terms(product)[segment.term], sums(number));
            let rhs = shared_rhs.unwrap_or_else(|| leaves.panels(panels, self.cols.len(), depth));
            // Dropout's scale multiplies the sums, so that masking an operand rounds nothing.
            let factor = term.mask.map_or(1.0, |mask| mask.dropout.scale());
            // SAFETY: both operands cover the band to the segment's depth, and the sums are in scratch.
            unsafe {
                let lhs = shared_lhs.unwrap_or_else(|| self.words(term, band.clone(), segment.depth.clone()));
                if let Some(mask) = term.mask_if(Layout::Nn) {
                    let (partial, typed) = (self.partial.like(sums), &self.kernels.f32.typed);
                    leaves.multiply(lhs, rhs, depth, factor, false, partial);
                    let merge = if adds { typed.add_into } else { typed.mask };
                    merge(partial, sums, Some(&mask.cut(band.clone(), self.cols.start)));
                } else {
                    leaves.multiply(lhs, rhs, depth, factor, adds, sums);
                }
                (shared_lhs, shared_rhs) = (self.group.shares_lhs.then_some(lhs), self.group.shares_rhs.then_some(rhs));
            }
        }
    }

    unsafe fn finish(&self, product: &Product, band: &Range<usize>, sums: View) {
        let cut = |view: View| view.cut(band.clone(), self.cols.clone());
        // SAFETY: all the views have the band's shape or are one row of it, and the start has the result's type.
        unsafe {
            if let Some(bias) = product.bias {
                (self.leaves.typed.widen)(bias.cut_cols(self.cols.clone()), self.bias, None);
            }
            let (bias, start) = (product.bias.map(|_| self.bias), product.start.map(cut));
            (self.kernels.of(product.result.dtype).typed.finish)(sums, product.scale, bias, start, cut(product.result));
        }
    }
}
