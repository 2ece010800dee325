//! The causal convolution and the selective scan, with their gradients.

use ftc_ir::op::{self, Convolve};

use crate::BadIndex;
use crate::{Array, Matrix};

const TILE: usize = op::Scan::TILE;

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// Adds each gradient to its running sum, if there is one.
fn added<const N: usize>(sums: &[&Array], gradients: [Matrix; N]) -> impl Iterator<Item = Matrix> {
    sums.iter().zip(gradients).map(|(sum, gradient)| sum.matrix().plus(&gradient))
}

pub(crate) struct Convolution<'a> {
    silu: bool,
    x: Matrix,
    positions: &'a [u32],
    weight: Matrix,
    bias: Matrix,
    sums: &'a [&'a Array],
}

impl<'a> Convolution<'a> {
    pub fn new(op: Convolve, inputs: &'a [&'a Array]) -> Result<Self, BadIndex> {
        let (x, positions, weight) = (inputs[0].matrix(), inputs[1].indices(), inputs[2].matrix());
        if positions.iter().enumerate().any(|(token, &position)| position as usize > token) {
            return Err(BadIndex);
        }
        let bias = if op.bias { inputs[3].matrix() } else { Matrix::zeros(1, x.cols()) };
        Ok(Self { silu: op.silu, x, positions, weight, bias, sums: &inputs[3 + usize::from(op.bias)..] })
    }

    /// The elements of the weight and of `x` that each term of one result multiplies.
    fn terms(&self, token: usize, channel: usize) -> impl Iterator<Item = [(usize, usize); 2]> {
        let taps = self.weight.cols();
        let lags = 0..taps.min(self.positions[token] as usize + 1);
        lags.map(move |lag| [(channel, taps - 1 - lag), (token - lag, channel)])
    }

    fn before_silu(&self) -> Matrix {
        let sum = |token, channel| self.terms(token, channel).map(|[tap, at]| self.weight[tap] * self.x[at]).sum();
        Matrix::from_fn(self.x.rows(), self.x.cols(), sum).plus_row(&self.bias)
    }

    pub fn forward(&self) -> Matrix {
        self.before_silu().map(|z| if self.silu { z * sigmoid(z) } else { z })
    }

    pub fn backward(&self, dy: &Matrix) -> Vec<Matrix> {
        let dz =
            dy.zip(&self.before_silu(), |dy, z| if self.silu { dy * sigmoid(z) * (1.0 + z * sigmoid(-z)) } else { dy });
        let [mut dx, mut dweight] = [&self.x, &self.weight].map(|of| of.map(|_| 0.0));
        for token in 0..dz.rows() {
            for channel in 0..dz.cols() {
                for [tap, at] in self.terms(token, channel) {
                    dx[at] += dz[(token, channel)] * self.weight[tap];
                    dweight[tap] += dz[(token, channel)] * self.x[at];
                }
            }
        }
        [dx].into_iter().chain(added(self.sums, [dweight, dz.column_sums()])).collect()
    }
}

pub(crate) struct Scan<'a> {
    x: Matrix,
    dt: Matrix,
    step: Matrix,
    b: Matrix,
    c: Matrix,
    positions: &'a [u32],
    a: Matrix,
    d: Matrix,
    sums: &'a [&'a Array],
}

impl<'a> Scan<'a> {
    pub fn new(inputs: &'a [&'a Array]) -> Self {
        let [x, dt, b, c, a_log, d] = [0, 1, 2, 3, 5, 6].map(|input| inputs[input].matrix());
        let step = dt.map(|dt| dt.max(0.0) + (-dt.abs()).exp().ln_1p());
        Self {
            x,
            dt,
            step,
            b,
            c,
            positions: inputs[4].indices(),
            a: a_log.map(|log| -log.exp()),
            d,
            sums: &inputs[7..],
        }
    }

    /// Each state's channel and number.
    fn states(&self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.a.rows()).flat_map(|channel| (0..self.a.cols()).map(move |n| (channel, n)))
    }

    /// Where a state lies in the checkpoint of the chunk that starts at `first`.
    fn place(&self, first: usize, (channel, n): (usize, usize)) -> (usize, usize) {
        (first + channel % TILE, channel / TILE * self.a.cols() + n)
    }

    /// What is left of `value` after a token.
    fn decayed(&self, token: usize, state: (usize, usize), value: f64) -> f64 {
        if self.positions[token] == 0 { 0.0 } else { (self.a[state] * self.step[(token, state.0)]).exp() * value }
    }

    fn advanced(&self, token: usize, state @ (channel, n): (usize, usize), h: f64) -> f64 {
        self.decayed(token, state, h) + self.step[(token, channel)] * self.x[(token, channel)] * self.b[(token, n)]
    }

    fn times_d(&self, x: &Matrix) -> Matrix {
        Matrix::from_fn(x.rows(), x.cols(), |token, channel| x[(token, channel)] * self.d[(0, channel)])
    }

    pub fn forward(&self) -> Vec<Matrix> {
        let (tokens, mut y) = (self.x.rows(), self.times_d(&self.x));
        let mut checkpoints = Matrix::zeros(tokens, self.x.cols().div_ceil(TILE) * self.a.cols());
        for state @ (channel, n) in self.states() {
            let mut h = 0.0;
            for token in 0..tokens {
                h = self.advanced(token, state, h);
                y[(token, channel)] += h * self.c[(token, n)];
                let place = self.place(token / TILE * TILE, state);
                if place.0 < tokens {
                    checkpoints[place] = h;
                }
            }
        }
        vec![y, checkpoints]
    }

    /// Goes on from `cache`, which has a row for each state's number.
    pub fn resume(&self, cache: &mut Matrix) -> Matrix {
        let mut y = self.times_d(&self.x);
        for state @ (channel, n) in self.states() {
            for token in 0..y.rows() {
                cache[(n, channel)] = self.advanced(token, state, cache[(n, channel)]);
                y[(token, channel)] += cache[(n, channel)] * self.c[(token, n)];
            }
        }
        y
    }

    pub fn backward(&self, dy: &Matrix, checkpoints: &Matrix) -> Vec<Matrix> {
        let mut dx = self.times_d(dy);
        let [mut dstep, mut db, mut dc, mut da_log] = [&self.x, &self.b, &self.c, &self.a].map(|of| of.map(|_| 0.0));
        for state @ (channel, n) in self.states() {
            let mut before = vec![0.0];
            for token in 0..dy.rows() {
                let saved = (token % TILE == TILE - 1).then(|| checkpoints[self.place(token + 1 - TILE, state)]);
                before.push(saved.unwrap_or_else(|| self.advanced(token, state, before[token])));
            }
            let mut carried = 0.0;
            for token in (0..dy.rows()).rev() {
                let (at, of) = ((token, channel), (token, n));
                let dh = carried + dy[at] * self.c[of];
                let dexponent = dh * self.decayed(token, state, before[token]);
                dc[of] += dy[at] * self.advanced(token, state, before[token]);
                db[of] += dh * self.step[at] * self.x[at];
                dx[at] += dh * self.step[at] * self.b[of];
                dstep[at] += dh * self.x[at] * self.b[of] + dexponent * self.a[state];
                da_log[state] += dexponent * self.step[at] * self.a[state];
                carried = self.decayed(token, state, dh);
            }
        }
        let parameters = [da_log, dy.zip(&self.x, |dy, x| dy * x).column_sums()];
        let ddt = dstep.zip(&self.dt, |dstep, dt| dstep * sigmoid(dt));
        [dx, ddt, db, dc].into_iter().chain(added(self.sums, parameters)).collect()
    }
}
