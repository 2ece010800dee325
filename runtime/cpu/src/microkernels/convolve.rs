//! The causal convolution over one strip of channels, with a channel in each lane.

use ftc_ir::op::Convolve;

use crate::simd::math::silu;
use crate::simd::{Element, Simd, for_vectors};
use crate::view::View;

const TAPS: usize = Convolve::MAX_TAPS;

/// A value for each channel of a strip.
type Row = [f32; Filter::STRIP];

/// The parameters of a strip, or their gradients.
pub struct Filter {
    pub taps: usize,
    pub silu: bool,
    /// By how many tokens each looks back.
    pub weights: [Row; TAPS],
    pub bias: Row,
}

impl Filter {
    pub const STRIP: usize = 256;

    pub const fn zeros(taps: usize) -> Self {
        Self { taps, silu: false, weights: [[0.0; Self::STRIP]; TAPS], bias: [0.0; Self::STRIP] }
    }

    /// The sum before any activation, and the values of `x` in it, by lag. Those from before the record are zero.
    #[inline(always)]
    unsafe fn apply<S: Simd, E: Element>(&self, x: View, token: Token, at: usize, count: usize) -> (S, [S; TAPS]) {
        let (mut sum, mut window) = (get::<S>(&self.bias, at), [S::splat(0.0); TAPS]);
        for (lag, value) in window.iter_mut().enumerate() {
            if lag < token.lags {
                // SAFETY: no position passes its token's number, so the row exists; the caller vouches for the columns.
                *value = unsafe { S::read(x.row::<E>(token.row - lag).add(at), count) };
                sum = value.mul_add(get(&self.weights[lag], at), sum);
            }
        }
        (sum, window)
    }

    /// The result for a sum, and its derivative.
    #[inline(always)]
    fn activate<S: Simd>(&self, sum: S) -> (S, S) {
        if self.silu { silu(sum) } else { (sum, S::splat(1.0)) }
    }

    #[inline(always)]
    fn token(&self, positions: &[u32], row: usize) -> Token {
        Token { row, lags: self.taps.min(positions[row] as usize + 1) }
    }
}

#[derive(Clone, Copy)]
struct Token {
    row: usize,
    /// How many taps fall in its record.
    lags: usize,
}

#[inline(always)]
fn get<S: Simd>(row: &Row, at: usize) -> S {
    // SAFETY: the slice is one vector long.
    unsafe { S::load(row[at..][..S::LANES].as_ptr()) }
}

#[inline(always)]
fn set<S: Simd>(row: &mut Row, at: usize, value: S) {
    // SAFETY: the slice is one vector long.
    unsafe { value.store(row[at..][..S::LANES].as_mut_ptr()) }
}

/// The views have one shape, and a row for each position. No position passes its token's number.
#[inline(always)]
pub unsafe fn forward<S: Simd, E: Element>(filter: &Filter, x: View, positions: &[u32], y: View) {
    for row in 0..x.rows {
        let token = filter.token(positions, row);
        // SAFETY: the vector lies in both views.
        for_vectors!(S, x.cols, |at, count| unsafe {
            filter.activate(filter.apply::<S, E>(x, token, at, count).0).0.write(y.row::<E>(row).add(at), count)
        });
    }
}

/// On the terms of [`forward`]. Adds the parameters' gradients to `sums`.
#[inline(always)]
pub unsafe fn backward<S: Simd, E: Element>(
    filter: &Filter,
    [dy, x]: [View; 2],
    positions: &[u32],
    dx: View,
    mut sums: Option<&mut Filter>,
) {
    // What later tokens have sent to the one in hand, and to each before it. The last row stays zero.
    let mut owed = [[0.0; Filter::STRIP]; TAPS];
    for row in (0..x.rows).rev() {
        let token = filter.token(positions, row);
        // SAFETY: the vector lies in every view.
        for_vectors!(S, x.cols, |at, count| unsafe {
            let (sum, window) = filter.apply::<S, E>(x, token, at, count);
            let dsum = S::read(dy.row::<E>(row).add(at), count) * filter.activate(sum).1;
            dsum.mul_add(get(&filter.weights[0], at), get(&owed[0], at)).write(dx.row::<E>(row).add(at), count);
            for lag in 1..TAPS {
                let (earlier, weight) = (get(&owed[lag], at), get(&filter.weights[lag], at));
                set(&mut owed[lag - 1], at, if lag < token.lags { dsum.mul_add(weight, earlier) } else { earlier });
            }
            if let Some(Filter { weights, bias, .. }) = sums.as_deref_mut() {
                for (dweight, value) in weights.iter_mut().zip(window) {
                    set(dweight, at, dsum.mul_add(value, get(dweight, at)));
                }
                set(bias, at, dsum + get(bias, at));
            }
        });
    }
}
