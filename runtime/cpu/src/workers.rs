//! The threads of a rank, with their scratch memory and the kernels of their ISA.

use std::io;
use std::ops::Range;

use ftc_ir::DType;
use ftc_ir::plan::host::SCRATCH_PER_THREAD;

use crate::microkernels::Kernels;
use crate::pool::{Pool, Turn};
use crate::view::{CACHE_LINE, View, piece};

pub struct Workers {
    pub kernels: &'static Kernels,
    pool: Pool,
    /// Never initialized, so a page costs nothing until a kernel uses it.
    memory: Vec<u8>,
}

/// What is left of one thread's scratch memory. Its contents are garbage.
#[derive(Clone)]
pub struct Scratch {
    next: *mut u8,
    left: usize,
}

impl Scratch {
    pub fn bytes(&mut self, bytes: usize) -> *mut u8 {
        let (start, bytes) = (self.next, bytes.next_multiple_of(CACHE_LINE));
        self.left = self.left.checked_sub(bytes).expect("blocks are sized to fit the scratch memory");
        self.next = start.wrapping_add(bytes);
        start
    }

    /// Rows are an odd number of cache lines apart. So they spread over a cache's sets, and end on a whole vector.
    pub fn matrix(&mut self, dtype: DType, rows: usize, cols: usize) -> View {
        let row_bytes = ((cols * dtype.size()).div_ceil(CACHE_LINE) | 1) * CACHE_LINE;
        View::dense(self.bytes(rows * row_bytes), dtype, rows, row_bytes / dtype.size()).cut_cols(0..cols)
    }
}

impl Workers {
    /// Elements that are worth a task of their own, in an op that does little with each.
    const GRAIN: usize = 8192;
    /// Spare tasks let the others make up for a thread that falls behind.
    const TASKS_PER_THREAD: usize = 4;

    pub fn new(threads: usize, kernels: &'static Kernels) -> io::Result<Self> {
        let mut memory = Vec::new();
        memory.try_reserve_exact(threads.saturating_mul(SCRATCH_PER_THREAD))?;
        Ok(Self { kernels, pool: Pool::new(threads)?, memory })
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    pub fn run(&mut self, count: usize, task: &(dyn Fn(usize, Scratch) + Sync)) {
        self.run_in_turn(count, &|turn, scratch| task(turn.task, scratch));
    }

    /// The scratch memory is as the previous task left it.
    pub fn run_in_turn(&mut self, count: usize, task: &(dyn Fn(Turn, Scratch) + Sync)) {
        let memory = View::dense(self.memory.as_mut_ptr(), DType::U8, self.threads(), SCRATCH_PER_THREAD);
        self.pool.run(count, &|turn, thread| {
            let padding = memory.address(thread, 0).addr().wrapping_neg() % CACHE_LINE;
            task(turn, Scratch { next: memory.address(thread, padding), left: memory.cols - CACHE_LINE });
        });
    }

    /// Deals out the rows of a view.
    pub fn split_rows(&mut self, view: View, task: &(dyn Fn(Range<usize>) + Sync)) {
        self.split(view.rows, view.cols, 1, task);
    }

    /// Deals out the columns of a view, in whole cache lines.
    pub fn split_cols(&mut self, view: View, task: &(dyn Fn(Range<usize>) + Sync)) {
        self.split(view.cols, view.rows, CACHE_LINE, task);
    }

    fn split(&mut self, len: usize, breadth: usize, unit: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
        let share = len.div_ceil(self.threads() * Self::TASKS_PER_THREAD);
        let size = share.max(Self::GRAIN.div_ceil(breadth.max(1))).next_multiple_of(unit);
        self.pool.run(len.div_ceil(size), &|turn, _| task(piece(len, size, turn.task)));
    }
}
