//! How a result is cut into blocks.

use std::ops::Range;

use super::engine::UNIT;
use crate::view::{View, piece};

#[derive(Clone, Copy)]
pub struct Tiling {
    rows: usize,
    cols: usize,
    block_rows: usize,
    block_cols: usize,
}

impl Tiling {
    /// The most columns in a block, over all the products of a group. Their panels stay in the second cache.
    pub const MAX_COLS: usize = 192;
    /// The most rows in a block, before rounding up to a band. Its f32 sums fit the scratch memory.
    const MAX_ROWS: usize = 640;

    /// Fetching a row of the left operand takes as long as multiplying it by this many columns.
    const ROW_COST: usize = 4;
    /// Packing a column of the right operand takes as long as multiplying it by this many rows.
    const COLUMN_COST: usize = 16;
    /// A product with fewer multiplications is done before a second thread could start.
    const SMALL: usize = 1 << 17;

    /// The cut that leaves the busiest thread the least to do, for a group of `products` results like `result`.
    pub fn choose(result: View, depth: usize, products: usize, band: usize, threads: usize) -> Self {
        let (rows, cols) = (result.rows, result.cols);
        let threads = if (rows * cols).saturating_mul(depth * products) < Self::SMALL { 1 } else { threads };
        let widest = (Self::MAX_COLS / products).min(cols.max(1).next_multiple_of(UNIT)) / UNIT;
        let fewest = rows.div_ceil(Self::MAX_ROWS).max(1);
        let candidates = (1..=widest).rev().flat_map(|units| {
            (fewest..fewest + threads).map(move |parts| {
                let block_rows = rows.max(1).div_ceil(parts).next_multiple_of(band);
                Self { rows, cols, block_rows, block_cols: units * UNIT }
            })
        });
        let cost = |tiling: &Self| {
            let (rows, cols) = (tiling.block_rows.min(rows), tiling.block_cols.min(cols));
            tiling.blocks().div_ceil(threads) * (rows * cols + Self::ROW_COST * rows + Self::COLUMN_COST * cols)
        };
        candidates.min_by_key(cost).expect("a group is small enough for a block of each product")
    }

    pub fn blocks(&self) -> usize {
        self.rows.div_ceil(self.block_rows) * self.cols.div_ceil(self.block_cols)
    }

    /// The rows and columns of a block. Neighbours share their rows, which the ops before and after also deal out.
    pub fn block(&self, index: usize) -> (Range<usize>, Range<usize>) {
        let across = self.cols.div_ceil(self.block_cols);
        (piece(self.rows, self.block_rows, index / across), piece(self.cols, self.block_cols, index % across))
    }
}
