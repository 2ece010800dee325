//! Softmax and its gradient, over a row of logits or a band of attention scores.
//!
//! A maximum may lose a NaN, but the NaN then reaches the sum through its own exponential.

use std::ops::Range;

use half::bf16;

use super::ahead::prefetch;
use crate::simd::math::{dropout_hashes, exp, exps, max_lanes, sum_lanes, tanh};
use crate::simd::{Element, MAX_LANES, Simd, for_vectors};
use crate::view::{View, pieces};

/// The columns of a band that one query sees, and the dropout seed that makes column 0 channel 0.
#[derive(Clone, Copy, Default)]
pub struct KeyRange {
    /// The first column and the count, before the query's gap and after it.
    pub runs: [[u32; 2]; 2],
    pub seed: u32,
}

pub struct KeyRanges<'a> {
    pub rows: &'a [KeyRange],
    /// The threshold, and the factor on what is kept.
    pub dropout: Option<(u32, f32)>,
    /// That which the scores have been put under.
    pub cap: Option<f32>,
}

/// A softmax so far: the largest score, and the sum of exponentials measured from it.
#[derive(Clone, Copy)]
pub struct Running {
    pub max: f32,
    pub sum: f32,
}

impl Running {
    /// The maximum is finite, so that a band in which the query sees nothing changes nothing.
    pub const EMPTY: Self = Self { max: f32::MIN, sum: 0.0 };
}

impl KeyRange {
    /// `scores` where the query sees the vector at column `at`, and minus infinity elsewhere.
    #[inline(always)]
    fn hide<S: Simd>(self, at: usize, scores: S) -> S {
        let mut shown = S::splat(f32::NEG_INFINITY);
        for [first, count] in self.runs {
            let offsets = S::lane_numbers().wrapping_add(S::bits((at as u32).wrapping_sub(first)));
            shown = offsets.if_below(S::bits(count), scores, shown);
        }
        shown
    }

    #[inline(always)]
    fn hides_any_of(self, width: usize) -> bool {
        ((self.runs[0][1] + self.runs[1][1]) as usize) < width
    }
}

/// Gives `take` the exponential of each vector that `exponent` makes, in order, from the offsets in `range`.
#[inline(always)]
fn each_exp<S: Simd>(range: Range<usize>, exponent: impl Fn(usize) -> S, mut take: impl FnMut(usize, S)) {
    const ABREAST: usize = 4;
    let mut at = range.start;
    while at + ABREAST * S::LANES <= range.end {
        let mut exponents = [S::splat(0.0); ABREAST];
        for (vector, own) in exponents.iter_mut().enumerate() {
            *own = exponent(at + vector * S::LANES);
        }
        for power in exps(exponents) {
            take(at, power);
            at += S::LANES;
        }
    }
    for at in (at..range.end).step_by(S::LANES) {
        take(at, exp(exponent(at)));
    }
}

/// Stores a vector in a matrix of the type that the microkernel multiplies.
#[inline(always)]
unsafe fn store_packed<S: Simd>(value: S, to: View, row: usize, at: usize) {
    // SAFETY: the caller vouches for the vector.
    unsafe {
        if S::PAIRED {
            bf16::store(value, to.row::<bf16>(row).add(at))
        } else {
            value.store(to.row::<f32>(row).add(at))
        }
    }
}

/// Makes each score `s` into `cap · tanh(s / cap)`.
#[inline(always)]
pub unsafe fn cap<S: Simd>(scores: View, cap: f32) {
    let (inverse, cap) = (S::splat(cap.recip()), S::splat(cap));
    for row in (0..scores.rows).map(|row| scores.row::<f32>(row)) {
        // SAFETY: each vector lies in the row.
        for_vectors!(S, scores.cols, |at, count| unsafe {
            (tanh(S::read(row.add(at), count) * inverse) * cap).write(row.add(at), count)
        });
    }
}

/// Turns the gradient of up to a vector of `scores` into that of the scores before any cap.
#[inline(always)]
unsafe fn through_cap<S: Simd>(gradient: S, cap: Option<f32>, scores: *const f32, count: usize) -> S {
    let Some(cap) = cap else { return gradient };
    // SAFETY: the caller vouches for `count` scores.
    let share = unsafe { S::read(scores, count) } * S::splat(cap.recip());
    gradient * (S::splat(1.0) - share * share)
}

/// Takes a band of scores into each row's running softmax. Writes the band's unnormalized `weights`, cleared by
/// dropout but not scaled, and rescales the f32 `sums` of earlier bands to the new maximum.
///
/// Every row of every view has room to end on a whole vector.
#[inline(always)]
pub unsafe fn weigh<S: Simd>(scores: View, key_ranges: &KeyRanges, running: &mut [Running], sums: View, weights: View) {
    let (width, dropout) = (scores.cols.next_multiple_of(S::LANES), key_ranges.dropout);
    // SAFETY: there is a range of keys for each row of the views, whose rows have room for whole vectors.
    unsafe {
        // All the maxima come first, so that the rows' long chains of latency overlap.
        let mut shrinks = [0.0; MAX_LANES];
        for (row, (keys, running)) in key_ranges.rows.iter().zip(&mut *running).enumerate() {
            let scores = scores.row::<f32>(row);
            let [mut even, mut odd] = [S::splat(running.max); 2];
            for at in (0..width).step_by(S::LANES) {
                let mut score = S::load(scores.add(at));
                if keys.hides_any_of(width) {
                    score = keys.hide(at, score);
                    score.store(scores.add(at));
                }
                (even, odd) = (odd, score.max(even));
            }
            let max = max_lanes(even.max(odd)).first();
            (shrinks[row], running.max) = (running.max - max, max);
        }
        for shrinks in shrinks.chunks_exact_mut(S::LANES).take(key_ranges.rows.len().div_ceil(S::LANES)) {
            exp(S::load(shrinks.as_ptr())).store(shrinks.as_mut_ptr());
        }
        for (row, ((keys, running), shrink)) in key_ranges.rows.iter().zip(running).zip(shrinks).enumerate() {
            let (max, mut sum) = (S::splat(running.max), S::splat(0.0));
            each_exp(
                0..width,
                #[inline(always)]
                |at| S::load(scores.row::<f32>(row).add(at)) - max,
                #[inline(always)]
                |at, mut weight| {
                    sum = sum + weight;
                    if let Some((threshold, _)) = dropout {
                        let hashes = dropout_hashes::<S>(keys.seed, at);
                        weight = hashes.if_below(S::bits(threshold), S::splat(0.0), weight);
                    }
                    store_packed(weight, weights, row, at);
                },
            );
            running.sum = running.sum * shrink + sum_lanes(sum).first();
            for at in (0..sums.cols).step_by(S::LANES) {
                let sum = sums.row::<f32>(row).add(at);
                (S::load(sum) * S::splat(shrink)).store(sum);
            }
        }
    }
}

/// `to = scale · sums`, over the sum of each row's finished softmax.
#[inline(always)]
pub unsafe fn normalize<S: Simd, E: Element>(sums: View, running: &[Running], scale: f32, to: View) {
    for (row, running) in running.iter().enumerate() {
        let factor = S::splat(scale / running.sum);
        // SAFETY: the views have one shape, with a row for each softmax.
        unsafe {
            for_vectors!(S, to.cols, |at, count| {
                (S::read(sums.row::<f32>(row).add(at), count) * factor).write(to.row::<E>(row).add(at), count);
            });
        }
    }
}

/// Recomputes a band's `weights`, after dropout, and turns their gradient into that of the scores.
/// Two f32 columns hold each row's log-sum-exp and its `dy · out`. The other views are as for [`weigh`].
#[inline(always)]
pub unsafe fn weigh_grad<S: Simd>(
    scores: View,
    dweights: View,
    key_ranges: &KeyRanges,
    [lse, means]: [View; 2],
    weights: View,
    dscores: View,
) {
    let (width, dropout) = (scores.cols.next_multiple_of(S::LANES), key_ranges.dropout);
    for (row, &keys) in key_ranges.rows.iter().enumerate() {
        // SAFETY: both columns have the row.
        let (lse, mean) = unsafe { (*lse.row::<f32>(row), *means.row::<f32>(row)) };
        // SAFETY: there is a range of keys for each row of the views, whose rows have room for whole vectors.
        unsafe {
            each_exp(
                0..width,
                #[inline(always)]
                |at| {
                    let score = S::load(scores.row::<f32>(row).add(at));
                    (if keys.hides_any_of(width) { keys.hide(at, score) } else { score }) - S::splat(lse)
                },
                #[inline(always)]
                |at, probability| {
                    let (mut weight, mut dweight) = (probability, S::load(dweights.row::<f32>(row).add(at)));
                    if let Some((threshold, scale)) = dropout {
                        let hashes = dropout_hashes::<S>(keys.seed, at);
                        let factor = hashes.if_below(S::bits(threshold), S::splat(0.0), S::splat(scale));
                        (weight, dweight) = (weight * factor, dweight * factor);
                    }
                    store_packed(weight, weights, row, at);
                    let (dscore, score) = (probability * (dweight - S::splat(mean)), scores.row::<f32>(row).add(at));
                    store_packed(through_cap(dscore, key_ranges.cap, score, S::LANES), dscores, row, at);
                },
            );
        }
    }
}

/// Reads up to a vector of logits. The other lanes are minus infinity.
#[inline(always)]
unsafe fn read_logits<S: Simd>(from: *const f32, count: usize) -> S {
    // SAFETY: the caller vouches for `count` logits.
    KeyRange { runs: [[0, count as u32], [0, 0]], seed: 0 }.hide(0, unsafe { S::read(from, count) })
}

/// Of one row. The row after it is fetched meanwhile, since a chunk of logits is too large for the cache.
#[inline(always)]
pub unsafe fn log_sum_exp<S: Simd>(logits: View) -> f64 {
    let (len, next, logits) = (logits.cols, logits.row::<f32>(1), logits.row::<f32>(0));
    let [mut even, mut odd] = [S::splat(f32::MIN); 2];
    // SAFETY: each vector lies in the row.
    unsafe {
        for_vectors!(S, len, |at, count| (even, odd) = (odd, read_logits::<S>(logits.add(at), count).max(even)));
        let max = max_lanes(even.max(odd));
        let whole = len - len % S::LANES;
        let mut sum = f64::from(sum_lanes(exp(read_logits::<S>(logits.add(whole), len - whole) - max)).first());
        // An f32 sum takes only a few terms before it joins the f64 one, so the error does not grow with the row.
        for block in pieces(0..whole, 32 * S::LANES) {
            let mut part = S::splat(0.0);
            each_exp(
                block,
                #[inline(always)]
                |at| S::load(logits.add(at)) - max,
                #[inline(always)]
                |at, power| {
                    prefetch(next.wrapping_add(at).addr());
                    part = part + power;
                },
            );
            sum += f64::from(sum_lanes(part).first());
        }
        f64::from(max.first()) + sum.ln()
    }
}

/// `to = dlogp · (one-hot(target) - softmax(logits))`, for one row, in which the target lies. With a `cap`, which
/// the logits are under, it is the gradient of the logits before that.
#[inline(always)]
pub unsafe fn logits_grad<S: Simd, E: Element>(
    logits: View,
    cap: Option<f32>,
    lse: f32,
    target: usize,
    dlogp: f32,
    to: View,
) {
    let (len, logits, next, to) = (logits.cols, logits.row::<f32>(0), to.row::<E>(1), to.row::<E>(0));
    // SAFETY: the target and each vector lie in both rows.
    unsafe {
        let (whole, lses, factor) = (len - len % S::LANES, S::splat(lse), S::splat(-dlogp));
        each_exp(
            0..whole,
            #[inline(always)]
            |at| S::load(logits.add(at)) - lses,
            #[inline(always)]
            |at, probability| {
                prefetch(next.wrapping_add(at).addr());
                E::store(through_cap(probability * factor, cap, logits.add(at), S::LANES), to.add(at));
            },
        );
        let rest = exp(S::read(logits.add(whole), len - whole) - lses) * factor;
        through_cap(rest, cap, logits.add(whole), len - whole).write(to.add(whole), len - whole);
        let own = S::splat(-dlogp * (*logits.add(target) - lse).exp_m1());
        through_cap(own, cap, logits.add(target), 1).write(to.add(target), 1);
    }
}
