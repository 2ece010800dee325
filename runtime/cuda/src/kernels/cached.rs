//! Launches of `cached.cu`.

use ftc_ir::op::{Attention, Cached, Scan};

use super::module::Constants;
use super::operands::{self, OpOperands, SWEEP_THREADS, Sweep, arguments};
use super::{Base, Step, linear_attention, mamba};

pub(super) fn constants() -> Constants {
    vec![("MAX_STATES", Scan::MAX_STATES), ("MAX_HEAD_SIZE", Attention::MAX_HEAD_SIZE)]
}

pub(super) fn lower(operands: &OpOperands, op: Cached) -> Vec<Step> {
    let (inputs, y, cache) = (&operands.inputs[1..], operands.outputs[0], operands.outputs[1]);
    let by_channels = Sweep::new(y.float(), y.cols.div_ceil(SWEEP_THREADS));
    match op {
        Cached::Attention(op) => attend(operands, op),
        Cached::Convolve(op) => {
            let (_, fields) = mamba::convolution(op, inputs);
            vec![by_channels.launch("cached_convolve", arguments![fields, cache, y], operands.bytes())]
        }
        Cached::LinearAttention(op) => vec![linear_attention::forward(operands, op, true)],
        Cached::Scan => {
            let arguments = [mamba::fields(inputs), arguments![cache, y]].concat();
            vec![by_channels.launch("cached_scan", arguments, operands.bytes())]
        }
    }
}

fn attend(
    operands: &OpOperands,
    op @ Attention { heads, kv_heads, head_size, scale, cap, window, .. }: Attention,
) -> Vec<Step> {
    let [cache, q, k, v, positions] = std::array::from_fn(|input| operands.inputs[input]);
    let (room, out) = (cache.rows.room, operands.outputs[0]);
    let window = window.map_or(room, |window| window.min(room));
    let store = arguments![k.rows, k.cols, room, k, v, positions, cache, Base::Scalars];
    let attend = arguments![
        q.rows,
        heads,
        kv_heads,
        head_size,
        window,
        room,
        scale.0,
        operands::cap(cap),
        q,
        positions,
        op.sinks_in(&operands.inputs).map(|sinks| sinks.address),
        cache,
        out
    ];
    let threads = head_size.next_multiple_of(32).min(SWEEP_THREADS);
    let by_heads = Sweep { float: q.float(), blocks: [q.rows.room * heads, head_size.div_ceil(threads)], threads };
    vec![
        Sweep::by_rows(k).launch("cache_keys", store, 4 * k.bytes()),
        by_heads.launch("cached_attention", attend, 2 * q.bytes() + cache.bytes()),
    ]
}
