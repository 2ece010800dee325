//! The selective scan over one chunk of tokens and one band of channels, in f32, with a channel in each lane.
//!
//! One state at a time runs through the whole chunk, so that its history stays in the first-level cache.

use ftc_ir::op::{Scan, ScanGrad};

use crate::simd::Simd;
use crate::simd::math::{exp, sigmoid, softplus, sum_lanes};

const TILE: usize = Scan::TILE;

/// A value for each channel of a band.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct Row(pub [f32; TILE]);

impl Row {
    #[inline(always)]
    fn get<S: Simd>(&self, vector: usize) -> S {
        // SAFETY: the slice is one vector long.
        unsafe { S::load(self.0[vector * S::LANES..][..S::LANES].as_ptr()) }
    }

    #[inline(always)]
    fn set<S: Simd>(&mut self, vector: usize, value: S) {
        // SAFETY: the slice is one vector long.
        unsafe { value.store(self.0[vector * S::LANES..][..S::LANES].as_mut_ptr()) }
    }

    #[inline(always)]
    fn add_product<S: Simd>(&mut self, vector: usize, a: S, b: S) {
        self.set(vector, a.mul_add(b, self.get(vector)));
    }
}

/// A row for each token of a chunk.
pub type Tile = [Row; TILE];
/// A row for each state.
pub type States = [Row; Scan::MAX_STATES];

/// The scan's operands. Channels past the last have an `x` of zero.
#[derive(Default)]
pub struct Chunk {
    pub tokens: usize,
    pub states: usize,
    pub x: Tile,
    pub dt: Tile,
    /// Each token's `b`, then its `c`, both padded to the most states.
    pub mixes: [[f32; ScanGrad::SHARE]; TILE],
    pub restarts: [bool; TILE],
    /// `-exp(a_log)`.
    pub a: States,
    pub d: Row,
    /// The states that the chunk starts from.
    pub h: States,
    pub trace: Trace,
}

/// What the microkernels work out on the way.
#[derive(Default)]
pub struct Trace {
    step: Tile,
    /// `step · x`.
    input: Tile,
    /// Of the state in hand, at each token.
    decay: Tile,
    before: Tile,
}

#[derive(Default)]
pub struct Gradients {
    /// Zero for channels past the last.
    pub dy: Tile,
    pub dx: Tile,
    pub ddt: Tile,
    /// Laid out as [`Chunk::mixes`].
    pub dmixes: [[f32; ScanGrad::SHARE]; TILE],
    /// That of the states as the chunk ends, which becomes that of the states as it starts.
    pub dh: States,
    /// Running sums.
    pub da_log: States,
    pub dd: Row,
}

impl Chunk {
    #[inline(always)]
    fn take_steps<S: Simd>(&mut self) {
        for token in 0..self.tokens {
            for v in 0..TILE / S::LANES {
                let step = softplus::<S>(self.dt[token].get(v));
                self.trace.step[token].set(v, step);
                self.trace.input[token].set(v, step * self.x[token].get(v));
            }
        }
    }

    /// Fills in the decays of state `n`. They do not depend on each other, so many exponentials are under way at once.
    #[inline(always)]
    fn take_decays<S: Simd>(&mut self, n: usize) {
        for token in 0..self.tokens {
            let Trace { step, decay, .. } = &mut self.trace;
            if self.restarts[token] {
                decay[token] = Row::default();
                continue;
            }
            for v in 0..TILE / S::LANES {
                decay[token].set(v, exp::<S>(step[token].get::<S>(v) * self.a[n].get(v)));
            }
        }
    }

    /// A vector of state `n` after a token, given `h` before it.
    #[inline(always)]
    fn advanced<S: Simd>(&self, token: usize, n: usize, v: usize, h: S) -> S {
        let fed = self.trace.input[token].get::<S>(v) * S::splat(self.mixes[token][n]);
        h.mul_add(self.trace.decay[token].get(v), fed)
    }
}

/// Moves the states on to the chunk's end.
#[inline(always)]
pub fn forward<S: Simd>(chunk: &mut Chunk, y: &mut Tile) {
    chunk.take_steps::<S>();
    for (y, x) in y.iter_mut().zip(&chunk.x[..chunk.tokens]) {
        for v in 0..TILE / S::LANES {
            y.set(v, x.get::<S>(v) * chunk.d.get(v));
        }
    }
    for n in 0..chunk.states {
        chunk.take_decays::<S>(n);
        let mut h = chunk.h[n];
        for (token, y) in y[..chunk.tokens].iter_mut().enumerate() {
            let c = S::splat(chunk.mixes[token][Scan::MAX_STATES + n]);
            for v in 0..TILE / S::LANES {
                h.set(v, chunk.advanced::<S>(token, n, v, h.get(v)));
                y.add_product(v, h.get(v), c);
            }
        }
        chunk.h[n] = h;
    }
}

#[inline(always)]
pub fn backward<S: Simd>(chunk: &mut Chunk, gradients: &mut Gradients) {
    chunk.take_steps::<S>();
    // Until the last loop, these hold the gradient of `step · x`, and that of the step by way of the decays.
    gradients.dx.fill(Row::default());
    gradients.ddt.fill(Row::default());
    for n in 0..chunk.states {
        redo::<S>(chunk, n, gradients);
        unwind::<S>(chunk, n, gradients);
    }
    let Gradients { dy, dx, ddt, dd, .. } = gradients;
    for token in 0..chunk.tokens {
        for v in 0..TILE / S::LANES {
            let (x, dy, dinput): (S, S, S) = (chunk.x[token].get(v), dy[token].get(v), dx[token].get(v));
            let dstep = dinput.mul_add(x, ddt[token].get(v));
            ddt[token].set(v, dstep * sigmoid(chunk.dt[token].get(v)));
            dx[token].set(v, dinput.mul_add(chunk.trace.step[token].get(v), dy * chunk.d.get(v)));
            dd.add_product(v, dy, x);
        }
    }
}

/// Runs state `n` through the chunk again, to keep its history and take the gradient of `c`.
#[inline(always)]
fn redo<S: Simd>(chunk: &mut Chunk, n: usize, gradients: &mut Gradients) {
    chunk.take_decays::<S>(n);
    let mut h = chunk.h[n];
    for token in 0..chunk.tokens {
        let mut dc = S::splat(0.0);
        for v in 0..TILE / S::LANES {
            chunk.trace.before[token].set::<S>(v, h.get(v));
            h.set(v, chunk.advanced::<S>(token, n, v, h.get(v)));
            dc = h.get::<S>(v).mul_add(gradients.dy[token].get(v), dc);
        }
        gradients.dmixes[token][Scan::MAX_STATES + n] = sum_lanes(dc).first();
    }
}

/// Takes the gradient of state `n` back through the chunk.
#[inline(always)]
fn unwind<S: Simd>(chunk: &Chunk, n: usize, gradients: &mut Gradients) {
    const NEGLIGIBLE: f32 = 1e-30;
    let Trace { step, input, decay, before } = &chunk.trace;
    let (mut carried, mut da) = (gradients.dh[n], Row::default());
    for token in (0..chunk.tokens).rev() {
        let (b, c) = (S::splat(chunk.mixes[token][n]), S::splat(chunk.mixes[token][Scan::MAX_STATES + n]));
        let mut db = S::splat(0.0);
        for v in 0..TILE / S::LANES {
            let dh = c.mul_add(gradients.dy[token].get(v), carried.get(v));
            db = dh.mul_add(input[token].get(v), db);
            gradients.dx[token].add_product(v, dh, b);
            carried.set(v, dh * decay[token].get(v));
            let dexponent = carried.get::<S>(v) * before[token].get(v);
            gradients.ddt[token].add_product(v, dexponent, chunk.a[n].get(v));
            da.add_product(v, dexponent, step[token].get(v));
        }
        gradients.dmixes[token][n] = sum_lanes(db).first();
    }
    for v in 0..TILE / S::LANES {
        gradients.da_log[n].add_product::<S>(v, da.get(v), chunk.a[n].get(v));
        // Over untrained tokens a gradient only decays, and would settle among the subnormals, which are slow.
        let dh: S = carried.get(v);
        gradients.dh[n].set(v, dh.and(S::bits(u32::MAX >> 1)).if_below(S::splat(NEGLIGIBLE), S::splat(0.0), dh));
    }
}
