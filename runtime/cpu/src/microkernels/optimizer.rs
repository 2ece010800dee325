//! One optimizer step over a run of elements.

use std::ops::Range;

use crate::simd::{Element, Simd, for_vectors};
use crate::view::View;

/// Every view is one row of one length, and all but `working` are f32.
#[derive(Clone, Copy)]
pub struct Step {
    pub masters: View,
    pub gradient: View,
    pub moments: Option<Moments>,
    pub working: Option<View>,
    pub gradient_scale: f32,
    /// The share of each master that decays away.
    pub decay: f32,
    /// The learning rate, over the first moment's bias correction if there is one.
    pub rate: f32,
}

#[derive(Clone, Copy)]
pub struct Moments {
    pub views: [View; 2],
    /// For each, the weights of its old value and of the new term.
    pub old: [f32; 2],
    pub new: [f32; 2],
    /// One over the root of the second moment's bias correction.
    pub correction: f32,
    pub eps: f32,
}

impl Step {
    pub fn views(&self) -> impl Iterator<Item = View> {
        let moments = self.moments.iter().flat_map(|moments| moments.views);
        [self.masters, self.gradient].into_iter().chain(moments).chain(self.working)
    }

    #[inline]
    pub fn cut(&self, cols: Range<usize>) -> Self {
        let cut = |view: View| view.cut_cols(cols.clone());
        let moments = self.moments.map(|moments| Moments { views: moments.views.map(cut), ..moments });
        let (masters, gradient, working) = (cut(self.masters), cut(self.gradient), self.working.map(cut));
        Self { masters, gradient, moments, working, ..*self }
    }
}

#[inline(always)]
pub unsafe fn update<S: Simd, E: Element>(step: &Step) {
    // A copy, since the stores below might otherwise change what the loop reads from `step`.
    let Step { masters, gradient, moments, working, gradient_scale, decay, rate } = *step;
    // SAFETY: each vector lies in every view.
    unsafe {
        for_vectors!(S, masters.cols, |at, count| {
            let (master, gradient) = (masters.row::<f32>(0).add(at), gradient.row::<f32>(0).add(at));
            let (before, mut direction) = (S::read(master, count), S::read(gradient, count) * S::splat(gradient_scale));
            if let Some(Moments { views: [first, second], old, new, correction, eps }) = moments {
                let (first, second) = (first.row::<f32>(0).add(at), second.row::<f32>(0).add(at));
                let mean = S::read(first, count).mul_add(S::splat(old[0]), direction * S::splat(new[0]));
                let square = S::read(second, count).mul_add(S::splat(old[1]), direction * S::splat(new[1]) * direction);
                mean.write(first, count);
                square.write(second, count);
                direction = mean / square.sqrt().mul_add(S::splat(correction), S::splat(eps));
            }
            S::splat(0.0).write(gradient, count);
            let after = before - direction.mul_add(S::splat(rate), before * S::splat(decay));
            after.write(master, count);
            if let Some(working) = working {
                after.write(working.row::<E>(0).add(at), count);
            }
        });
    }
}
