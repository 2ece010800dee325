//! A task's block of a group's results, and how its depth is cut.
//!
//! The terms' depth is cut into *segments*, and a *round* is as many segments as the second cache holds the panels of.

use std::iter;
use std::ops::Range;

use ftc_ir::DType;

use super::engine::UNIT;
use super::tiling::Tiling;
use super::{Factor, Gemm, Group, Product, Term};
use crate::microkernels::{Ahead, KernelTable, Kernels};
use crate::view::{View, even_size, pieces};

/// The most steps in a segment: a band of the left operand stays in the first cache.
const SEGMENT_STEPS: usize = 384;
/// The most bytes of panels in a round. Any one segment fits.
const ROUND_BYTES: usize = SEGMENT_STEPS * Tiling::MAX_COLS * 4;
/// A block that takes one round keeps no sums in the cache, which leaves room for an adapter's panels too.
const RESIDENT_BYTES: usize = ROUND_BYTES + ROUND_BYTES / 8;

pub(super) fn deepest_segment(table: &KernelTable) -> usize {
    SEGMENT_STEPS * 4 / table.packed.size()
}

/// A term with no depth has one empty segment, which clears the sums.
fn segments(table: &KernelTable, terms: &[Term]) -> impl Iterator<Item = Segment> {
    terms.iter().map(Term::depth).enumerate().flat_map(|(term, depth)| {
        let pieces = pieces(0..depth.max(1), even_size(depth, deepest_segment(table), 2 * UNIT));
        pieces.map(move |piece| Segment { term, depth: piece.start..piece.end.min(depth) })
    })
}

/// The most columns that take one round, with this many right operands to each segment.
pub(super) fn resident_cols(table: &KernelTable, terms: &[Term], operands: usize) -> usize {
    if segments(table, terms).nth(Round::MAX_SEGMENTS).is_some() {
        return 0;
    }
    let bytes: usize = segments(table, terms).map(|segment| table.panel_bytes(UNIT, segment.depth.len())).sum();
    RESIDENT_BYTES / (operands * bytes).max(1) * UNIT
}

/// Some of the depth of one term, in every product of the group.
#[derive(Clone, Default)]
pub(super) struct Segment {
    term: usize,
    pub depth: Range<usize>,
}

#[derive(Clone, Default)]
pub(super) struct Round {
    segments: [Segment; Self::MAX_SEGMENTS],
    len: usize,
    pub is_first: bool,
    pub is_last: bool,
}

impl Round {
    pub const MAX_SEGMENTS: usize = 8;

    pub fn segments(&self) -> &[Segment] {
        &self.segments[..self.len]
    }

    /// The same depth, with one segment for each term.
    pub fn terms(&self) -> impl Iterator<Item = Segment> {
        let runs = self.segments().chunk_by(|a, b| a.term == b.term);
        runs.map(|run| Segment { term: run[0].term, depth: run[0].depth.start..run[run.len() - 1].depth.end })
    }
}

pub(super) struct Block<'a> {
    gemm: &'a Gemm,
    pub group: &'a Group,
    pub products: &'a [Product],
    pub table: &'a KernelTable,
    pub rows: Range<usize>,
    pub cols: Range<usize>,
}

impl<'a> Block<'a> {
    pub fn of_task(gemm: &'a Gemm, kernels: &'a Kernels, task: usize) -> Option<Self> {
        let group = gemm.groups.iter().find(|group| group.tasks.contains(&task))?;
        let products = &gemm.products[group.products.clone()];
        let (rows, cols) = group.tiling.task(task - group.tasks.start);
        Some(Self { gemm, group, products, table: kernels.of(gemm.dtype(&products[0])), rows, cols })
    }

    pub fn term(&self, product: &Product, segment: &Segment) -> &'a Term {
        &self.gemm.terms(product)[segment.term]
    }

    /// The products that each have an operand of their own: all of them, or one if that operand is `shared`.
    pub fn distinct(&self, shared: bool) -> &'a [Product] {
        if shared { &self.products[..1] } else { self.products }
    }

    /// Whether this block's panels are those that `other` leaves in the scratch memory.
    pub fn has_panels_of(&self, other: &Self) -> bool {
        let is_alike = self.group.tasks == other.group.tasks && self.cols == other.cols;
        is_alike && self.group.tiling.is_resident
    }

    /// Whether the microkernel can write a product's result itself, with no epilogue.
    pub fn is_direct(&self, product: &Product) -> bool {
        let (Product { result, start, bias: None, scale: 1.0, is_swapped: false, .. }, [term]) =
            (product, self.gemm.terms(product))
        else {
            return false;
        };
        let is_one_step = term.mask.is_none() && term.depth() <= deepest_segment(self.table);
        let is_whole = result.dtype == DType::F32 && result.cols.is_multiple_of(self.table.lanes);
        is_one_step && is_whole && start.is_none_or(|start| start == *result)
    }

    pub fn rounds(&self) -> impl Iterator<Item = Round> {
        let (mut segments, mut is_first) = (segments(self.table, self.gemm.terms(&self.products[0])).peekable(), true);
        let room = if self.group.tiling.is_resident { RESIDENT_BYTES } else { ROUND_BYTES };
        let operands = self.distinct(self.group.shares_rhs).len();
        iter::from_fn(move || {
            let (mut round, mut bytes) = (Round { is_first, ..Round::default() }, 0);
            while let Some(segment) = segments.next_if(|segment| {
                bytes += operands * self.table.panel_bytes(self.cols.len(), segment.depth.len());
                bytes <= room && round.len < Round::MAX_SEGMENTS
            }) {
                round.segments[round.len] = segment;
                round.len += 1;
            }
            (is_first, round.is_last) = (false, segments.peek().is_none());
            assert!(round.len > 0 || round.is_last, "any one segment fits a round");
            (round.len > 0).then_some(round)
        })
    }

    /// The lines that the microkernel can fetch on the side while a band goes through a round.
    pub fn lines_per_band(&self, round: &Round) -> usize {
        let steps: usize = round.segments().iter().map(|segment| self.table.steps(segment.depth.len())).sum();
        let vectors = self.products.len() * self.group.band.min(self.rows.len()) * self.cols.len() / self.table.lanes;
        vectors * steps / Ahead::PERIOD * Ahead::LINES
    }

    /// The memory that a round packs its right operands from.
    pub fn rhs_sources(&self, round: &Round) -> impl Iterator<Item = View> {
        round.terms().flat_map(move |segment| {
            self.distinct(self.group.shares_rhs).iter().map(move |product| {
                let term = self.term(product, &segment);
                let (rows, cols) = term.rhs_depth().locate(self.cols.clone(), segment.depth.clone());
                match &term.rhs {
                    Factor::Dense(rhs) => rhs.cut(rows, cols),
                    Factor::Coded(rhs) => rhs.bytes().cut(rows, cols.start / 2..cols.end / 2),
                }
            })
        })
    }
}
