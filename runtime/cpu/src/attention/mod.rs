//! Tiled attention: scores exist only for one block of queries and keys at a time.
//!
//! Blocks lie on one grid over all the tokens, whatever the records. Each query knows the keys that it sees, and a
//! band of queries computes only the columns that one of them sees.

mod backward;
mod forward;
mod records;

use std::ops::Range;

pub use backward::backward;
pub use forward::forward;
use ftc_ir::op::{Attention, Dropout};
pub use records::Records;

use crate::gemm::engine::{MAX_TILE_ROWS, UNIT};
use crate::microkernels::{KernelTable, Kernels, KeyRange, KeyRanges};
use crate::view::View;
use crate::{BadIndex, Tensor};

/// # Safety
///
/// `sinks` is an operand of a sound launch, and has this head.
pub unsafe fn sink(kernels: &Kernels, sinks: View, head: usize) -> f32 {
    let mut value = [0.0];
    // SAFETY: both views are of one element.
    unsafe { (kernels.of(sinks.dtype).typed.widen)(sinks.cut_cols(head..head + 1), View::column_of(&mut value), None) };
    value[0]
}

/// The operands that attention and its gradient share.
struct Pass<'a> {
    op: Attention,
    q: View,
    k: View,
    v: View,
    records: Records<'a>,
    dropout: Option<(Dropout, &'a [u32])>,
    sinks: Option<View>,
    block: u32,
    kernels: &'a Kernels,
    table: &'a KernelTable,
}

/// A tile's worth of queries of one head, against one block of keys.
struct Band {
    /// The keys from the panel with the first that a query sees, to the last.
    keys: Range<usize>,
    key_ranges: [KeyRange; MAX_TILE_ROWS],
    rows: usize,
    dropout: Option<(u32, f32)>,
    cap: Option<f32>,
}

impl Band {
    fn key_ranges(&self) -> KeyRanges<'_> {
        KeyRanges { rows: &self.key_ranges[..self.rows], dropout: self.dropout, cap: self.cap }
    }

    /// The band's corner of a matrix for scores.
    fn corner(&self, scores: View) -> View {
        scores.cut(0..self.rows, 0..self.keys.len())
    }
}

impl<'a> Pass<'a> {
    /// # Safety
    ///
    /// `inputs` are those of a sound launch of `op`.
    unsafe fn new(op: Attention, inputs: &'a [Tensor], block: u32, kernels: &'a Kernels) -> Result<Self, BadIndex> {
        let [q, k, v] = [0, 1, 2].map(|input| View::from(&inputs[input]));
        // SAFETY: the terms are the same.
        let records = unsafe { Records::new(op, inputs, |token| token) }?;
        // SAFETY: the dropout keys are indices, which no op writes.
        let dropout = op.dropout.map(|dropout| (dropout, unsafe { View::from(&inputs[4]).elements::<u32>() }));
        let sinks = op.sinks_in(inputs).map(View::from);
        Ok(Self { op, q, k, v, records, dropout, sinks, block, kernels, table: kernels.of(q.dtype) })
    }

    fn tokens(&self) -> usize {
        self.records.positions.len()
    }

    /// A block's size, which for heads of over 256 channels must be less to fit the scratch memory.
    fn fitted(&self, size: usize) -> usize {
        size / self.op.head_size.div_ceil(256)
    }

    /// The query heads that read one key and value head.
    fn group(&self, kv_head: usize) -> Range<usize> {
        let size = self.op.heads / self.op.kv_heads;
        kv_head * size..(kv_head + 1) * size
    }

    fn head(&self, matrix: View, head: usize, tokens: Range<usize>) -> View {
        matrix.cut(tokens, head * self.op.head_size..(head + 1) * self.op.head_size)
    }

    /// The band of queries that follows this one, in the same head or the next.
    fn band_after(&self, head: usize, band: &Range<usize>, queries: &Range<usize>) -> (usize, Range<usize>) {
        let (head, first) = if band.end < queries.end { (head, band.end) } else { (head + 1, queries.start) };
        (head.min(self.op.heads - 1), first..queries.end.min(first + self.table.tile_rows))
    }

    /// The first key that a query sees.
    fn first_key(&self, query: usize) -> usize {
        self.records.seen(query, query)[0].start
    }

    /// The keys among `keys` that a query sees before its gap and after it.
    #[inline]
    fn seen_by(&self, query: usize, keys: &Range<usize>) -> [Range<usize>; 2] {
        self.records.seen(query, query).map(|seen| seen.start.max(keys.start)..seen.end.min(keys.end))
    }

    /// The keys among `keys` from the first that one of the queries sees, rounded down to a unit, to the last.
    fn seen(&self, queries: Range<usize>, keys: &Range<usize>) -> Option<Range<usize>> {
        let runs = queries.flat_map(|query| self.seen_by(query, keys)).filter(|run| !run.is_empty());
        let Range { start, end } = runs.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))?;
        Some(start - (start - keys.start) % UNIT..end)
    }

    fn band(&self, head: usize, queries: Range<usize>, keys: &Range<usize>) -> Option<Band> {
        let keys = self.seen(queries.clone(), keys)?;
        let mut key_ranges = [KeyRange::default(); MAX_TILE_ROWS];
        for (range, query) in key_ranges.iter_mut().zip(queries.clone()) {
            range.runs = self.seen_by(query, &keys).map(|run| [(run.start - keys.start) as u32, run.len() as u32]);
            if let Some((dropout, token_keys)) = self.dropout {
                // The channel of column 0 is negative if the query's record starts after it.
                let channel = keys.start.wrapping_sub(query - self.records.positions[query] as usize) as u32;
                let seed = dropout.row_seed(token_keys[query], self.block, head as u32);
                range.seed = seed.wrapping_add(channel.wrapping_mul(Dropout::CHANNEL_STRIDE));
            }
        }
        let dropout = self.op.dropout.map(|dropout| (dropout.threshold(), dropout.scale()));
        Some(Band { keys, key_ranges, rows: queries.len(), dropout, cap: self.op.cap.map(|cap| cap.0) })
    }
}
