//! One optimizer step over a run of elements.

use std::ops::{Add, Div, Mul, Range, Sub};

use ftc_ir::formula::optimizer::{Coefficients, Number, Optimizer};
use ftc_reference::moments::{self, BLOCK, Block, Moment};

use crate::simd::{Element, Simd, for_vectors};
use crate::view::View;

/// Every view is one row of one length, and all but `working` are f32.
#[derive(Clone, Copy)]
pub struct UpdateOperands {
    pub optimizer: Optimizer,
    pub masters: View,
    pub gradient: View,
    pub moments: [Option<View>; Optimizer::MAX_MOMENTS],
    pub working: Option<View>,
    pub gradient_scale: f32,
    pub coefficients: Coefficients<f32>,
}

impl UpdateOperands {
    pub fn views(&self) -> impl Iterator<Item = View> {
        [self.masters, self.gradient].into_iter().chain(self.moments.into_iter().flatten()).chain(self.working)
    }

    #[inline]
    pub fn cut(&self, cols: Range<usize>) -> Self {
        let cut = |view: View| view.cut_cols(cols.clone());
        let (masters, gradient, working) = (cut(self.masters), cut(self.gradient), self.working.map(cut));
        Self { masters, gradient, moments: self.moments.map(|moment| moment.map(cut)), working, ..*self }
    }
}

/// A vector as the optimizers take it.
#[derive(Clone, Copy)]
struct Lanes<S>(S);

macro_rules! operators {
    ($($operator:ident: $method:ident),*) => {$(
        impl<S: Simd> $operator for Lanes<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0.$method(other.0))
            }
        }
    )*};
}

operators!(Add: add, Sub: sub, Mul: mul, Div: div);

impl<S: Simd> Number for Lanes<S> {
    #[inline(always)]
    fn constant(self, number: f64) -> Self {
        Self(S::splat(number as f32))
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(self.0.sqrt())
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(self.0.mul_add(factor.0, addend.0))
    }
}

#[inline(always)]
pub unsafe fn update<S: Simd, E: Element>(operands: &UpdateOperands) {
    // A copy, since the stores below might otherwise change what the loop reads from `operands`.
    let UpdateOperands { optimizer, masters, gradient, moments, working, gradient_scale, coefficients } = *operands;
    let Coefficients { rate, decays, bias_corrections: [first, second] } = coefficients;
    let bias_corrections = [Lanes(S::splat(first)), Lanes(S::splat(second))];
    let coefficients = Coefficients { rate: Lanes(S::splat(rate)), decays: Lanes(S::splat(decays)), bias_corrections };
    let (stored, zero) = ([Some(masters), moments[0], moments[1]], S::splat(0.0));
    // SAFETY: each vector lies in every view.
    unsafe {
        for_vectors!(S, masters.cols, |at, count| {
            let mut state = [Lanes(zero); 1 + Optimizer::MAX_MOMENTS];
            for number in 0..stored.len() {
                if let Some(view) = stored[number] {
                    state[number] = Lanes(S::read(view.row::<f32>(0).add(at), count));
                }
            }
            let gradient = gradient.row::<f32>(0).add(at);
            let state = optimizer.step(state, Lanes(S::read(gradient, count) * S::splat(gradient_scale)), coefficients);
            zero.write(gradient, count);
            for number in 0..stored.len() {
                if let Some(view) = stored[number] {
                    state[number].0.write(view.row::<f32>(0).add(at), count);
                }
            }
            if let Some(working) = working {
                state[0].0.write(working.row::<E>(0).add(at), count);
            }
        });
    }
}

#[inline(always)]
pub unsafe fn squares<S: Simd>(x: View) -> f64 {
    // SAFETY: the view is one row of f32.
    let (runs, rest) = unsafe { x.elements::<f32>() }.as_chunks::<32>();
    let mut sums = [0.0; 32];
    let mut add = |run: &[f32]| sums.iter_mut().zip(run).for_each(|(sum, x)| *sum += f64::from(*x) * f64::from(*x));
    for run in runs {
        add(run);
    }
    add(rest);
    sums.iter().sum()
}

/// Of whole blocks, as is [`encode`].
#[inline(always)]
pub unsafe fn decode<S: Simd>(moment: Moment, blocks: View, values: View) {
    for block in 0..values.cols / BLOCK {
        // SAFETY: both views have this block.
        unsafe {
            moments::decode(
                moment,
                &*blocks.row::<u8>(0).cast::<Block>().add(block),
                &mut *values.row::<f32>(0).cast::<[f32; BLOCK]>().add(block),
            )
        }
    }
}

#[inline(always)]
pub unsafe fn encode<S: Simd>(moment: Moment, values: View, step: u64, blocks: View) {
    for block in 0..values.cols / BLOCK {
        // SAFETY: both views have this block.
        unsafe {
            moments::encode(
                moment,
                &*values.row::<f32>(0).cast::<[f32; BLOCK]>().add(block),
                step,
                &mut *blocks.row::<u8>(0).cast::<Block>().add(block),
            )
        }
    }
}
