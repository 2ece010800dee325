//! Functions of vectors that are built from the primitives, and so are the same on every ISA.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use ftc_ir::op::Dropout;

use super::{Simd, Table, for_vectors};

/// The nearest bf16, ties to even, in the low half of each lane. A NaN stays one.
#[inline(always)]
pub fn bf16_bits<S: Simd>(x: S) -> S {
    let half = x.shift_right(16).and(S::bits(1)).wrapping_add(S::bits(0x7fff));
    x.if_nan(S::splat(f32::NAN), x.wrapping_add(half)).shift_right(16)
}

/// Rounds to the precision of bf16 by adding and removing a number whose last place is that precision.
/// It is exact for zero and for normal numbers below 2¹¹¹, and leaves no larger number finite.
#[inline(always)]
pub fn bf16_precision<S: Simd>(x: S) -> S {
    const LIFT: f32 = 1.5 * 65536.0;
    let power = x.and(S::splat(f32::INFINITY));
    power.mul_add(S::splat(-LIFT), power.mul_add(S::splat(LIFT), x))
}

/// `eˣ` for `x` up to 89, to about one unit in the last place. It is zero below -87.7 and infinite above 88.4.
#[inline(always)]
pub fn exp<S: Simd>(x: S) -> S {
    exps([x])[0]
}

/// [`exp`] of several vectors, in step. One alone is a chain too long for the core to overlap with the next.
#[inline(always)]
pub fn exps<S: Simd, const N: usize>(mut x: [S; N]) -> [S; N] {
    // Adding this rounds to a whole number, and leaves that number's biased exponent in the low bits.
    const ROUNDER: f32 = 1.5 * 8_388_608.0 + 127.0;
    // The high part of ln 2 has so few bits that its multiples are exact.
    const LN2_HIGH: f32 = 355.0 / 512.0;
    const LN2_LOW: f32 = (std::f64::consts::LN_2 - LN2_HIGH as f64) as f32;
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let (mut rounded, mut series) = (x, [S::splat(1.0 / 5040.0); N]);
    for (x, rounded) in x.iter_mut().zip(&mut rounded) {
        *x = S::splat(-88.0).max(*x);
        *rounded = x.mul_add(S::splat(LOG2_E), S::splat(ROUNDER));
    }
    for (x, rounded) in x.iter_mut().zip(rounded) {
        let twos = rounded - S::splat(ROUNDER);
        *x = twos.mul_add(S::splat(-LN2_LOW), twos.mul_add(S::splat(-LN2_HIGH), *x));
    }
    for coefficient in TAYLOR {
        for (series, rest) in series.iter_mut().zip(x) {
            *series = series.mul_add(rest, S::splat(coefficient));
        }
    }
    for (series, rounded) in series.iter_mut().zip(rounded) {
        *series = *series * rounded.shift_left(23);
    }
    series
}

#[inline(always)]
pub fn sigmoid<S: Simd>(x: S) -> S {
    S::splat(1.0) / (S::splat(1.0) + exp(S::splat(0.0) - S::splat(-89.0).max(x)))
}

/// Near 0 it is a series, since `1 - e^-2|x|` has lost its digits there.
#[inline(always)]
pub fn tanh<S: Simd>(x: S) -> S {
    let (one, sign) = (S::splat(1.0), x.and(S::splat(-0.0)));
    let (size, mut series) = (x.xor(sign), S::splat(0.0));
    for coefficient in [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0] {
        series = series.mul_add(x * x, S::splat(coefficient));
    }
    let small = exp(size * S::splat(-2.0));
    size.if_below(S::splat(0.25), series * x, ((one - small) / (one + small)).xor(sign))
}

/// `silu(x)` and its derivative.
#[inline(always)]
pub fn silu<S: Simd>(x: S) -> (S, S) {
    let gate = sigmoid(x);
    let value = x * gate;
    (value, value.mul_add(S::splat(1.0) - gate, gate))
}

/// `b` if either is NaN.
#[inline(always)]
pub fn min<S: Simd>(a: S, b: S) -> S {
    let sign = S::splat(-0.0);
    a.xor(sign).max(b.xor(sign)).xor(sign)
}

/// 1 for a positive number, else 0. A NaN stays one.
#[inline(always)]
pub fn step<S: Simd>(x: S) -> S {
    // The bits of a positive number, less one, are below those of -0, less one.
    x.if_nan(x, x.wrapping_add(S::bits(u32::MAX)).if_below(S::bits(u32::MAX >> 1), S::splat(1.0), S::splat(0.0)))
}

/// The tail is formula 7.1.26 of Abramowitz and Stegun, which is off by under 10⁻⁷.
#[inline(always)]
pub fn normal_cdf<S: Simd>(x: S) -> S {
    const SERIES: [f32; 5] = [0.530_702_7, -0.726_576, 0.710_706_9, -0.142_248_37, 0.127_414_8];
    let (one, sign) = (S::splat(1.0), x.and(S::splat(-0.0)));
    let t = one / x.xor(sign).mul_add(S::splat(0.327_591_1 * FRAC_1_SQRT_2), one);
    let mut series = S::splat(0.0);
    for coefficient in SERIES {
        series = series.mul_add(t, S::splat(coefficient));
    }
    let tail = series * t * exp(x * x * S::splat(-0.5));
    sign.if_below(S::bits(1), one - tail, tail)
}

/// `2·atanh(ratio) + addend`, for a ratio within ±1/3.
#[inline(always)]
fn twice_atanh<S: Simd>(ratio: S, addend: S) -> S {
    let mut series = S::splat(0.0);
    for power in [15.0, 13.0, 11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
        series = series.mul_add(ratio * ratio, S::splat(2.0 / power));
    }
    series.mul_add(ratio, addend)
}

/// With `x = m · 2ᵉ` and `m` within a factor of √2 of 1, it is `e · ln 2 + 2·atanh((m - 1) / (m + 1))`.
#[inline(always)]
pub fn log<S: Simd>(x: S) -> S {
    // A float of this size holds a whole number in its low bits.
    const WHOLE: f32 = 8_388_608.0;
    // Adding zero turns -0 into 0.
    let (x, one, least) = (x + S::splat(0.0), S::splat(1.0), S::splat(f32::MIN_POSITIVE));
    let normal = x.if_below(least, x * S::splat(WHOLE), x);
    let bias = x.if_below(least, S::splat(WHOLE + 127.0 + 23.0), S::splat(WHOLE + 127.0));
    let shifted = normal.wrapping_add(S::bits(1f32.to_bits() - FRAC_1_SQRT_2.to_bits()));
    let m = shifted.and(S::bits(0x7f_ffff)).wrapping_add(S::splat(FRAC_1_SQRT_2));
    let e = shifted.shift_right(23).or(S::splat(WHOLE)) - bias;
    let finite = twice_atanh((m - one) / (m + one), e * S::splat(LN_2));
    // The root of an infinity, a NaN or a negative number is also its logarithm.
    x.if_below(S::splat(f32::INFINITY), x.if_below(S::bits(1), S::splat(f32::NEG_INFINITY), finite), x.sqrt())
}

/// `ln(1 + eˣ)`, as `max(x, 0) + 2·atanh(t / (2 + t))` with `t = e^-|x|`, which keeps the digits of a small result.
#[inline(always)]
pub fn softplus<S: Simd>(x: S) -> S {
    let small = exp(x.or(S::splat(-0.0)));
    twice_atanh(small / (S::splat(2.0) + small), S::splat(0.0).max(x))
}

/// Swaps lanes whose numbers differ by `distance`, or nothing if there are none.
#[inline(always)]
pub fn across<S: Simd>(x: S, distance: usize) -> S {
    S::lane_numbers().xor(S::bits(distance as u32)).look_up(&[x; 4])
}

/// The sum of the lanes, in every lane.
#[inline(always)]
pub fn sum_lanes<S: Simd>(mut x: S) -> S {
    for level in (0..S::LANES.ilog2()).rev() {
        x = x + across(x, 1 << level);
    }
    x
}

/// The largest lane, in every lane. A NaN may be lost.
#[inline(always)]
pub fn max_lanes<S: Simd>(mut x: S) -> S {
    for level in (0..S::LANES.ilog2()).rev() {
        x = x.max(across(x, 1 << level));
    }
    x
}

/// Sums over `len` elements. `add` takes a vector's offset and count, and adds its terms to a sum.
///
/// An f32 sum takes only a few terms before it joins an f64 total, so the error does not grow with `len`.
#[inline(always)]
pub fn total<S: Simd>(len: usize, add: impl Fn(usize, usize, S) -> S) -> f64 {
    let (mut total, mut start) = (0.0, 0);
    while start < len {
        let block = (len - start).min(64 * S::LANES);
        // Four sums take turns, to hide the latency of an addition.
        let [mut a, mut b, mut c, mut d] = [S::splat(0.0); 4];
        for_vectors!(S, block, |at, count| (a, b, c, d) = (b, c, d, add(start + at, count, a)));
        total += f64::from(sum_lanes((a + b) + (c + d)).first());
        start += block;
    }
    total
}

/// Transposes the 4 × 4 matrix in each four lanes.
#[inline(always)]
pub fn transpose_quads<S: Simd>([a, b, c, d]: [S; 4]) -> [S; 4] {
    let [a, b, c, d] = [a.zip_low(c), a.zip_high(c), b.zip_low(d), b.zip_high(d)];
    [a.zip_low(c), a.zip_high(c), b.zip_low(d), b.zip_high(d)]
}

#[inline(always)]
pub fn table<S: Simd>(values: &[f32; 16]) -> Table<S> {
    let mut table = [S::splat(0.0); 4];
    for (vector, values) in table.iter_mut().zip(values.chunks_exact(S::LANES)) {
        // SAFETY: a chunk is one vector long.
        *vector = unsafe { S::load(values.as_ptr()) };
    }
    table
}

/// Dropout's hashes of the channels from `channel` on: `Dropout::keeps` holds where one reaches the threshold.
#[inline(always)]
pub fn dropout_hashes<S: Simd>(row_seed: u32, channel: usize) -> S {
    let first = row_seed.wrapping_add((channel as u32).wrapping_mul(Dropout::CHANNEL_STRIDE));
    let x = S::lane_numbers().wrapping_mul(S::bits(Dropout::CHANNEL_STRIDE)).wrapping_add(S::bits(first));
    let x = x.xor(x.shift_right(16)).wrapping_mul(S::bits(0x7feb_352d));
    let x = x.xor(x.shift_right(15)).wrapping_mul(S::bits(0x846c_a68b));
    x.xor(x.shift_right(16))
}

/// The f16 in the low half of each lane.
#[inline(always)]
pub fn from_f16_bits<S: Simd>(bits: S) -> S {
    let magnitude = bits.and(S::bits(0x7fff)).shift_left(13);
    // Multiplying by 2¹¹² changes the exponent's bias, and makes a subnormal normal.
    let (finite, special) = (magnitude * S::bits(0x7780_0000), magnitude.or(S::bits(0x7f80_0000)));
    magnitude.if_below(S::bits(0x7c00 << 13), finite, special).or(bits.and(S::bits(0x8000)).shift_left(16))
}

/// Rounds to the nearest even f16, in the low half of each lane.
#[inline(always)]
pub fn f16_bits<S: Simd>(x: S) -> S {
    const LEAST_NORMAL: u32 = 0x3880_0000;
    const TOO_LARGE: u32 = 0x4780_0000;
    let magnitude = x.and(S::bits(0x7fff_ffff));
    // Adding a half pushes all but a subnormal's ten bits off the end, and the adder does the rounding.
    let subnormal = (magnitude + S::splat(0.5)).and(S::bits(0x7ff));
    let odd = magnitude.shift_right(13).and(S::bits(1));
    let normal = magnitude.wrapping_add(S::bits(0xc800_0fff)).wrapping_add(odd).shift_right(13);
    let finite = magnitude.if_below(S::bits(LEAST_NORMAL), subnormal, normal);
    let special = x.if_nan(S::bits(0x7e00), S::bits(0x7c00));
    magnitude.if_below(S::bits(TOO_LARGE), finite, special).or(x.shift_right(16).and(S::bits(0x8000)))
}
