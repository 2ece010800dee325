//! Launches of the attention kernels, and the sizes of their tiles.

use ftc_ir::op::Attention;

use super::module::Constants;
use super::operands::{self, OpOperands, Tensor, arguments, narrowed};
use super::{Argument, Base, Family, Float, Launch, Module, Step, Team, Variant, Width, Work};

/// The size of `Query` in `attention_backward.cu`.
const QUERY_BYTES: usize = 16;

/// The largest tiles that fit 255 registers and, but for Hopper's own kernels, 99 KiB of shared memory.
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

impl Team {
    fn of(operands: &OpOperands, op: Attention) -> Self {
        let (width, float) = (Width::of(op), operands.outputs[0].float());
        let is_wanted = operands.variants.contains(&Variant::WarpgroupAttention);
        if is_wanted && Self::Warpgroup.takes(width, float) { Self::Warpgroup } else { Self::Warp }
    }

    pub(super) fn takes(self, width: Width, float: Float) -> bool {
        self == Self::Warp || (width <= Width::Usual && float != Float::F32)
    }

    const fn tile_bytes(self, float: Float, rows: usize, cols: usize) -> usize {
        match self {
            Self::Warp => float.tile_bytes(rows, cols),
            Self::Warpgroup => rows * cols * float.size(),
        }
    }

    /// The kernels of the forward op, and of the two sweeps of its gradient.
    const fn entries(self) -> [&'static str; 3] {
        match self {
            Self::Warp => ["attention", "attention_grad_queries", "attention_grad_keys"],
            Self::Warpgroup => ["attention_wgmma", "attention_grad_queries_wgmma", "attention_grad_keys_wgmma"],
        }
    }
}

impl Shape {
    pub fn forward(width: Width, team: Team, float: Float) -> Self {
        let (warps, slices, strips, step) = match (float, width) {
            _ if team == Team::Warpgroup => (8, 1, 1, 128),
            (Float::F32, Width::Broadest) => (4, 4, 1, 16),
            (Float::F32, _) => (4, 1, 1, 16),
            (Float::Bf16 | Float::F16, Width::Narrow) => (4, 1, 2, 64),
            (Float::Bf16 | Float::F16, Width::Usual) => (4, 1, 2, 48),
            (Float::Bf16 | Float::F16, Width::Broad) => (4, 1, 1, 32),
            (Float::Bf16 | Float::F16, Width::Broadest) => (8, 2, 1, 16),
        };
        let (module, width) = (Module { family: Family::Attention(width, team), float }, width.channels());
        let shared_bytes = team.tile_bytes(float, 16 * warps / slices * strips + 2 * step, width);
        Self { module, width, warps, slices, strips, step, buffers: 1, shared_bytes }
    }

    pub fn backward(width: Width, team: Team, float: Float) -> Self {
        let (warps, slices, step, buffers) = match (float, width) {
            _ if team == Team::Warpgroup => (8, 1, 64, 2),
            (Float::F32, Width::Narrow | Width::Usual) => (4, 1, 8, 2),
            (Float::F32, Width::Broad) => (2, 1, 8, 2),
            (Float::F32, Width::Broadest) => (4, 4, 8, 1),
            (Float::Bf16 | Float::F16, Width::Narrow) => (4, 1, 64, 2),
            (Float::Bf16 | Float::F16, Width::Usual) => (4, 1, 32, 2),
            (Float::Bf16 | Float::F16, Width::Broad) => (3, 1, 16, 2),
            (Float::Bf16 | Float::F16, Width::Broadest) => (8, 4, 16, 1),
        };
        let (module, width) = (Module { family: Family::AttentionGrad(width, team), float }, width.channels());
        let tiles = team.tile_bytes(float, 2 * 16 * warps / slices + 2 * buffers * step, width);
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

/// `Heads` in `attention.cuh`.
fn heads(tensor: Tensor) -> Argument {
    arguments![tensor, tensor.pitch].into()
}

/// `Attention` in `attention.cuh`, from the operands of the forward op.
fn settings(operands: &OpOperands, op: Attention, inputs: &[Tensor]) -> Argument {
    let ([q, k, v], rows, positions) = ([0, 1, 2].map(|input| heads(inputs[input])), inputs[0].rows, inputs[3]);
    let (mask, window) = (operands.mask(op.dropout, inputs.get(4)), op.window.unwrap_or(usize::MAX).min(rows.room));
    let Attention { heads, kv_heads, head_size, scale, cap, .. } = op;
    let (cap, gaps) = (operands::cap(cap), op.gaps_in(inputs).copied());
    arguments![q, k, v, positions, gaps, Base::Scalars, rows, mask, heads, kv_heads, head_size, window, scale.0, cap]
        .into()
}

fn work(op: Attention, products: usize, tensors: &[Tensor]) -> Work {
    let extent = ftc_ir::Extent { tokens: tensors[0].rows.room, scored: 0 };
    let bytes: usize = tensors.iter().map(|tensor| tensor.bytes()).sum();
    Work { flops: products as f64 * op.product_flops(extent), bytes: bytes as f64 }
}

pub(super) fn forward(operands: &OpOperands, op: Attention) -> Vec<Step> {
    let (q, k, v, out, lse) =
        (operands.inputs[0], operands.inputs[1], operands.inputs[2], operands.outputs[0], operands.outputs[1]);
    let team = Team::of(operands, op);
    let shape = Shape::forward(Width::of(op), team, q.float());
    let sinks = op.sinks_in(&operands.inputs).map(|sinks| sinks.address);
    let (grid, arguments) = (
        [shape.tiles(q.rows.room) * op.heads, 1],
        arguments![settings(operands, op, &operands.inputs), sinks, heads(out), lse],
    );
    vec![shape.launch(team.entries()[0], grid, arguments, work(op, 1 + shape.slices, &[q, k, v, out, lse]))]
}

/// The workspace holds a `Query` for each head of each token.
pub(super) fn backward(operands: &OpOperands, op: Attention, inputs: &[Tensor], angles: Option<Tensor>) -> Vec<Step> {
    let [dy, out, lse, q, k, v] = [0, 1, 2, 3, 4, 5].map(|input| inputs[input]);
    let (pairs, longest) = angles.map_or((0, 0), |angles| (angles.cols / 2, angles.rows.room));
    let rotation: Argument = arguments![angles.map(|angles| angles.address), pairs, longest].into();
    let [dq, dk, dv] = [0, 1, 2].map(|output| operands.outputs[output]);
    let team = Team::of(operands, op);
    let (shape, settings) = (Shape::backward(Width::of(op), team, q.float()), settings(operands, op, &inputs[3..]));
    let (tiles, parts) = (shape.tiles(q.rows.room), op.head_size.div_ceil(shape.channels() * shape.slices));
    let mut steps = vec![
        shape.launch(
            team.entries()[1],
            [tiles * op.heads, 1],
            arguments![settings.clone(), heads(dy), heads(out), lse, Base::Workspace, heads(dq), rotation.clone()],
            work(op, 1 + 2 * shape.slices, &[dy, out, lse, q, k, v, dq]),
        ),
        shape.launch(
            team.entries()[2],
            [tiles * op.kv_heads, parts],
            arguments![settings, heads(dy), Base::Workspace, heads(dk), heads(dv), rotation],
            work(op, 2 + 2 * parts * shape.slices, &[dy, q, k, v, dk, dv]),
        ),
    ];
    steps.extend(op.sinks_in(inputs).map(|&sinks| {
        let (grid, dsinks) = ([q.rows.room.div_ceil(32 * shape.warps), op.heads], operands.outputs[3]);
        let arguments = arguments![q.rows, op.heads, sinks, Base::Workspace, dsinks];
        shape.launch("attention_grad_sinks", grid, arguments, work(op, 0, &[lse, dsinks]))
    }));
    steps
}
