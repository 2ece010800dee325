//! Launches of `cached.cu` and `cached_attention.cu`.

use ftc_ir::op::{Attention, Cached, Scan};

use super::module::Constants;
use super::operands::{self, OpOperands, SWEEP_THREADS, Sweep, arguments};
use super::{Base, SCRATCH_BYTES, Step, linear_attention, mamba};

/// The fewest keys that are worth a warp, and the most warps for one head.
const LEAST_KEYS: usize = 32;
const MOST_SHARES: usize = 128;

pub(super) fn constants() -> Constants {
    vec![("MAX_STATES", Scan::MAX_STATES), ("MAX_HEAD_SIZE", Attention::MAX_HEAD_SIZE), ("LEAST_KEYS", LEAST_KEYS)]
}

pub(super) fn lower(operands: &OpOperands, op: Cached) -> Vec<Step> {
    let (slots, inputs, y, cache) =
        (operands.inputs[1], &operands.inputs[2..], operands.outputs[0], operands.outputs[1]);
    let by_channels = || {
        let blocks = [y.cols.div_ceil(SWEEP_THREADS), cache.rows.room / inputs[2].cols];
        Sweep { blocks, ..Sweep::new(y.float(), 0) }
    };
    match op {
        Cached::Attention(op) => attend(operands, op),
        Cached::Convolve(op) => {
            let (_, fields) = mamba::convolution(op, inputs);
            vec![by_channels().launch("cached_convolve", arguments![fields, slots, cache, y], operands.bytes())]
        }
        Cached::LinearAttention(op) => vec![linear_attention::cached(operands, op)],
        Cached::Scan => {
            let arguments = [mamba::fields(inputs), arguments![slots, cache, y, Base::Scalars]].concat();
            vec![by_channels().launch("cached_scan", arguments, operands.bytes())]
        }
    }
}

fn attend(
    operands: &OpOperands,
    op @ Attention { heads, kv_heads, head_size, scale, cap, window, .. }: Attention,
) -> Vec<Step> {
    let [cache, places, q, k, v, positions] = std::array::from_fn(|input| operands.inputs[input]);
    let (room, out, gaps) = (cache.rows.room, operands.outputs[0], op.gaps_in(&operands.inputs).copied());
    let window = window.map_or(room, |window| window.min(room));
    let store = arguments![k.rows, k.cols, room, k, v, places, positions, gaps, cache, Base::Scalars];
    let sinks = op.sinks_in(&operands.inputs).map(|sinks| sinks.address);
    // The scratch memory has room for this many shares of one token.
    let parts = (SCRATCH_BYTES / (heads * (head_size + 2) * size_of::<f32>())).max(1);
    let mut steps = vec![Sweep::by_rows(k).launch("cache_keys", store, 4 * k.bytes())];
    for first in (0..q.rows.room).step_by(parts) {
        let [q, places, positions, out] = [q, places, positions, out].map(|tensor| tensor.window(first, parts));
        let gaps = gaps.map(|gaps| gaps.window(first, parts));
        let shares = (parts / q.rows.room).min(window.div_ceil(LEAST_KEYS)).min(MOST_SHARES);
        let fields = arguments![q.rows, places, positions, gaps, Base::Scratch, heads, head_size, window, room, shares];
        let blocks = (32 * q.rows.room * heads).div_ceil(SWEEP_THREADS);
        let by_heads = |deep| Sweep { blocks: [blocks, deep], ..Sweep::new(q.float(), blocks) };
        let attend = arguments![fields.clone(), kv_heads, scale.0, operands::cap(cap), q, cache];
        steps.push(by_heads(shares).launch("cached_attention", attend, q.bytes() + cache.bytes()));
        let finish = arguments![fields, sinks, out];
        steps.push(by_heads(head_size.div_ceil(32)).launch("cached_attention_finish", finish, out.bytes()));
    }
    steps
}
