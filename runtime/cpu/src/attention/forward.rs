//! The forward pass: each block of queries keeps a running softmax as it sweeps its keys.

use std::ops::Range;

use ftc_ir::DType;
use ftc_ir::op::{Attention, Dropout};

use super::{Pass, sink};
use crate::gemm::engine::Depth;
use crate::microkernels::{Ahead, Running, Sums, Words};
use crate::view::{View, even_size, piece, pieces};
use crate::workers::{Scratch, Workers};
use crate::{BadIndex, Launch};

const QUERIES: usize = 96;
const KEYS: usize = 256;
/// The most query heads that share one packing of keys and values.
const HEADS: usize = 4;

/// # Safety
///
/// The launch is a sound one of `op`.
pub unsafe fn forward(workers: &mut Workers, op: Attention, launch: &Launch) -> Result<(), BadIndex> {
    // SAFETY: the launch is sound.
    let pass = unsafe { Pass::new(op, launch.inputs, launch.scalars.block, workers.kernels)? };
    let [out, lse] = [0, 1].map(|output| View::from(&launch.outputs[output]));
    let (blocks, group) = (pass.tokens().div_ceil(QUERIES), pass.group(0).len());
    let heads = even_size(group, pass.fitted(HEADS), 1);
    let parts = group.div_ceil(heads);
    workers.run(op.kv_heads * parts * blocks, &|task, scratch| {
        // Late queries see the most keys, so they go first.
        let queries = piece(pass.tokens(), QUERIES, blocks - 1 - task % blocks);
        let (kv_head, part) = (task / blocks / parts, task / blocks % parts);
        let heads = pieces(pass.group(kv_head), heads).nth(part).expect("a group has that many parts");
        // SAFETY: the launch is sound, and these heads of these queries are this task's alone.
        unsafe { pass.attend(kv_head, heads, queries, [out, lse], scratch) }
    });
    Ok(())
}

impl Pass<'_> {
    unsafe fn attend(
        &self,
        kv_head: usize,
        heads: Range<usize>,
        queries: Range<usize>,
        [out, lse]: [View; 2],
        mut scratch: Scratch,
    ) {
        let (table, size, block) = (self.table, self.op.head_size, self.fitted(KEYS));
        let key_panels = table.panels(&mut scratch, block, size);
        let value_panels = table.panels(&mut scratch, size, block);
        let buffer = scratch.matrix(table.packed, table.tile_rows, size + 1);
        let scores = scratch.matrix(DType::F32, table.tile_rows, block);
        let weights = scratch.matrix(table.packed, table.tile_rows, block);
        // These two have a row for each query of each head.
        let sums = scratch.matrix(DType::F32, heads.len() * queries.len(), size);
        let mut running = [Running::EMPTY; HEADS * QUERIES];
        let row = |head: usize, query: usize| (head - heads.start) * queries.len() + query - queries.start;

        let seen = self.seen(queries.clone(), &(0..self.tokens())).expect("a query sees itself");
        let (mut ahead, band_count) = (Ahead::new(), heads.len() * queries.len().div_ceil(table.tile_rows));

        // SAFETY: the caller vouches for the operands and results. All else is scratch with room for whole vectors,
        // and a band's keys lie in the block that was packed.
        unsafe {
            sums.clear();
            for keys in pieces(seen.clone(), block).filter(|keys| self.seen(queries.clone(), keys).is_some()) {
                table.pack(self.head(self.k, kv_head, keys.clone()), Depth::AlongRows, key_panels);
                table.pack(self.head(self.v, kv_head, keys.clone()), Depth::DownColumns, value_panels);
                let mut next_keys = pieces(keys.end..seen.end.min(keys.end + block), block.div_ceil(band_count));
                let bands =
                    heads.clone().flat_map(|head| pieces(queries.clone(), table.tile_rows).map(move |own| (head, own)));
                for (head, own) in bands {
                    let Some(band) = self.band(head, own.clone(), &keys) else { continue };
                    let (next_head, next_queries) = self.band_after(head, &own, &queries);
                    ahead.restart();
                    ahead.push(self.head(self.q, next_head, next_queries));
                    match next_keys.next() {
                        Some(keys) => {
                            [self.k, self.v].into_iter().for_each(|x| ahead.push(self.head(x, kv_head, keys.clone())))
                        }
                        None => ahead.push(self.head(out, head, own.clone())),
                    }

                    let (skipped, rows) = (band.keys.start - keys.start, row(head, own.start)..row(head, own.end));
                    let scores = Sums { view: band.corner(scores), factor: self.op.scale.0, adds: false };
                    let sums = Sums { view: sums.cut_rows(rows.clone()), factor: 1.0, adds: true };
                    let q = table.words_for(band.keys.len(), self.head(self.q, head, own), None, buffer);
                    table.multiply(q, table.skip(key_panels, skipped, 0), size, scores, &mut ahead);
                    band.cap.into_iter().for_each(|cap| (table.softmax.cap)(scores.view, cap));
                    (table.softmax.weigh)(scores.view, &band.key_ranges(), &mut running[rows], sums.view, weights);
                    let values = table.skip(value_panels, 0, skipped);
                    table.multiply(Words::of_rows(weights), values, band.keys.len(), sums, &mut ahead);
                }
            }
            let kept = self.op.dropout.map_or(1.0, Dropout::scale);
            for head in heads.clone() {
                let rows = row(head, queries.start)..row(head, queries.end);
                let (sums, running) = (sums.cut_rows(rows.clone()), &mut running[rows]);
                let sink = self.sinks.map(|sinks| sink(self.kernels, sinks, head));
                for (query, Running { max, sum }) in queries.clone().zip(&mut *running) {
                    let mut total = *max + sum.ln();
                    if let Some(sink) = sink {
                        total = total.max(sink) + (-(total - sink).abs()).exp().ln_1p();
                        // Should this overflow, the result is 0, as it is in the limit.
                        *sum += (sink - *max).exp();
                    }
                    *lse.row::<f32>(query).add(head) = total;
                }
                (table.typed.normalize)(sums, running, kept, self.head(out, head, queries.clone()));
            }
        }
    }
}
