//! The mixers of tokens with a cache, one token at a time.

use ftc_ir::op::{Attention, Cached, Convolve};

use crate::BadIndex;
use crate::attention::{gap, in_window, record_rows};
use crate::matrix::{add_scaled, dot, log_sum_exp};
use crate::pointwise::capped;
use crate::{Array, Matrix, linear_attention, mamba};

pub(crate) fn run(op: Cached, inputs: &[&Array]) -> Result<Vec<Matrix>, BadIndex> {
    let (mut cache, places, operands) = (inputs[0].matrix(), inputs[1].indices(), &inputs[2..]);
    let (rows, per_token, result_like) = match op {
        Cached::Attention(op) => return Ok(vec![attend(op, &mut cache, places, operands)?, cache]),
        Cached::Convolve(_) => (operands[2].cols(), 2, 0),
        Cached::Scan => (operands[2].cols(), 5, 0),
        Cached::LinearAttention(op) => (op.key_size, 6, 2),
    };
    let mut result = Matrix::zeros(0, operands[result_like].cols());
    for (token, slot) in places.iter().enumerate() {
        let own = *slot as usize * rows..(*slot as usize + 1) * rows;
        if own.end > cache.rows() {
            return Err(BadIndex);
        }
        let row = Vec::from_iter(operands[..per_token].iter().map(|operand| operand.row(token)));
        let operands = &Vec::from_iter(row.iter().chain(operands[per_token..].iter().copied()));
        let mut state = cache.some_rows(own.clone());
        result = result.above(match op {
            Cached::Convolve(op) => convolve(op, &mut state, operands),
            Cached::LinearAttention(op) => {
                linear_attention::Recurrence::new(op, operands).resume(&mut state).swap_remove(0)
            }
            Cached::Scan | Cached::Attention(_) => mamba::Scan::new(operands).resume(&mut state),
        });
        own.enumerate().for_each(|(from, to)| cache.row_mut(to).copy_from_slice(state.row(from)));
    }
    Ok(vec![result, cache])
}

fn attend(op: Attention, cache: &mut Matrix, places: &[u32], operands: &[&Array]) -> Result<Matrix, BadIndex> {
    let ([q, k, v], positions) = ([0, 1, 2].map(|input| operands[input].matrix()), operands[3].indices());
    let (mut out, sinks) = (q.map(|_| 0.0), op.sinks_in(operands).map(|sinks| sinks.matrix()));
    for (token, row) in places.iter().map(|row| *row as usize).enumerate() {
        if row >= cache.rows() {
            return Err(BadIndex);
        }
        cache.row_mut(row).copy_from_slice(&[k.row(token), v.row(token)].concat());
        let rows = record_rows(row, positions[token], gap(op, operands, token))?;
        let seen = in_window(&rows, op.window).iter().copied();
        for head in 0..op.heads {
            let (cols, shared) = (head * op.head_size..(head + 1) * op.head_size, head / (op.heads / op.kv_heads));
            let cached = |row: usize, head: usize| &cache.row(row)[head * op.head_size..][..op.head_size];
            let score =
                |row| capped(op.cap, f64::from(op.scale.0) * dot(&q.row(token)[cols.clone()], cached(row, shared)));
            let scores: Vec<f64> = seen.clone().map(score).chain(sinks.as_ref().map(|it| it[(0, head)])).collect();
            let lse = log_sum_exp(&scores);
            for (row, score) in seen.clone().zip(scores) {
                add_scaled(
                    &mut out.row_mut(token)[cols.clone()],
                    (score - lse).exp(),
                    cached(row, op.kv_heads + shared),
                );
            }
        }
    }
    Ok(out)
}

fn convolve(op: Convolve, recent: &mut Matrix, operands: &[&Array]) -> Matrix {
    let (x, positions, weight) = (operands[0].matrix(), operands[1].indices(), operands[2].matrix());
    let (taps, mut sums) = (weight.cols(), x.map(|_| 0.0));
    for (token, position) in positions.iter().enumerate() {
        *recent = Matrix::from_fn(taps, x.cols(), |lag, channel| match lag {
            0 => x[(token, channel)],
            _ if lag <= *position as usize => recent[(lag - 1, channel)],
            _ => 0.0,
        });
        for channel in 0..x.cols() {
            let term = |lag: usize| weight[(channel, taps - 1 - lag)] * recent[(lag, channel)];
            sums[(token, channel)] = (0..taps).map(term).sum();
        }
    }
    let bias = operands.get(3).map_or_else(|| Matrix::zeros(1, x.cols()), |bias| bias.matrix());
    sums.plus_row(&bias).map(|z| if op.silu { z / (1.0 + (-z).exp()) } else { z })
}
