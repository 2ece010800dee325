//! The optimizer's update.

use std::ops::Range;

use ftc_ir::formula::optimizer::Coefficients;
use ftc_ir::{DType, op};

use crate::Launch;
use crate::microkernels::{Kernels, UpdateOperands};
use crate::view::{CACHE_LINE, View};
use crate::workers::Workers;

/// One launch of the optimizer, of which any elements can be made at any time.
pub struct Update {
    whole: UpdateOperands,
    /// The elements from here on do not decay.
    decay_end: usize,
}

impl Update {
    pub fn new(op: op::Update, launch: &Launch) -> Self {
        let (scalars, output) = (launch.scalars, |index: usize| View::from(&launch.outputs[index]));
        let bias_corrections = op.optimizer.bias_corrections(scalars.step).map(|correction| correction as f32);
        let whole = UpdateOperands {
            optimizer: op.optimizer,
            masters: output(0),
            gradient: output(1),
            moments: std::array::from_fn(|moment| (2 + moment < op.states()).then(|| output(2 + moment))),
            working: op.working.map(|_| output(op.states())),
            gradient_scale: scalars.gradient_scale,
            coefficients: Coefficients { rate: scalars.learning_rate, decays: 0.0, bias_corrections },
        };
        Self { whole, decay_end: op.decay_end.saturating_sub(scalars.shard.saturating_mul(whole.masters.cols)) }
    }

    pub fn len(&self) -> usize {
        self.whole.masters.cols
    }

    /// All the memory that it touches: rows of its length.
    pub fn views(&self) -> impl Iterator<Item = View> {
        self.whole.views()
    }

    /// How many elements have this many cache lines of state.
    pub fn elements_in(&self, lines: usize) -> usize {
        lines * CACHE_LINE / self.views().map(|view| view.dtype.size()).sum::<usize>()
    }

    /// [`Update::apply`], on all the threads.
    pub unsafe fn run(&self, workers: &mut Workers, cols: Range<usize>) {
        let kernels = workers.kernels;
        // SAFETY: the caller vouches for the columns, of which these are this task's alone.
        workers.split_cols(self.whole.masters.cut_cols(cols.clone()), &|own| unsafe {
            self.apply(kernels, cols.start + own.start..cols.start + own.end);
        });
    }

    /// # Safety
    ///
    /// The launch's memory is valid, and no one else uses these columns of it.
    pub unsafe fn apply(&self, kernels: &Kernels, cols: Range<usize>) {
        let update = kernels.of(self.whole.working.map_or(DType::F32, |working| working.dtype)).exact.update;
        let middle = self.decay_end.clamp(cols.start, cols.end);
        for (cols, decays) in [(cols.start..middle, 1.0), (middle..cols.end, 0.0)] {
            if !cols.is_empty() {
                let coefficients = Coefficients { decays, ..self.whole.coefficients };
                // SAFETY: the caller vouches for the columns.
                unsafe { update(&UpdateOperands { coefficients, ..self.whole.cut(cols) }) }
            }
        }
    }
}
