//! The optimizer's update.

use std::ops::Range;

use ftc_ir::formula::optimizer::Coefficients;
use ftc_ir::op::MomentFormat;
use ftc_ir::{DType, op};
use ftc_reference::moments::Moment;

use crate::Launch;
use crate::microkernels::{Kernels, UpdateOperands};
use crate::view::{CACHE_LINE, View, pieces};
use crate::workers::Workers;

/// One launch of the optimizer, of which any elements can be made at any time.
pub struct Update {
    whole: UpdateOperands,
    /// The elements from here on do not decay.
    decay_end: usize,
    /// 8-bit moments, which `whole` then lacks, and the step that rounds them.
    coded: Option<([View; 2], u64)>,
}

/// Elements whose 8-bit moments are decoded at a time.
const STRIP: usize = 16 * MomentFormat::BLOCK;

impl Update {
    pub fn new(op: op::Update, launch: &Launch) -> Self {
        let (scalars, output) = (launch.scalars, |index: usize| View::from(&launch.outputs[index]));
        let bias_corrections = op.optimizer.bias_corrections(scalars.step).map(|correction| correction as f32);
        let coded = (op.moments == MomentFormat::EightBit).then(|| ([2, 3].map(output), scalars.step));
        let whole = UpdateOperands {
            optimizer: op.optimizer,
            masters: output(0),
            gradient: output(1),
            moments: std::array::from_fn(|moment| {
                (2 + moment < op.states() && coded.is_none()).then(|| output(2 + moment))
            }),
            working: op.working.map(|_| output(op.states())),
            gradient_scale: if op.optimizer.scales_gradient() { scalars.gradient_scale } else { 1.0 },
            coefficients: Coefficients { rate: scalars.learning_rate, decays: 0.0, bias_corrections },
        };
        Self { whole, decay_end: op.decay_end.saturating_sub(scalars.shard.saturating_mul(whole.masters.cols)), coded }
    }

    pub fn len(&self) -> usize {
        self.whole.masters.cols
    }

    /// Whether its elements can be made in any runs. 8-bit moments go by blocks.
    pub const fn can_wait(&self) -> bool {
        self.coded.is_none()
    }

    /// All the memory that it touches, if it can wait: rows of its length.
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
    /// The launch's memory is valid, and no one else uses these columns of it. With 8-bit moments they are whole blocks.
    pub unsafe fn apply(&self, kernels: &Kernels, cols: Range<usize>) {
        let Some((coded, step)) = self.coded else {
            // SAFETY: the caller vouches for the columns.
            return unsafe { self.step(kernels, &self.whole.cut(cols.clone()), cols.start) };
        };
        let mut strips = [[0.0; STRIP]; 2];
        for cols in pieces(cols, STRIP) {
            let values = strips.each_mut().map(|strip| View::column_of(&mut strip[..cols.len()]).flat());
            let bytes = MomentFormat::EightBit.bytes(cols.start)..MomentFormat::EightBit.bytes(cols.end);
            let moments = || (0..2).map(|at| (Moment::BOTH[at], coded[at].cut_cols(bytes.clone()), values[at]));
            // SAFETY: the caller vouches for the blocks, and the strips are this call's.
            unsafe {
                moments().for_each(|(moment, blocks, values)| (kernels.optimizer.decode)(moment, blocks, values));
                self.step(
                    kernels,
                    &UpdateOperands { moments: values.map(Some), ..self.whole.cut(cols.clone()) },
                    cols.start,
                );
                moments().for_each(|(moment, blocks, values)| (kernels.optimizer.encode)(moment, values, step, blocks));
            }
        }
    }

    /// `operands` start at element `first`.
    unsafe fn step(&self, kernels: &Kernels, operands: &UpdateOperands, first: usize) {
        let update = kernels.of(operands.working.map_or(DType::F32, |working| working.dtype)).exact.update;
        let (middle, end) = (self.decay_end.saturating_sub(first), operands.masters.cols);
        for (cols, decays) in [(0..middle.min(end), 1.0), (middle..end, 0.0)] {
            if !cols.is_empty() {
                let coefficients = Coefficients { decays, ..operands.coefficients };
                // SAFETY: the caller vouches for the operands.
                unsafe { update(&UpdateOperands { coefficients, ..operands.cut(cols) }) }
            }
        }
    }
}
