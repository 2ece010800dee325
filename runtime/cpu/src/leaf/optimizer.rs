//! One optimizer step over a run of elements.

use crate::simd::{Element, Simd, for_vectors};
use crate::view::View;

pub struct Step {
    pub gradient_scale: f32,
    /// The share of each master that decays away.
    pub decay: f32,
    /// The learning rate, over the first moment's bias correction if there is one.
    pub rate: f32,
}

pub struct Moments {
    pub first: View,
    pub second: View,
    pub betas: [f64; 2],
    /// One over the root of the second moment's bias correction.
    pub correction: f32,
    pub eps: f32,
}

/// Every view is one row of one length, and all but `working` are f32.
#[inline(always)]
pub unsafe fn update<S: Simd, E: Element>(
    step: &Step,
    masters: View,
    gradient: View,
    moments: Option<&Moments>,
    working: Option<View>,
) {
    let [gradient_scale, decay, rate] = [S::splat(step.gradient_scale), S::splat(step.decay), S::splat(step.rate)];
    let betas = moments.map_or([0.0; 2], |moments| moments.betas);
    let (old, new) = (betas.map(|beta| beta as f32), betas.map(|beta| (1.0 - beta) as f32));
    // SAFETY: each vector lies in every view.
    unsafe {
        for_vectors!(S, masters.cols, |at, count| {
            let (master, gradient) = (masters.row::<f32>(0).add(at), gradient.row::<f32>(0).add(at));
            let mut direction = S::read(gradient, count) * gradient_scale;
            S::splat(0.0).write(gradient, count);
            if let Some(moments) = moments {
                let (first, second) = (moments.first.row::<f32>(0).add(at), moments.second.row::<f32>(0).add(at));
                let mean = S::read(first, count).mul_add(S::splat(old[0]), direction * S::splat(new[0]));
                let square = S::read(second, count).mul_add(S::splat(old[1]), direction * S::splat(new[1]) * direction);
                mean.write(first, count);
                square.write(second, count);
                direction = mean / square.sqrt().mul_add(S::splat(moments.correction), S::splat(moments.eps));
            }
            let before = S::read(master, count);
            let after = before - direction.mul_add(rate, before * decay);
            after.write(master, count);
            if let Some(working) = working {
                after.write(working.row::<E>(0).add(at), count);
            }
        });
    }
}
