//! The computing of one block.
//!
//! Each round packs its right operands, then takes the block's rows a *band* at a time through all its segments. In the
//! last round a band's sums go straight on to the epilogue, while they are in the first cache.

use std::ops::Range;

use ftc_ir::DType;
use ftc_ir::op::Layout;

use super::block::{Block, Round, Segment, deepest_segment};
use super::engine::{Depth, UNIT};
use super::{Factor, Gemm, Product, Term};
use crate::deferred::DeferredUpdates;
use crate::microkernels::{Ahead, Kernels, Panels, Sums, Words};
use crate::pool::Turn;
use crate::view::{View, pieces};
use crate::workers::Scratch;

struct Task<'a> {
    block: Block<'a>,
    kernels: &'a Kernels,
    deferred: &'a DeferredUpdates,
    /// Each product's f32 sums, side by side.
    sums: View,
    /// Where a band of a left operand is copied to, as it lies or transposed.
    row_buffer: View,
    column_buffer: Panels,
    /// Where rows of a right operand are masked, or decoded if that cannot be done while packing them.
    masked: View,
    decoded: View,
    /// A band's sums for one segment, before dropout masks them.
    partial: View,
    bias: View,
    /// The transpose of a band's sums.
    unswapped: Panels,
    /// The rest of the scratch memory, in which each round lays out its panels afresh.
    panels: Scratch,
}

/// # Safety
///
/// The op's operands are valid, and no one else uses this task's block of the results.
pub(super) unsafe fn compute(gemm: &Gemm, kernels: &Kernels, Turn { task, previous }: Turn, mut scratch: Scratch) {
    let block = Block::of_task(gemm, kernels, task).expect("the task is one of the op's");
    let (table, cols, deepest) = (block.table, block.cols.len(), deepest_segment(block.table));
    // Even a task with no rows packs, since the next one counts on that.
    let is_packed =
        previous.and_then(|task| Block::of_task(gemm, kernels, task)).is_some_and(|last| block.has_panels_of(&last));
    // Sums that need not outlast a round all use the same rows.
    let rows = if block.group.tiling.is_resident { block.group.band } else { block.rows.len() };
    let own = Task {
        kernels,
        deferred: &gemm.deferred,
        sums: scratch.matrix(DType::F32, rows, block.products.len() * table.whole_panels(cols)),
        row_buffer: scratch.matrix(table.packed, block.group.band, deepest),
        column_buffer: table.panels(&mut scratch, 1, deepest),
        masked: scratch.matrix(table.packed, UNIT, cols),
        decoded: scratch.matrix(gemm.dtype(&block.products[0]), UNIT, deepest),
        partial: scratch.matrix(DType::F32, block.group.band, cols),
        bias: scratch.matrix(DType::F32, 1, cols.max(block.group.band)),
        unswapped: kernels.f32.panels(&mut scratch, 1, cols.min(Gemm::THIN)),
        panels: scratch,
        block,
    };
    // The same thread is likely to take the next task.
    let successor = Block::of_task(gemm, kernels, task + 1).filter(|next| !next.has_panels_of(&own.block));
    let mut rounds = own.block.rounds().peekable();
    while let Some(round) = rounds.next() {
        let upcoming = match rounds.peek() {
            Some(next) => Some((&own.block, next.clone())),
            None => successor.as_ref().and_then(|block| Some((block, block.rounds().next()?))),
        };
        // SAFETY: the terms are the same.
        unsafe {
            if !is_packed {
                own.pack(&round);
            }
            own.run(&round, upcoming);
        }
    }
}

impl Task<'_> {
    unsafe fn run(&self, round: &Round, upcoming: Option<(&Block, Round)>) {
        let (block, mut ahead) = (&self.block, Ahead::new());
        let bands = pieces(block.rows.clone(), block.group.band);
        let band_count = block.rows.len().div_ceil(block.group.band);
        let sources = upcoming.iter().flat_map(|(block, round)| block.rhs_sources(round));
        let mut sources = sources.map(|source| (source, source.rows.div_ceil(band_count.max(1))));
        let sources: [_; Round::MAX_SEGMENTS] = std::array::from_fn(|_| sources.next());
        let mut share = self.deferred.share(band_count, block.lines_per_band(round));
        // SAFETY: the caller vouches for the operands and results. All else is this task's scratch, in which packing
        // and multiplying lay out the panels alike.
        unsafe {
            for (number, band) in bands.enumerate() {
                ahead.restart();
                self.announce(round, &band, &mut ahead);
                for &(source, share) in sources.iter().map_while(Option::as_ref) {
                    ahead.push(source.cut_rows(source.rows.min(number * share)..source.rows.min((number + 1) * share)));
                }
                let slice = share.next().inspect(|slice| slice.announce(&mut ahead));
                let mut panels = self.panels.clone();
                for (number, segment) in round.segments().iter().enumerate() {
                    self.multiply(segment, &band, number > 0 || !round.is_first, &mut panels, &mut ahead);
                }
                if round.is_last {
                    for (number, product) in block.products.iter().enumerate().filter(|(_, own)| !block.is_direct(own))
                    {
                        self.finish(product, &band, self.sums(&band, number));
                    }
                }
                if let Some(slice) = slice {
                    slice.make(self.kernels);
                }
            }
        }
    }

    #[inline]
    fn sums(&self, band: &Range<usize>, product: usize) -> View {
        let row = if self.block.group.tiling.is_resident { 0 } else { band.start - self.block.rows.start };
        let col = product * self.block.table.whole_panels(self.block.cols.len());
        self.sums.cut(row..row + band.len(), col..col + self.block.cols.len())
    }

    /// Names what the next band will touch, which may be the next task's.
    fn announce(&self, round: &Round, band: &Range<usize>, ahead: &mut Ahead) {
        let (block, is_resident) = (&self.block, self.block.group.tiling.is_resident);
        let end = if is_resident { block.products[0].shape().0 } else { block.rows.end };
        let next = band.end..end.min(band.end + block.group.band);
        for segment in round.terms() {
            for product in block.distinct(block.group.shares_lhs) {
                ahead.push(block.term(product, &segment).lhs(next.clone(), segment.depth.clone()));
            }
        }
        if round.is_last {
            for product in block.products {
                let views = [Some(product.result), product.start.filter(|start| *start != product.result)];
                let cut = |view| product.cut(view, next.clone(), block.cols.clone());
                views.into_iter().flatten().for_each(|view| ahead.push(cut(view)));
            }
        }
        if !is_resident {
            ahead.push(self.sums.cut_rows(next.start - block.rows.start..next.end - block.rows.start));
        }
    }

    unsafe fn pack(&self, round: &Round) {
        let (block, table, mut scratch) = (&self.block, self.block.table, self.panels.clone());
        for segment in round.segments() {
            for product in block.distinct(block.group.shares_rhs) {
                let term = block.term(product, segment);
                let to = table.panels(&mut scratch, block.cols.len(), segment.depth.len());
                let (rows, cols) = term.rhs_depth().locate(block.cols.clone(), segment.depth.clone());
                // SAFETY: the rectangle lies in the operand, and the panels were made for it.
                unsafe {
                    match (&term.rhs, term.mask_if(Layout::Tn)) {
                        (Factor::Coded(rhs), _) => table.decode(rhs, (rows, cols), term.rhs_depth(), self.decoded, to),
                        (Factor::Dense(rhs), None) => table.pack(rhs.cut(rows, cols), term.rhs_depth(), to),
                        (Factor::Dense(rhs), Some(mask)) => {
                            let packer = self.kernels.of(table.packed);
                            packer.pack_staged(self.masked, rows.len(), Depth::DownColumns, to, |first, staged| {
                                let rows = rows.start + first..rows.start + first + staged.rows;
                                let mask = mask.cut(rows.clone(), cols.start);
                                table.stage(rhs.cut(rows, cols.clone()), Some(&mask), staged);
                            });
                        }
                    }
                }
            }
        }
    }

    #[inline]
    unsafe fn words(&self, term: &Term, band: &Range<usize>, depth: &Range<usize>) -> Words {
        let (table, lhs) = (self.block.table, term.lhs(band.clone(), depth.clone()));
        // SAFETY: the buffers have room for a band of a segment.
        unsafe {
            if term.layout == Layout::Tn {
                return table.transposed_words(lhs, self.column_buffer);
            }
            let mask = term.mask_if(Layout::Nt).map(|mask| mask.cut(band.clone(), depth.start));
            table.words_for(self.block.cols.len(), lhs, mask.as_ref(), self.row_buffer)
        }
    }

    /// Takes a band through a segment, whose panels are the next in `panels`.
    unsafe fn multiply(
        &self,
        segment: &Segment,
        band: &Range<usize>,
        adds: bool,
        panels: &mut Scratch,
        ahead: &mut Ahead,
    ) {
        let (block, table, depth) = (&self.block, self.block.table, segment.depth.len());
        let (mut shared_lhs, mut shared_rhs) = (None, None);
        for (number, product) in block.products.iter().enumerate() {
            let term = block.term(product, segment);
            let (view, adds) = match block.is_direct(product) {
                true => (product.result.cut(band.clone(), block.cols.clone()), product.start.is_some()),
                false => (self.sums(band, number), adds),
            };
            let rhs = shared_rhs.unwrap_or_else(|| table.panels(panels, block.cols.len(), depth));
            // Dropout's scale multiplies the sums, so that masking an operand rounds nothing.
            let factor = term.mask.as_ref().map_or(1.0, |mask| mask.dropout.scale());
            // SAFETY: both operands cover the band to the segment's depth, and the sums have room for whole vectors.
            unsafe {
                let lhs = shared_lhs.unwrap_or_else(|| self.words(term, band, &segment.depth));
                if let Some(mask) = term.mask_if(Layout::Nn) {
                    let (partial, typed) = (self.partial.like(view), &self.kernels.f32.typed);
                    table.multiply(lhs, rhs, depth, Sums { view: partial, factor, adds: false }, ahead);
                    let merge = if adds { typed.add_into } else { typed.mask };
                    merge(partial, view, Some(&mask.cut(band.clone(), block.cols.start)));
                } else {
                    table.multiply(lhs, rhs, depth, Sums { view, factor, adds }, ahead);
                }
                (shared_lhs, shared_rhs) = (
                    block.group.shares_lhs.then_some(Words { unwidened: None, ..lhs }),
                    block.group.shares_rhs.then_some(rhs),
                );
            }
        }
    }

    unsafe fn finish(&self, product: &Product, band: &Range<usize>, mut sums: View) {
        let cut = |view: View| product.cut(view, band.clone(), self.block.cols.clone());
        // SAFETY: all the views have the band's shape or are one row of it, and the start has the result's type. A
        // swapped band is no wider than a panel, and its sums are thin.
        unsafe {
            if product.is_swapped {
                self.kernels.f32.pack(sums, Depth::AlongRows, self.unswapped);
                sums = View::dense(self.unswapped.data.cast(), DType::F32, sums.cols, self.block.group.band);
            }
            if let Some(bias) = product.bias {
                let (_, cols) = product.oriented(band.clone(), self.block.cols.clone());
                (self.block.table.typed.widen)(bias.cut_cols(cols), self.bias, None);
            }
            let (bias, start) = (product.bias.map(|_| self.bias), product.start.map(cut));
            (self.kernels.of(product.result.dtype).typed.finish)(sums, product.scale, bias, start, cut(product.result));
        }
    }
}
