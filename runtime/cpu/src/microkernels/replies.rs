//! Loops for writing replies, which read each weight or key once, where it lies.

use super::ahead::prefetch;
use super::softmax::Running;
use crate::simd::math::{across, exp, max_lanes, sum_lanes, tanh, total, transpose_quads};
use crate::simd::{Element, MAX_LANES, Simd, for_vectors};
use crate::view::{CACHE_LINE, View};

/// The most keys that [`attend`] takes.
pub const KEYS: usize = 64;
/// How far ahead of a product its weights are fetched.
const LEAD_BYTES: usize = 8 << 10;

/// Adds the dot product of the f32 row `x` with each row of `rows` to `sums`, which has room for three more.
#[inline(always)]
pub unsafe fn add_dots<S: Simd, E: Element>(x: View, rows: View, sums: &mut [f32]) {
    // SAFETY: the terms are the same.
    unsafe { add_dots_fetching::<S, E>(x, rows, sums, rows.address(0, 0).addr() + LEAD_BYTES) }
}

/// Meanwhile it prefetches as many bytes as it reads, from the address `ahead` on.
#[inline(always)]
unsafe fn add_dots_fetching<S: Simd, E: Element>(x: View, rows: View, sums: &mut [f32], ahead: usize) {
    let x = x.row::<f32>(0);
    for first in (0..rows.rows).step_by(4) {
        let row = |number: usize| rows.row::<E>((first + number).min(rows.rows - 1));
        let (four, mut dots) = ([row(0), row(1), row(2), row(3)], [S::splat(0.0); 4]);
        let ahead = ahead + first * rows.cols * size_of::<E>();
        // SAFETY: each vector lies in `x` and in a row of `rows`.
        unsafe {
            for_vectors!(S, rows.cols, |at, count| {
                let (x, bytes) = (S::read(x.add(at), count), 4 * S::LANES * size_of::<E>());
                for line in (0..bytes).step_by(CACHE_LINE) {
                    prefetch(ahead + 4 * at * size_of::<E>() + line);
                }
                for (dot, row) in dots.iter_mut().zip(four) {
                    *dot = S::read(row.add(at), count).mul_add(x, *dot);
                }
            });
        }
        let [a, b, c, d] = transpose_quads(dots);
        let (mut quad, mut lanes) = ((a + b) + (c + d), [0.0; MAX_LANES]);
        for level in 2..S::LANES.ilog2() {
            quad = quad + across(quad, 1 << level);
        }
        // SAFETY: no vector is longer than the array.
        unsafe { quad.store(lanes.as_mut_ptr()) };
        sums[first..first + 4].iter_mut().zip(lanes).for_each(|(sum, dot)| *sum += dot);
    }
}

/// Takes up to [`KEYS`] keys and values into one query's running softmax and its `sums`. That and `q` are f32 rows.
/// `ahead` is the address of a part of the cache that a later query reads.
#[inline(always)]
pub unsafe fn attend<S: Simd, E: Element>(
    [q, keys, values]: [View; 3],
    (scale, cap): (f32, Option<f32>),
    running: &mut Running,
    sums: View,
    ahead: usize,
) {
    let mut scores = [0.0; KEYS + MAX_LANES];
    // SAFETY: the caller vouches for the views, and `scores` has room to end on a whole vector.
    unsafe {
        add_dots_fetching::<S, E>(q, keys, &mut scores, ahead);
        let vectors = || (0..keys.rows).step_by(S::LANES);
        for at in vectors() {
            let mut score = S::load(scores.as_ptr().add(at)) * S::splat(scale);
            if let Some(cap) = cap {
                score = tanh(score * S::splat(cap.recip())) * S::splat(cap);
            }
            score.store(scores.as_mut_ptr().add(at));
        }
        scores[keys.rows..][..MAX_LANES].fill(f32::NEG_INFINITY);
        let (mut top, mut sum) = (S::splat(running.max), S::splat(0.0));
        for at in vectors() {
            top = S::load(scores.as_ptr().add(at)).max(top);
        }
        top = max_lanes(top);
        for at in vectors() {
            let weight = exp(S::load(scores.as_ptr().add(at)) - top);
            weight.store(scores.as_mut_ptr().add(at));
            sum = sum + weight;
        }
        let fade = exp(S::splat(running.max) - top);
        *running = Running { max: top.first(), sum: running.sum * fade.first() + sum_lanes(sum).first() };
        let (weights, mut first) = (&scores[..keys.rows], 0);
        while first + 4 * S::LANES <= sums.cols {
            add_weighted::<S, E, 4>(weights, values, fade, sums, first, S::LANES);
            first += 4 * S::LANES;
        }
        for_vectors!(S, sums.cols - first, |at, count| {
            add_weighted::<S, E, 1>(weights, values, fade, sums, first + at, count);
        });
    }
}

/// `sums = fade · sums + weights · values`, for `N` vectors of `count` columns from `first` on.
#[inline(always)]
unsafe fn add_weighted<S: Simd, E: Element, const N: usize>(
    weights: &[f32],
    values: View,
    fade: S,
    sums: View,
    first: usize,
    count: usize,
) {
    let (target, mut totals) = (sums.row::<f32>(0).wrapping_add(first), [S::splat(0.0); N]);
    // SAFETY: the caller vouches for these columns of both views, and `values` has a row for each weight.
    unsafe {
        for (row, weight) in weights.iter().enumerate() {
            for (vector, total) in totals.iter_mut().enumerate() {
                let value = S::read(values.row::<E>(row).add(first + vector * S::LANES), count);
                *total = value.mul_add(S::splat(*weight), *total);
            }
        }
        for (vector, total) in totals.into_iter().enumerate() {
            let target = target.add(vector * S::LANES);
            S::read(target, count).mul_add(fade, total).write(target, count);
        }
    }
}

/// The sum of those `weights` that are at least the float with the bits `bound`.
#[inline(always)]
fn mass<S: Simd>(weights: &[f32], bound: u32) -> f64 {
    total::<S>(
        weights.len(),
        #[inline(always)]
        |at, count, sum| {
            // SAFETY: the vector lies in the slice.
            let weight = unsafe { S::read(weights.as_ptr().add(at), count) };
            sum + weight.if_below(S::bits(bound), S::splat(0.0), weight)
        },
    )
}

/// One row of `op::Sample`. `weights` is as long as `logits`.
#[inline(always)]
pub fn sample<S: Simd>(logits: &[f32], [draw, temperature, top_p]: [f32; 3], weights: &mut [f32]) -> Option<usize> {
    let (mut tops, mut flaws, whole) = (S::splat(f32::MIN), S::splat(0.0), logits.chunks_exact(S::LANES));
    let rest = whole.remainder();
    for vector in whole {
        // SAFETY: the chunk is a vector.
        let logit = unsafe { S::load(vector.as_ptr()) };
        (tops, flaws) = (logit.max(tops), logit.mul_add(S::splat(0.0), flaws));
    }
    let top = rest.iter().fold(max_lanes(tops).first(), |top, logit| top.max(*logit));
    (sum_lanes(flaws).first() == 0.0 && rest.iter().all(|logit| logit.is_finite())).then_some(())?;
    if temperature == 0.0 {
        return logits.iter().position(|logit| *logit == top);
    }
    let weights = &mut weights[..logits.len()];
    // SAFETY: each vector lies in both slices.
    for_vectors!(S, logits.len(), |at, count| unsafe {
        let logit = S::read(logits.as_ptr().add(at), count);
        exp((logit - S::splat(top)) / S::splat(temperature)).write(weights.as_mut_ptr().add(at), count)
    });
    // Positive floats are in the order of their bits, so the bound is found a bit at a time.
    let (wanted, mut bound) = (f64::from(top_p) * mass::<S>(weights, 0), 0);
    for bit in (0..30).rev().filter(|_| top_p < 1.0) {
        bound |= u32::from(mass::<S>(weights, bound | 1 << bit) >= wanted) << bit;
    }
    let (mut rest, mut last) = (f64::from(draw) * mass::<S>(weights, bound), None);
    for (token, weight) in weights.iter().enumerate().filter(|(_, weight)| weight.to_bits() >= bound.max(1)) {
        (rest, last) = (rest - f64::from(*weight), Some(token));
        if rest < 0.0 {
            break;
        }
    }
    last
}
