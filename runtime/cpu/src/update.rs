//! The optimizer's update.

use std::ops::Range;

use ftc_ir::{DType, op};

use crate::Launch;
use crate::microkernels::{Kernels, Moments, Step};
use crate::view::{CACHE_LINE, View};
use crate::workers::Workers;

/// One launch of the optimizer, of which any elements can be made at any time.
pub struct Update {
    whole: Step,
    /// The elements from here on do not decay.
    decay_end: usize,
}

impl Update {
    pub fn new(op: op::Update, launch: &Launch) -> Self {
        let (scalars, output) = (launch.scalars, |index: usize| View::from(&launch.outputs[index]));
        let mut whole = Step {
            masters: output(0),
            gradient: output(1),
            moments: None,
            working: op.working.map(|_| output(op.states())),
            gradient_scale: scalars.gradient_scale,
            decay: 0.0,
            rate: scalars.learning_rate,
        };
        let Some(adamw) = op.adamw else { return Self { whole, decay_end: 0 } };
        let (rate, betas) = (f64::from(scalars.learning_rate), [adamw.beta1.0, adamw.beta2.0]);
        let [first_bias, second_bias] = betas.map(|beta| 1.0 - beta.powf(scalars.step as f64));
        (whole.rate, whole.decay) = ((rate / first_bias) as f32, (rate * adamw.weight_decay.0) as f32);
        whole.moments = Some(Moments {
            views: [2, 3].map(output),
            old: betas.map(|beta| beta as f32),
            new: betas.map(|beta| (1.0 - beta) as f32),
            correction: second_bias.sqrt().recip() as f32,
            eps: adamw.eps.0 as f32,
        });
        Self { whole, decay_end: adamw.decay_end.saturating_sub(scalars.shard.saturating_mul(whole.masters.cols)) }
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
        for (cols, decay) in [(cols.start..middle, self.whole.decay), (middle..cols.end, 0.0)] {
            if !cols.is_empty() {
                // SAFETY: the caller vouches for the columns.
                unsafe { update(&Step { decay, ..self.whole.cut(cols) }) }
            }
        }
    }
}
