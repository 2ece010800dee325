//! Launches of the attention kernels, and the sizes of their tiles.

use ftc_ir::op::Attention;

use super::module::Constants;
use super::operands::{self, OpOperands, Tensor, arguments, narrowed};
use super::{Argument, Base, Family, Float, Launch, Module, Step, Width, Work};

/// The size of `Query` in `attention_backward.cu`.
const QUERY_BYTES: usize = 16;

/// The largest tiles that fit 255 registers and 99 KiB of shared memory.
pub(super) struct Shape {
    module: Module,
    width: usize,
    warps: usize,
    /// The warps that have the same rows. Each makes all their scores, and its own slice of the results' channels.
    slices: usize,
    /// Of 16 rows each, for a warp. With two, a fragment of keys serves twice, and shared memory keeps up with an H100.
    strips: usize,
    /// Rows of the streaming side in a tile.
    step: usize,
    /// For each streaming tile. With two, the next arrives during the work on the last.
    buffers: usize,
    shared_bytes: usize,
}

impl Shape {
    pub fn forward(width: Width, float: Float) -> Self {
        let (warps, slices, strips, step) = match (float, width) {
            (Float::F32, Width::Broadest) => (4, 4, 1, 16),
            (Float::F32, _) => (4, 1, 1, 16),
            (Float::Bf16 | Float::F16, Width::Narrow) => (4, 1, 2, 64),
            (Float::Bf16 | Float::F16, Width::Usual) => (4, 1, 2, 48),
            (Float::Bf16 | Float::F16, Width::Broad) => (4, 1, 1, 32),
            (Float::Bf16 | Float::F16, Width::Broadest) => (8, 2, 1, 16),
        };
        let (module, width) = (Module { family: Family::Attention(width), float }, width.channels());
        let shared_bytes = float.tile_bytes(16 * warps / slices * strips + 2 * step, width);
        Self { module, width, warps, slices, strips, step, buffers: 1, shared_bytes }
    }

    pub fn backward(width: Width, float: Float) -> Self {
        let (warps, slices, step, buffers) = match (float, width) {
            (Float::F32, Width::Narrow | Width::Usual) => (4, 1, 8, 2),
            (Float::F32, Width::Broad) => (2, 1, 8, 2),
            (Float::F32, Width::Broadest) => (4, 4, 8, 1),
            (Float::Bf16 | Float::F16, Width::Narrow) => (4, 1, 64, 2),
            (Float::Bf16 | Float::F16, Width::Usual) => (4, 1, 32, 2),
            (Float::Bf16 | Float::F16, Width::Broad) => (3, 1, 16, 2),
            (Float::Bf16 | Float::F16, Width::Broadest) => (8, 4, 16, 1),
        };
        let (module, width) = (Module { family: Family::AttentionGrad(width), float }, width.channels());
        let tiles = float.tile_bytes(2 * 16 * warps / slices + 2 * buffers * step, width);
        Self {
            module,
            width,
            warps,
            slices,
            strips: 1,
            step,
            buffers,
            shared_bytes: tiles + buffers * step * QUERY_BYTES,
        }
    }

    /// Those of the keys' and values' gradients that one warp makes.
    fn channels(&self) -> usize {
        self.width.min(128)
    }

    pub fn constants(&self) -> Constants {
        vec![
            ("WIDTH", self.width),
            ("CHANNELS", self.channels()),
            ("WARPS", self.warps),
            ("SLICES", self.slices),
            ("STRIPS", self.strips),
            ("STEP", self.step),
            ("BUFFERS", self.buffers),
            ("SHARED_BYTES", self.shared_bytes),
        ]
    }

    fn tiles(&self, tokens: usize) -> usize {
        tokens.div_ceil(16 * self.warps / self.slices * self.strips)
    }

    fn launch(&self, entry: &'static str, grid: [usize; 2], arguments: Vec<Argument>, work: Work) -> Step {
        Step::Kernel(Launch {
            module: self.module.clone(),
            entry,
            grid: [narrowed(grid[0]), narrowed(grid[1]), 1],
            threads: narrowed(32 * self.warps),
            shared_bytes: narrowed(self.shared_bytes),
            arguments,
            work,
        })
    }
}

/// `Attention` in `attention.cuh`, from the operands of the forward op.
fn settings(operands: &OpOperands, op: Attention, inputs: &[Tensor]) -> Argument {
    let (q, k, v, positions) = (inputs[0], inputs[1], inputs[2], inputs[3]);
    let (mask, window) = (operands.mask(op.dropout, inputs.get(4)), op.window.unwrap_or(usize::MAX).min(q.rows.room));
    let Attention { heads, kv_heads, head_size, scale, cap, .. } = op;
    let cap = operands::cap(cap);
    arguments![q, k, v, positions, Base::Scalars, q.rows, mask, heads, kv_heads, head_size, window, scale.0, cap].into()
}

fn work(op: Attention, products: usize, tensors: &[Tensor]) -> Work {
    let extent = ftc_ir::Extent { tokens: tensors[0].rows.room, scored: 0 };
    let bytes: usize = tensors.iter().map(|tensor| tensor.bytes()).sum();
    Work { flops: products as f64 * op.product_flops(extent), bytes: bytes as f64 }
}

pub(super) fn forward(operands: &OpOperands, op: Attention) -> Vec<Step> {
    let (q, k, v, out, lse) =
        (operands.inputs[0], operands.inputs[1], operands.inputs[2], operands.outputs[0], operands.outputs[1]);
    let shape = Shape::forward(Width::of(op), q.float());
    let sinks = op.sinks_in(&operands.inputs).map(|sinks| sinks.address);
    let (grid, arguments) = (
        [shape.tiles(q.rows.room) * op.heads, 1],
        arguments![settings(operands, op, &operands.inputs), sinks, out, lse],
    );
    vec![shape.launch("attention", grid, arguments, work(op, 1 + shape.slices, &[q, k, v, out, lse]))]
}

/// The workspace, which has room for a row of f32 gradients for each head, holds a `Query` for each.
pub(super) fn backward(operands: &OpOperands, op: Attention) -> Vec<Step> {
    let [dy, out, lse, q, k, v] = [0, 1, 2, 3, 4, 5].map(|input| operands.inputs[input]);
    let [dq, dk, dv] = [0, 1, 2].map(|output| operands.outputs[output]);
    let (shape, settings) = (Shape::backward(Width::of(op), q.float()), settings(operands, op, &operands.inputs[3..]));
    let (tiles, parts) = (shape.tiles(q.rows.room), op.head_size.div_ceil(shape.channels() * shape.slices));
    let mut steps = vec![
        shape.launch(
            "attention_grad_queries",
            [tiles * op.heads, 1],
            arguments![settings.clone(), dy, out, lse, Base::Workspace, dq],
            work(op, 1 + 2 * shape.slices, &[dy, out, lse, q, k, v, dq]),
        ),
        shape.launch(
            "attention_grad_keys",
            [tiles * op.kv_heads, parts],
            arguments![settings, dy, Base::Workspace, dk, dv],
            work(op, 2 + 2 * parts * shape.slices, &[dy, q, k, v, dk, dv]),
        ),
    ];
    steps.extend(op.sinks_in(&operands.inputs).map(|&sinks| {
        let (grid, dsinks) = ([q.rows.room.div_ceil(32 * shape.warps), op.heads], operands.outputs[3]);
        let arguments = arguments![q.rows, op.heads, sinks, Base::Workspace, dsinks];
        shape.launch("attention_grad_sinks", grid, arguments, work(op, 0, &[lse, dsinks]))
    }));
    steps
}
