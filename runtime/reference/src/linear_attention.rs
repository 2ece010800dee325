//! Linear attention, one token at a time. Each column of a state is by itself.

use ftc_ir::op::LinearAttention;

use crate::matrix::{add_scaled, dot};
use crate::{Array, Matrix};

const CHUNK: usize = LinearAttention::CHUNK;

pub(crate) struct Recurrence<'a> {
    op: LinearAttention,
    /// Both scaled.
    q: Matrix,
    k: Matrix,
    v: Matrix,
    log_decay: Matrix,
    beta: Matrix,
    positions: &'a [u32],
}

/// What one token does to one column of a state.
struct Step {
    decayed: Vec<f64>,
    /// The value. With the delta rule, less what the decayed state gives for the key.
    error: f64,
    state: Vec<f64>,
}

impl<'a> Recurrence<'a> {
    pub fn new(op: LinearAttention, inputs: &'a [&'a Array]) -> Self {
        let [q, k] = [0, 1].map(|input| inputs[input].matrix().map(|x| x * op.scales()[input]));
        let [v, log_decay, beta] = [2, 3, 4].map(|input| inputs[input].matrix());
        Self { op, q, k, v, log_decay, beta, positions: inputs[5].indices() }
    }

    /// A column's head, and the channels of its queries and keys.
    fn heads(&self, col: usize) -> (usize, std::ops::Range<usize>) {
        let head = col / self.op.value_size;
        let first = head / self.op.group() * self.op.key_size;
        (head, first..first + self.op.key_size)
    }

    /// Where an element of a column lies in the checkpoint of the chunk that starts at `first`.
    fn place(&self, first: usize, row: usize, col: usize) -> (usize, usize) {
        let size = self.op.value_size;
        (first + row % CHUNK, (col / size * self.op.bands() + row / CHUNK) * size + col % size)
    }

    fn decayed(&self, token: usize, head: usize, column: &[f64]) -> Vec<f64> {
        let decayed = |x: &f64| if self.positions[token] == 0 { 0.0 } else { self.log_decay[(token, head)].exp() * x };
        column.iter().map(decayed).collect()
    }

    fn step(&self, token: usize, col: usize, before: &[f64]) -> Step {
        let (head, channels) = self.heads(col);
        let (decayed, key) = (self.decayed(token, head, before), &self.k.row(token)[channels]);
        let recalled = if self.op.delta_rule { dot(key, &decayed) } else { 0.0 };
        let (error, mut state) = (self.v[(token, col)] - recalled, decayed.clone());
        add_scaled(&mut state, self.beta[(token, head)] * error, key);
        Step { decayed, error, state }
    }

    /// Goes on from `states`, which are side by side. Returns the result and the checkpoints.
    pub fn resume(&self, states: &mut Matrix) -> Vec<Matrix> {
        let (mut y, mut checkpoints) = (self.v.clone(), Matrix::zeros(self.v.rows(), self.op.checkpoints().cols));
        for col in 0..y.cols() {
            let mut state = Vec::from_iter((0..states.rows()).map(|row| states[(row, col)]));
            for token in 0..y.rows() {
                state = self.step(token, col, &state).state;
                y[(token, col)] = dot(&self.q.row(token)[self.heads(col).1], &state);
                for (row, value) in state.iter().enumerate().filter(|_| token % CHUNK == CHUNK - 1) {
                    checkpoints[self.place(token + 1 - CHUNK, row, col)] = *value;
                }
            }
            state.into_iter().enumerate().for_each(|(row, value)| states[(row, col)] = value);
        }
        vec![y, checkpoints]
    }

    pub fn forward(&self) -> Vec<Matrix> {
        self.resume(&mut Matrix::zeros(self.op.key_size, self.v.cols()))
    }

    pub fn backward(&self, dy: &Matrix, checkpoints: &Matrix) -> Vec<Matrix> {
        let [mut dq, mut dk, mut dv, mut dlog_decay, mut dbeta] =
            [&self.q, &self.k, &self.v, &self.log_decay, &self.beta].map(|of| of.map(|_| 0.0));
        for col in 0..dy.cols() {
            let ((head, channels), size) = (self.heads(col), self.op.key_size);
            let (mut steps, mut state) = (Vec::new(), vec![0.0; size]);
            for token in 0..dy.rows() {
                if token > 0 && token % CHUNK == 0 {
                    state = (0..size).map(|row| checkpoints[self.place(token - CHUNK, row, col)]).collect();
                }
                steps.push(self.step(token, col, &state));
                state.clone_from(&steps[token].state);
            }
            let mut dstate = vec![0.0; size];
            for (token, Step { decayed, error, state }) in steps.iter().enumerate().rev() {
                let ([q, k], beta) =
                    ([&self.q, &self.k].map(|x| &x.row(token)[channels.clone()]), self.beta[(token, head)]);
                add_scaled(&mut dq.row_mut(token)[channels.clone()], dy[(token, col)], state);
                add_scaled(&mut dstate, dy[(token, col)], q);
                let dchange = dot(k, &dstate);
                dbeta[(token, head)] += dchange * error;
                dv[(token, col)] = dchange * beta;
                add_scaled(&mut dk.row_mut(token)[channels.clone()], beta * error, &dstate);
                if self.op.delta_rule {
                    add_scaled(&mut dk.row_mut(token)[channels.clone()], -dchange * beta, decayed);
                    add_scaled(&mut dstate, -dchange * beta, k);
                }
                // A record's first decay multiplies nothing.
                dlog_decay[(token, head)] += if self.positions[token] == 0 { 0.0 } else { dot(&dstate, decayed) };
                dstate = self.decayed(token, head, &dstate);
            }
        }
        let [for_q, for_k] = self.op.scales();
        vec![dq.map(|x| x * for_q), dk.map(|x| x * for_k), dv, dlog_decay, dbeta]
    }
}
