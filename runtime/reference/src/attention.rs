//! Rotary positions and causal attention, one query of one head at a time.

use std::ops::Range;

use ftc_ir::op::{Attention, Rope};

use crate::BadIndex;
use crate::matrix::{Matrix, add_scaled, dot, log_sum_exp};
use crate::{Array, pointwise};

/// `angles` has a row for each token.
pub(crate) fn rope(op: Rope, x: &Matrix, angles: &Matrix) -> Matrix {
    let pairs = angles.cols() / 2;
    let mut rotated = x.clone();
    for token in 0..x.rows() {
        for head in (0..x.cols()).step_by(op.head_size) {
            for pair in 0..pairs {
                let (cos, sin) = (angles[(token, pair)], angles[(token, pairs + pair)]);
                let sin = if op.inverse { -sin } else { sin };
                let channels = if op.interleaved { [2 * pair, 2 * pair + 1] } else { [pair, pairs + pair] };
                let [a, b] = channels.map(|channel| (token, head + channel));
                rotated[a] = x[a] * cos - x[b] * sin;
                rotated[b] = x[b] * cos + x[a] * sin;
            }
        }
    }
    rotated
}

/// The rows that a token's attention skips.
pub(crate) fn gap(op: Attention, inputs: &[&Array], token: usize) -> Range<usize> {
    let ends = |gaps: &&Array| gaps.indices()[2 * token] as usize..gaps.indices()[2 * token + 1] as usize;
    op.gaps_in(inputs).map_or(0..0, ends)
}

/// The rows of a record, up to the one at `position`, which is `row`.
pub(crate) fn record_rows(row: usize, position: u32, gap: Range<usize>) -> Result<Vec<usize>, BadIndex> {
    let mut rows = Vec::from_iter((0..=row).rev().filter(|row| !gap.contains(row)).take(position as usize + 1));
    rows.reverse();
    if rows.len() == position as usize + 1 && rows.last() == Some(&row) { Ok(rows) } else { Err(BadIndex) }
}

pub(crate) fn in_window(rows: &[usize], window: Option<usize>) -> &[usize] {
    &rows[window.map_or(0, |window| rows.len().saturating_sub(window))..]
}

/// The operands that attention and its gradient share.
pub(crate) struct Pass<'a> {
    op: Attention,
    q: Matrix,
    k: Matrix,
    v: Matrix,
    /// For each token, the rows of its record up to its own.
    records: Vec<Vec<usize>>,
    dropout_keys: Option<&'a [u32]>,
    sinks: Option<Matrix>,
    block: u32,
}

/// One head of one token.
struct Query {
    token: usize,
    head: usize,
    /// The first row of its record.
    start: usize,
    /// The rows of the keys that it sees.
    seen: Vec<usize>,
    cols: Range<usize>,
    kv_cols: Range<usize>,
}

impl<'a> Pass<'a> {
    pub(crate) fn new(op: Attention, inputs: &[&'a Array], block: u32) -> Result<Self, BadIndex> {
        let rows = |(token, position): (usize, &u32)| record_rows(token, *position, gap(op, inputs, token));
        let records = inputs[3].indices().iter().enumerate().map(rows).collect::<Result<_, _>>()?;
        let [q, k, v] = [0, 1, 2].map(|input| inputs[input].matrix());
        let (dropout_keys, sinks) =
            (op.dropout.map(|_| inputs[4].indices()), op.sinks_in(inputs).map(|it| it.matrix()));
        Ok(Self { op, q, k, v, records, dropout_keys, sinks, block })
    }

    fn queries(&self) -> impl Iterator<Item = Query> {
        let Attention { heads, kv_heads, head_size, window, .. } = self.op;
        let cols = move |head: usize| head * head_size..(head + 1) * head_size;
        self.records.iter().enumerate().flat_map(move |(token, rows)| {
            let (start, seen) = (rows[0], in_window(rows, window));
            (0..heads).map(move |head| {
                let kv_cols = cols(head / (heads / kv_heads));
                Query { token, head, start, seen: seen.to_vec(), cols: cols(head), kv_cols }
            })
        })
    }

    fn score(&self, query: &Query, key: usize) -> f64 {
        let (q, k) = (&self.q.row(query.token)[query.cols.clone()], &self.k.row(key)[query.kv_cols.clone()]);
        pointwise::capped(self.op.cap, f64::from(self.op.scale.0) * dot(q, k))
    }

    fn masked(&self, query: &Query, key: usize, x: f64) -> f64 {
        let Some((dropout, keys)) = self.op.dropout.zip(self.dropout_keys) else { return x };
        let seed = dropout.row_seed(keys[query.token], self.block, query.head as u32);
        pointwise::masked(dropout, seed, key - query.start, x)
    }

    pub(crate) fn forward(&self) -> Vec<Matrix> {
        let (mut out, mut lse) = (self.q.map(|_| 0.0), Matrix::zeros(self.q.rows(), self.op.heads));
        for query in self.queries() {
            let Query { token, head, seen, cols, kv_cols, .. } = &query;
            let sink = self.sinks.as_ref().map(|sinks| sinks[(0, *head)]);
            let scores: Vec<f64> = seen.iter().copied().map(|key| self.score(&query, key)).chain(sink).collect();
            lse[(*token, *head)] = log_sum_exp(&scores);
            for (key, score) in seen.iter().copied().zip(scores) {
                let weight = self.masked(&query, key, (score - lse[(*token, *head)]).exp());
                add_scaled(&mut out.row_mut(*token)[cols.clone()], weight, &self.v.row(key)[kv_cols.clone()]);
            }
        }
        vec![out, lse]
    }

    /// The softmax's gradient is `p · (dp - Σ p · dp)`, and that sum is `dy · out`, with or without dropout.
    pub(crate) fn backward(&self, dy: &Matrix, out: &Matrix, lse: &Matrix) -> Vec<Matrix> {
        let [mut dq, mut dk, mut dv] = [&self.q, &self.k, &self.v].map(|x| x.map(|_| 0.0));
        let mut dsinks = self.sinks.as_ref().map(|_| lse.map(|_| 0.0));
        for query in self.queries() {
            let Query { token, head, seen, cols, kv_cols, .. } = &query;
            let [dy, out, q] = [dy, out, &self.q].map(|x| &x.row(*token)[cols.clone()]);
            let mean_dp = dot(dy, out);
            if let Some((sinks, dsinks)) = self.sinks.as_ref().zip(dsinks.as_mut()) {
                dsinks[(*token, *head)] = -(sinks[(0, *head)] - lse[(*token, *head)]).exp() * mean_dp;
            }
            for key in seen.iter().copied() {
                let [k, v] = [&self.k, &self.v].map(|x| &x.row(key)[kv_cols.clone()]);
                let score = self.score(&query, key);
                let p = (score - lse[(*token, *head)]).exp();
                let dp = self.masked(&query, key, dot(dy, v));
                let ddot = f64::from(self.op.scale.0) * pointwise::cap_slope(self.op.cap, score) * p * (dp - mean_dp);
                add_scaled(&mut dq.row_mut(*token)[cols.clone()], ddot, k);
                add_scaled(&mut dk.row_mut(key)[kv_cols.clone()], ddot, q);
                add_scaled(&mut dv.row_mut(key)[kv_cols.clone()], self.masked(&query, key, p), dy);
            }
        }
        [dq, dk, dv].into_iter().chain(dsinks).collect()
    }
}
