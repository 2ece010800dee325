//! How a result is cut into blocks, and each block into tasks.

use std::ops::Range;

use super::engine::UNIT;
use crate::view::{even_size, piece};

/// What the cut of a group's results depends on.
pub struct Work {
    /// The rows and columns of each result.
    pub shape: (usize, usize),
    pub products: usize,
    pub depth: usize,
    /// The rows that go through a round together.
    pub band: usize,
    /// Whether the left operand must be packed.
    pub transposed: bool,
    /// The most columns whose panels one round holds to their full depth.
    pub resident_cols: usize,
    pub threads: usize,
}

#[derive(Clone, Copy)]
pub struct Tiling {
    rows: usize,
    cols: usize,
    block_rows: usize,
    block_cols: usize,
    task_rows: usize,
    /// Whether a block takes one round. Its panels then serve any rows, so a thread that is idle can take some over.
    pub is_resident: bool,
}

impl Tiling {
    /// The most columns in a block of several rounds, over all the products of a group.
    pub const MAX_COLS: usize = 192;
    const MAX_RESIDENT_COLS: usize = 384;
    /// The most rows in such a block, before rounding up to a band. Its f32 sums fit the scratch memory.
    const MAX_ROWS: usize = 640;
    /// The results in a task of a resident block: a tenth of a millisecond or so, which dwarfs a hand-off.
    const TASK_RESULTS: usize = 1 << 15;

    /// Fetching a row of the left operand takes as long as multiplying it by this many columns.
    const ROW_COST: usize = 4;
    /// Packing a row or a column takes as long as multiplying it by this many others.
    const PACKING_COST: usize = 16;
    /// A product with fewer multiplications is done before a second thread could start.
    const SMALL: usize = 1 << 17;

    /// The cut that leaves the busiest thread the least to do.
    pub fn choose(Work { shape, products, depth, band, transposed, resident_cols, threads }: Work) -> Self {
        let (rows, cols) = shape;
        let threads = if (rows * cols).saturating_mul(depth * products) < Self::SMALL { 1 } else { threads };
        let resident_cols = resident_cols.min(Self::MAX_RESIDENT_COLS / products);
        let widest = resident_cols.max(Self::MAX_COLS / products).min(cols.max(1).next_multiple_of(UNIT)) / UNIT;
        let candidates = (1..=widest).rev().map(|units| units * UNIT).flat_map(|block_cols| {
            let is_resident = block_cols <= resident_cols;
            let fewest = if is_resident { 1 } else { rows.div_ceil(Self::MAX_ROWS).max(1) };
            (fewest..fewest + threads).map(move |parts| {
                let block_rows = rows.max(1).div_ceil(parts).next_multiple_of(band);
                Self { rows, cols, block_rows, block_cols, task_rows: block_rows, is_resident }
            })
        });
        let row_cost = if transposed { Self::PACKING_COST } else { Self::ROW_COST };
        let cost = |tiling: &Self| {
            let (rows, cols) = (tiling.block_rows.min(rows), tiling.block_cols.min(cols));
            tiling.tasks().div_ceil(threads) * (rows * cols + row_cost * rows + Self::PACKING_COST * cols)
        };
        let mut best = candidates.min_by_key(cost).expect("a group is small enough for a block of each product");
        if best.is_resident && threads > 1 {
            best.task_rows = even_size(best.block_rows, Self::TASK_RESULTS / best.block_cols, band);
        }
        best
    }

    fn tasks_per_block(&self) -> usize {
        self.block_rows.div_ceil(self.task_rows)
    }

    pub fn tasks(&self) -> usize {
        self.rows.div_ceil(self.block_rows) * self.cols.div_ceil(self.block_cols) * self.tasks_per_block()
    }

    /// A task's rows, of which there may be none, and its columns. Neighbouring blocks share their rows, which the ops
    /// before and after also deal out.
    pub fn task(&self, index: usize) -> (Range<usize>, Range<usize>) {
        let (block, part) = (index / self.tasks_per_block(), index % self.tasks_per_block());
        let across = self.cols.div_ceil(self.block_cols);
        let rows = piece(self.rows, self.block_rows, block / across);
        let [start, end] = [part, part + 1].map(|part| rows.end.min(rows.start + part * self.task_rows));
        (start..end, piece(self.cols, self.block_cols, block % across))
    }
}
