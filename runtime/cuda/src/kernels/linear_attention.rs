//! Launches of `linear_attention.cu`.

use ftc_ir::Extent;
use ftc_ir::op::{Definition, LinearAttention, LinearAttentionGrad};

use super::module::Constants;
use super::operands::{OpOperands, Tensor, arguments, narrowed};
use super::{Argument, Base, Family, Float, Launch, Module, Step, Work};

const THREADS: usize = 128;
const CHUNK: usize = LinearAttention::CHUNK;
const MAX_SIZE: usize = LinearAttention::MAX_HEAD_SIZE;

/// The size of `Shared` in `linear_attention.cuh`.
const fn shared_bytes(float: Float) -> usize {
    let tiles = 2 * float.tile_bytes(CHUNK, MAX_SIZE) + float.tile_bytes(MAX_SIZE + 6 * CHUNK, CHUNK);
    tiles + (2 * (CHUNK + 1) + 3 + 3 * 4) * CHUNK * size_of::<f32>()
}

pub(super) fn constants(float: Float) -> Constants {
    vec![("THREADS", THREADS), ("CHUNK", CHUNK), ("MAX_SIZE", MAX_SIZE), ("SHARED_BYTES", shared_bytes(float))]
}

/// `LinearAttention` in `linear_attention.cuh`, given the forward op's operands.
fn fields(op: LinearAttention, operands: &[Tensor]) -> Vec<Argument> {
    let ([q, k, v, log_decay, beta, positions], [for_q, for_k]) =
        (std::array::from_fn(|input| operands[input]), op.scales());
    let LinearAttention { key_heads, value_heads, key_size, value_size, delta_rule } = op;
    arguments![
        q.rows,
        key_heads,
        value_heads,
        key_size,
        value_size,
        delta_rule,
        for_q as f32,
        for_k as f32,
        q,
        k,
        v,
        log_decay,
        beta,
        positions
    ]
}

fn launch(like: Tensor, entry: &'static str, [x, y, z]: [usize; 3], arguments: Vec<Argument>, work: Work) -> Step {
    Step::Kernel(Launch {
        module: Module { family: Family::LinearAttention, float: like.float() },
        entry,
        grid: [if like.rows.room == 0 { 0 } else { narrowed(x) }, narrowed(y), narrowed(z)],
        threads: narrowed(THREADS),
        shared_bytes: narrowed(shared_bytes(like.float())),
        arguments,
        work,
    })
}

const fn by_slices(op: LinearAttention, slots: usize) -> [usize; 3] {
    [op.value_heads, op.value_size.div_ceil(CHUNK), slots]
}

fn work(op: &dyn Definition, operands: &OpOperands) -> Work {
    let tokens = operands.outputs[0].rows.room;
    Work { flops: op.flops(&[], Extent { tokens, scored: 0 }), bytes: operands.bytes() as f64 }
}

pub(super) fn forward(operands: &OpOperands, op: LinearAttention) -> Step {
    let (y, checkpoints) = (operands.outputs[0], operands.outputs[1]);
    let arguments = arguments![fields(op, &operands.inputs), y, checkpoints];
    launch(y, "linear_attention", by_slices(op, 1), arguments, work(&op, operands))
}

pub(super) fn cached(operands: &OpOperands, op: LinearAttention) -> Step {
    let (slots, y, cache) = (operands.inputs[1], operands.outputs[0], operands.outputs[1]);
    let arguments = arguments![fields(op, &operands.inputs[2..]), slots, y, cache, Base::Scalars];
    launch(y, "cached_linear_attention", by_slices(op, cache.rows.room / op.key_size), arguments, work(&op, operands))
}

pub(super) fn backward(operands: &OpOperands, op: LinearAttention) -> Vec<Step> {
    let (dy, checkpoints, fields) = (operands.inputs[0], operands.inputs[1], || fields(op, &operands.inputs[2..]));
    let [dq, dk, dv, dlog_decay, dbeta] = std::array::from_fn(|output| operands.outputs[output]);
    let gradients = arguments![dy, checkpoints, Base::Workspace, dq, dk, dv, dlog_decay, dbeta];
    let by_chunks = [dy.rows.room.div_ceil(CHUNK), op.key_heads, 1];
    vec![
        launch(
            dy,
            "linear_attention_states_grad",
            by_slices(op, 1),
            arguments![fields(), dy, Base::Workspace],
            work(&op, operands),
        ),
        launch(
            dy,
            "linear_attention_grad",
            by_chunks,
            arguments![fields(), gradients],
            work(&LinearAttentionGrad(op), operands),
        ),
    ]
}
