//! Linear attention, a chunk of tokens at a time, so that its work is products of f32 matrices.
//!
//! Let `D[i][j]` be the decay from after token `j` through token `i`, and `e[i]` that from the chunk's start. A record's
//! start is a decay of 0. Token `i` adds `k[i]ᵀ · u[i]` to the state, and with `S` for the state before the chunk:
//!
//! ```text
//! L = beta · D ∘ (K Kᵀ), below the diagonal      U  = (I + L)⁻¹ · beta · (V - e · K S)
//! P = D ∘ (Q Kᵀ)                                 Y  = e · Q S + P U
//!                                                S' = e[last] · S + Kᵀ (D[last] · U)
//! ```
//!
//! Without the delta rule, `U` is just `beta · V`.

mod backward;

use std::ops::Range;

use ftc_ir::op::LinearAttention;

use crate::algebra::{Algebra, Matrix};
use crate::view::{View, piece, pieces};
use crate::workers::Workers;
pub use backward::backward;

const CHUNK: usize = LinearAttention::CHUNK;

/// The operands of a sound launch.
#[derive(Clone, Copy)]
struct Operands {
    op: LinearAttention,
    q: View,
    k: View,
    v: View,
    log_decay: View,
    beta: View,
    positions: View,
}

/// What one head makes of a chunk before it meets the state.
struct Chunk<'a> {
    len: usize,
    beta: [f32; CHUNK],
    /// `e` and `D`.
    from_start: [f32; CHUNK],
    decays: Matrix<'a>,
    /// `P`, `L`, and `(I + L)⁻¹`.
    attention: Matrix<'a>,
    overlap: Matrix<'a>,
    inverse: Matrix<'a>,
}

impl Operands {
    const fn new(op: LinearAttention, [q, k, v, log_decay, beta, positions]: [View; 6]) -> Self {
        Self { op, q, k, v, log_decay, beta, positions }
    }

    /// Of the queries above the keys, the rows that read the state and are scored against the keys.
    const fn readers(self, len: usize) -> Range<usize> {
        0..if self.op.delta_rule { 2 * len } else { len }
    }

    fn values(self, of: View, tokens: &Range<usize>, head: usize) -> View {
        of.cut(tokens.clone(), piece(of.cols, self.op.value_size, head))
    }

    /// Each band of a head's state in a whole chunk's checkpoint, with the state's rows that it has.
    fn bands(self, checkpoints: View, first: usize, head: usize) -> impl Iterator<Item = (Range<usize>, View)> {
        pieces(0..self.op.key_size, CHUNK).enumerate().map(move |(band, rows)| {
            let tokens = first..first + rows.len();
            (rows, self.values(checkpoints, &tokens, head * self.op.bands() + band))
        })
    }

    /// The scaled queries above the scaled keys, and the products of those with the keys.
    unsafe fn queries_and_keys<'a>(
        self,
        algebra: &Algebra<'a>,
        tokens: &Range<usize>,
        key_head: usize,
    ) -> [Matrix<'a>; 2] {
        let (len, channels) = (tokens.len(), piece(self.q.cols, self.op.key_size, key_head));
        let (mut both, scales) = (algebra.zeros(2 * len, channels.len()), self.op.scales());
        // SAFETY: these are operands.
        unsafe {
            both.load(0, self.q.cut(tokens.clone(), channels.clone()));
            both.load(len, self.k.cut(tokens.clone(), channels));
        }
        both.scale_rows(|row| scales[row / len] as f32);
        let scores = algebra.product(both.rows(self.readers(len)), both.rows(len..2 * len).t());
        [both, scores]
    }

    unsafe fn chunk<'a>(self, algebra: &Algebra<'a>, tokens: &Range<usize>, head: usize, scores: &Matrix) -> Chunk<'a> {
        let (len, mut gates) = (tokens.len(), algebra.zeros(2 * tokens.len(), 1));
        // SAFETY: these are operands.
        let positions = unsafe {
            gates.load(0, self.log_decay.cut(tokens.clone(), head..head + 1));
            gates.load(len, self.beta.cut(tokens.clone(), head..head + 1));
            self.positions.cut_rows(tokens.clone()).elements::<u32>()
        };
        let [decays, attention, overlap, inverse] = std::array::from_fn(|_| algebra.zeros(len, len));
        let mut chunk =
            Chunk { len, beta: [0.0; CHUNK], from_start: [0.0; CHUNK], decays, attention, overlap, inverse };
        let (mut decays, mut from_start) = ([0.0; CHUNK], 1.0);
        for i in 0..len {
            let (decay, beta) = (if positions[i] == 0 { 0.0 } else { gates.row(i)[0].exp() }, gates.row(len + i)[0]);
            decays[..i].iter_mut().chain([&mut from_start]).for_each(|x| *x = without_subnormals(*x * decay));
            (decays[i], chunk.beta[i], chunk.from_start[i]) = (1.0, beta, from_start);
            chunk.decays.row_mut(i).copy_from_slice(&decays[..len]);
            let mut inverse = [0.0; CHUNK];
            inverse[i] = 1.0;
            for (j, decay) in decays[..=i].iter().enumerate() {
                chunk.attention.row_mut(i)[j] = decay * scores.row(i)[j];
            }
            for (j, decay) in decays[..if self.op.delta_rule { i } else { 0 }].iter().enumerate() {
                let overlap = beta * decay * scores.row(len + i)[j];
                chunk.overlap.row_mut(i)[j] = overlap;
                inverse.iter_mut().zip(chunk.inverse.row(j)).for_each(|(sum, x)| *sum -= overlap * x);
            }
            chunk.inverse.row_mut(i).iter_mut().zip(inverse).for_each(|(to, x)| *to = without_subnormals(x));
        }
        chunk
    }

    /// `V - e · K S` and `U`, given `K S` from row `first` on.
    unsafe fn changes<'a>(
        self,
        algebra: &Algebra<'a>,
        chunk: &Chunk,
        v: View,
        (recalled, first): (&Matrix, usize),
    ) -> [Matrix<'a>; 2] {
        let [mut errors, mut scaled] = std::array::from_fn(|_| algebra.zeros(chunk.len, v.cols));
        // SAFETY: it is part of an operand.
        unsafe { errors.load(0, v) };
        for i in 0..chunk.len {
            if self.op.delta_rule {
                errors.add_to_row(i, -chunk.from_start[i], recalled.row(first + i));
            }
            scaled.add_to_row(i, chunk.beta[i], errors.row(i));
        }
        let changes = if self.op.delta_rule { algebra.product(chunk.inverse.all(), scaled.all()) } else { scaled };
        [errors, changes]
    }

    /// Takes one head's state through a chunk, and writes its part of `y`.
    unsafe fn advance(self, algebra: &Algebra, state: &mut Matrix, tokens: &Range<usize>, head: usize, y: View) {
        let len = tokens.len();
        // SAFETY: the views are the op's, and the caller lends this head's columns of `y`.
        unsafe {
            let [both, scores] = self.queries_and_keys(algebra, tokens, head / self.op.group());
            let (chunk, mut read) = (
                self.chunk(algebra, tokens, head, &scores),
                algebra.product(both.rows(self.readers(len)), state.all()),
            );
            let [_, mut changes] = self.changes(algebra, &chunk, self.values(self.v, tokens, head), (&read, len));
            read.scale_rows(|row| chunk.from_start[row % len]);
            algebra.add_product(&mut read, 0, chunk.attention.all(), changes.all());
            read.rows(0..len).store(self.values(y, tokens, head));
            state.scale_rows(|_| chunk.from_start[len - 1]);
            changes.scale_rows(|row| chunk.decays.row(len - 1)[row]);
            algebra.add_product(state, 0, both.rows(len..2 * len).t(), changes.all());
        }
    }
}

/// A decay this small changes no sum, and its products would be subnormal, which CPUs are very slow at.
fn without_subnormals(x: f32) -> f32 {
    if x.abs() < 1e-18 { 0.0 } else { x }
}

pub unsafe fn forward(workers: &mut Workers, op: LinearAttention, operands: [View; 6], y: View, checkpoints: View) {
    let (operands, kernels) = (Operands::new(op, operands), workers.kernels);
    // SAFETY: the views are the op's, and a task has its own scratch memory and its own head's columns of the results.
    workers.run(op.value_heads, &|head, scratch| unsafe {
        let mut algebra = Algebra::new(kernels, scratch);
        let mut state = algebra.zeros(op.key_size, op.value_size);
        for tokens in pieces(0..y.rows, CHUNK) {
            algebra.scope(|algebra| operands.advance(algebra, &mut state, &tokens, head, y));
            if tokens.len() < CHUNK || !op.key_size.is_multiple_of(CHUNK) {
                checkpoints.cut(tokens.clone(), piece(checkpoints.cols, op.bands() * op.value_size, head)).clear();
            }
            if tokens.len() == CHUNK {
                operands.bands(checkpoints, tokens.start, head).for_each(|(rows, band)| state.rows(rows).store(band));
            }
        }
    });
}

pub unsafe fn cached(workers: &mut Workers, op: LinearAttention, operands: [View; 6], y: View, cache: View) {
    let (operands, kernels) = (Operands::new(op, operands), workers.kernels);
    // SAFETY: as in `forward`.
    workers.run(if y.rows == 0 { 0 } else { op.value_heads }, &|head, scratch| unsafe {
        let (mut algebra, cache) = (Algebra::new(kernels, scratch), operands.values(cache, &(0..cache.rows), head));
        let mut state = algebra.zeros(op.key_size, op.value_size);
        if operands.positions.elements::<u32>()[0] != 0 {
            state.load(0, cache);
        }
        for tokens in pieces(0..y.rows, CHUNK) {
            algebra.scope(|algebra| operands.advance(algebra, &mut state, &tokens, head, y));
        }
        state.all().store(cache);
    });
}
