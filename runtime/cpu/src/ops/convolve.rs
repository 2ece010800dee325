//! The causal convolution. A task takes strips of channels through all the tokens.

use std::ops::Range;

use ftc_ir::DType;
use ftc_ir::op::{Convolve, ConvolveGrad};

use crate::indices::checked_positions;
use crate::microkernels::{Filter, KernelTable};
use crate::view::{View, pieces};
use crate::workers::Workers;
use crate::{BadIndex, Launch, Tensor};

/// The weight and the bias, or their gradient sums.
#[derive(Clone, Copy)]
struct Parameters {
    weight: View,
    bias: Option<View>,
    silu: bool,
}

/// Room for a strip of the weight in f32, laid out as it is stored.
type Staged = [f32; Filter::STRIP * Convolve::MAX_TAPS];

fn row_of(floats: &mut [f32], len: usize) -> View {
    View::dense(floats[..len].as_mut_ptr().cast(), DType::F32, 1, len)
}

/// The lag and channel of each element of a strip of the weight.
fn places(taps: usize, channels: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..channels).flat_map(move |channel| (0..taps).rev().map(move |lag| (lag, channel)))
}

impl Parameters {
    fn new(op: Convolve, tensors: &[Tensor]) -> Self {
        Self { weight: View::from(&tensors[0]), bias: op.bias.then(|| View::from(&tensors[1])), silu: op.silu }
    }

    unsafe fn read(self, table: &KernelTable, strip: Range<usize>) -> Filter {
        let (weight, mut filter) =
            (self.weight.cut_rows(strip.clone()).flat(), Filter { silu: self.silu, ..Filter::zeros(self.weight.cols) });
        let mut staged: Staged = [0.0; _];
        // SAFETY: each copy is between views of one shape, to f32.
        unsafe {
            (table.typed.widen)(weight, row_of(&mut staged, weight.cols), None);
            if let Some(bias) = self.bias {
                (table.typed.widen)(bias.cut_cols(strip.clone()), row_of(&mut filter.bias, strip.len()), None);
            }
        }
        for ((lag, channel), value) in places(filter.taps, strip.len()).zip(staged) {
            filter.weights[lag][channel] = value;
        }
        filter
    }

    /// `table` is that for f32.
    unsafe fn add(self, table: &KernelTable, strip: Range<usize>, mut gradients: Filter) {
        let (weight, mut staged): (_, Staged) = (self.weight.cut_rows(strip.clone()).flat(), [0.0; _]);
        for ((lag, channel), value) in places(gradients.taps, strip.len()).zip(&mut staged) {
            *value = gradients.weights[lag][channel];
        }
        // SAFETY: each addition is between f32 views of one shape, and the strip is this task's alone.
        unsafe {
            (table.typed.add_into)(row_of(&mut staged, weight.cols), weight, None);
            if let Some(bias) = self.bias {
                (table.typed.add_into)(row_of(&mut gradients.bias, strip.len()), bias.cut_cols(strip), None);
            }
        }
    }
}

pub unsafe fn forward(workers: &mut Workers, op: Convolve, launch: &Launch) -> Result<(), BadIndex> {
    let [x, positions, y] = [&launch.inputs[0], &launch.inputs[1], &launch.outputs[0]].map(View::from);
    let (table, parameters) = (workers.kernels.of(x.dtype), Parameters::new(op, &launch.inputs[2..]));
    // SAFETY: the positions are an operand of this launch.
    let positions = unsafe { checked_positions(positions) }?;
    workers.split_cols(x, &|channels| {
        for strip in pieces(channels, Filter::STRIP) {
            let [x, y] = [x, y].map(|whole| whole.cut_cols(strip.clone()));
            // SAFETY: the shapes are the op's, the positions are checked, and the strip is this task's alone.
            unsafe { (table.typed.convolve)(&parameters.read(table, strip), x, positions, y) }
        }
    });
    Ok(())
}

pub unsafe fn backward(workers: &mut Workers, op: ConvolveGrad, launch: &Launch) -> Result<(), BadIndex> {
    let [dy, x, positions] = [0, 1, 2].map(|input| View::from(&launch.inputs[input]));
    let (dx, parameters) = (View::from(&launch.outputs[0]), Parameters::new(op.forward, &launch.inputs[3..]));
    let sums = op.trains.then(|| Parameters::new(op.forward, &launch.outputs[1..]));
    let (table, wide) = (workers.kernels.of(x.dtype), &workers.kernels.f32);
    // SAFETY: the positions are an operand of this launch.
    let positions = unsafe { checked_positions(positions) }?;
    workers.split_cols(x, &|channels| {
        for strip in pieces(channels, Filter::STRIP) {
            let [dy, x, dx] = [dy, x, dx].map(|whole| whole.cut_cols(strip.clone()));
            let mut gradients = sums.map(|sums| Filter::zeros(sums.weight.cols));
            // SAFETY: the shapes are the op's, the positions are checked, and the strip is this task's alone.
            unsafe {
                let filter = parameters.read(table, strip.clone());
                (table.typed.convolve_grad)(&filter, [dy, x], positions, dx, gradients.as_mut());
                if let Some((sums, gradients)) = sums.zip(gradients) {
                    sums.add(wide, strip, gradients);
                }
            }
        }
    });
    Ok(())
}
