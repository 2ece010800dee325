//! The backward pass, which recomputes each block of scores once and takes all three gradients from it.
//!
//! A block adds to the gradients of its queries and of its keys. The blocks on one diagonal of the score matrix have
//! neither in common, so they run side by side; and the diagonals run in order, which fixes the order of every sum.

use std::ops::Range;

use ftc_ir::DType;
use ftc_ir::op::AttentionGrad;

use super::{Pass, sink};
use crate::gemm::engine::Depth;
use crate::microkernels::{Ahead, Sums, Words};
use crate::view::{View, piece, pieces};
use crate::workers::{Scratch, Workers};
use crate::{BadIndex, Launch};

const BLOCK: usize = 128;

struct Gradient<'a> {
    pass: Pass<'a>,
    dy: View,
    lse: View,
    /// Each head's `dy · out`, which is the mean of its weights' gradients. It follows the sums in the workspace.
    means: View,
    /// The f32 sums of dq, dk and dv, in the workspace, with a row for each token of one head after another.
    sums: [View; 3],
}

/// # Safety
///
/// The launch is a sound one of `op`.
pub unsafe fn backward(workers: &mut Workers, op: AttentionGrad, launch: &Launch) -> Result<(), BadIndex> {
    // SAFETY: the launch is sound, and its later operands are those of the forward op.
    let pass = unsafe { Pass::new(op.0, &launch.inputs[3..], launch.scalars.block, workers.kernels)? };
    let [dy, out, lse] = [0, 1, 2].map(|input| View::from(&launch.inputs[input]));
    let (tokens, heads, kv_heads) = (pass.tokens(), op.0.heads, op.0.kv_heads);
    let workspace = View::dense(launch.workspace, DType::F32, (heads + 2 * kv_heads) * tokens, op.padded_head_size());
    let sums = [(0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads)]
        .map(|(first, count)| workspace.cut(first * tokens..(first + count) * tokens, 0..op.0.head_size));
    let block = pass.fitted(BLOCK);
    let diagonals = (0..tokens).map(|query| query / block - pass.first_key(query) / block + 1).max().unwrap_or(0);
    let means = View::dense(workspace.address(workspace.rows, 0), DType::F32, tokens, heads);
    workers.split_rows(dy, &|rows| {
        let [dy, out] = [dy, out].map(|matrix| matrix.cut_rows(rows.clone()).in_rows_of(op.0.head_size));
        // SAFETY: the launch is sound, and these rows of the means are this task's alone.
        unsafe { (pass.table.typed.dots)(dy, out, means.cut_rows(rows).in_rows_of(1)) }
    });
    if let Some(sinks) = pass.sinks {
        let dsinks = View::from(&launch.outputs[3]);
        workers.split_rows(dy, &|rows| {
            // SAFETY: the launch is sound, the three have an f32 for each head of each token, and these rows of the
            // result are this task's alone.
            (0..heads).for_each(|head| unsafe {
                let sink = sink(pass.kernels, sinks, head);
                for token in rows.clone() {
                    let [share, lse, mean] = [dsinks, lse, means].map(|matrix| matrix.row::<f32>(token).add(head));
                    *share = -(sink - *lse).exp() * *mean;
                }
            });
        });
    }
    let gradient = Gradient { pass, dy, lse, means, sums };

    for diagonal in 0..diagonals {
        let blocks = tokens.div_ceil(block) - diagonal;
        workers.run(kv_heads * blocks, &|task, scratch| {
            let [queries, keys] = [diagonal, 0].map(|offset| piece(tokens, block, task % blocks + offset));
            // SAFETY: the launch is sound, and no other task of this diagonal has these queries or keys of this head.
            unsafe { gradient.add_block(task / blocks, queries, keys, scratch) }
        });
    }
    let (pass, results) = (&gradient.pass, [0, 1, 2].map(|output| View::from(&launch.outputs[output])));
    workers.split_rows(dy, &|rows| {
        for ((sums, result), scale) in sums.into_iter().zip(results).zip([op.0.scale.0, op.0.scale.0, 1.0]) {
            for head in 0..result.cols / op.0.head_size {
                let (sums, result) = (gradient.rows(sums, head, rows.clone()), pass.head(result, head, rows.clone()));
                // SAFETY: the main diagonal wrote all the sums, and these rows of the results are this task's alone.
                unsafe { (pass.table.typed.finish)(sums, scale, None, None, result) }
            }
        }
    });
    Ok(())
}

impl Gradient<'_> {
    fn rows(&self, sums: View, head: usize, tokens: Range<usize>) -> View {
        let first = head * self.pass.tokens();
        sums.cut_rows(first + tokens.start..first + tokens.end)
    }

    /// The queries from the first to the last that sees one of the keys.
    fn seeing(&self, queries: &Range<usize>, keys: &Range<usize>) -> Option<Range<usize>> {
        let first = queries.start.max(keys.start);
        (first..queries.end).rfind(|&query| self.pass.first_key(query) < keys.end).map(|last| first..last + 1)
    }

    unsafe fn add_block(&self, kv_head: usize, queries: Range<usize>, keys: Range<usize>, mut scratch: Scratch) {
        let (pass, [dq, dk, dv]) = (&self.pass, self.sums);
        let (table, size, block) = (pass.table, pass.op.head_size, pass.fitted(BLOCK));
        // The main diagonal comes first and reaches every query and key, so it starts the sums.
        let adds = queries != keys;
        let Some((keys, queries)) = pass.seen(queries.clone(), &keys).zip(self.seeing(&queries, &keys)) else { return };

        let [keys_across, values_across] = [(); 2].map(|()| table.panels(&mut scratch, block, size));
        let [keys_down, q_down, dy_down] = [(); 3].map(|()| table.panels(&mut scratch, size, block));
        let [scores, dweights] = [(); 2].map(|()| scratch.matrix(DType::F32, table.tile_rows, block));
        let [weights, dscores] = [(); 2].map(|()| scratch.matrix(table.packed, block, block));
        let row_buffer = scratch.matrix(table.packed, table.tile_rows, size + 1);
        let column_buffer = table.panels(&mut scratch, 1, block);
        let mut ahead = Ahead::new();
        let rows_of = |some: &Range<usize>| some.start - queries.start..some.end - queries.start;
        let cols_of = |some: &Range<usize>| some.start - keys.start..some.end - keys.start;

        // SAFETY: the caller vouches for the operands and sums, whose rows have room for whole vectors. All else is
        // scratch made for a whole block, and the bands write all of `weights` and `dscores` before they are read.
        unsafe {
            let [k, v] = [pass.k, pass.v].map(|matrix| pass.head(matrix, kv_head, keys.clone()));
            table.pack(k, Depth::AlongRows, keys_across);
            table.pack(v, Depth::AlongRows, values_across);
            table.pack(k, Depth::DownColumns, keys_down);
            for (number, head) in pass.group(kv_head).enumerate() {
                for own in pieces(queries.clone(), table.tile_rows) {
                    let band = pass.band(head, own.clone(), &keys);
                    let cols = band.as_ref().map_or(0..0, |band| cols_of(&band.keys));
                    let [weights, dscores] = [weights, dscores].map(|matrix| matrix.cut_rows(rows_of(&own)));
                    for unseen in [0..cols.start, cols.end..keys.len()].into_iter().filter(|cols| !cols.is_empty()) {
                        weights.cut_cols(unseen.clone()).clear();
                        dscores.cut_cols(unseen).clear();
                    }
                    let Some(band) = band else { continue };
                    let dq = Sums { view: self.rows(dq, head, own.clone()), factor: 1.0, adds };
                    let (next_head, next_queries) = pass.band_after(head, &own, &queries);
                    ahead.restart();
                    ahead.push(dq.view);
                    ahead.push(pass.head(pass.q, next_head, next_queries.clone()));
                    ahead.push(pass.head(self.dy, next_head, next_queries));

                    let (scores, dweights) = (band.corner(scores), band.corner(dweights));
                    let mut across = |lhs: View, rhs, view, factor| {
                        let lhs = table.words_for(cols.len(), pass.head(lhs, head, own.clone()), None, row_buffer);
                        let sums = Sums { view, factor, adds: false };
                        table.multiply(lhs, table.skip(rhs, cols.start, 0), size, sums, &mut ahead);
                    };
                    across(pass.q, keys_across, scores, pass.op.scale.0);
                    across(self.dy, values_across, dweights, 1.0);
                    band.cap.into_iter().for_each(|cap| (table.softmax.cap)(scores, cap));
                    let rows = [self.lse.cut(own.clone(), head..head + 1), self.means.cut(own.clone(), head..head + 1)];
                    let (weights, dscores) = (weights.cut_cols(cols.clone()), dscores.cut_cols(cols.clone()));
                    (table.softmax.weigh_grad)(scores, dweights, &band.key_ranges(), rows, weights, dscores);
                    let rhs = table.skip(keys_down, 0, cols.start);
                    table.multiply(Words::of_rows(dscores), rhs, cols.len(), dq, &mut ahead);
                }
                for (lhs, rhs, panels, sums) in [(weights, self.dy, dy_down, dv), (dscores, pass.q, q_down, dk)] {
                    table.pack(pass.head(rhs, head, queries.clone()), Depth::DownColumns, panels);
                    if number == 0 {
                        ahead.push(self.rows(sums, kv_head, keys.clone()));
                    }
                    for keys in pieces(keys.clone(), table.panel_width()) {
                        let Some(rows) = self.seeing(&queries, &keys).map(|some| rows_of(&some)) else { continue };
                        let lhs = lhs.cut(rows.clone(), cols_of(&keys));
                        let lhs = pass.kernels.of(lhs.dtype).transposed_words(lhs, column_buffer);
                        let sums = Sums { view: self.rows(sums, kv_head, keys), factor: 1.0, adds: adds || number > 0 };
                        table.multiply(lhs, table.skip(panels, 0, rows.start), rows.len(), sums, &mut ahead);
                    }
                }
            }
        }
    }
}
