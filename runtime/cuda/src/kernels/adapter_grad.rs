//! Launches of `adapter_grad.cu`, and its plain twin, which is separate products.

use ftc_ir::ALIGNMENT;
use ftc_ir::op::AdapterGrad;

use super::gemm::{self, PROCESSORS, Shares};
use super::module::Constants;
use super::operands::{OpOperands, Tensor, arguments, narrowed, padded_array};
use super::product::Product;
use super::{Address, Argument, Base, Family, Float, Launch, Module, SCRATCH_BYTES, Step, Variant, Work, matmul};

const TILE_ROWS: usize = 64;
const TILE_COLS: usize = 128;
const TILE_RANK: usize = 16;
const CHUNKS: usize = 4;
const STAGES: usize = 3;
/// In one launch.
const MAX_ADAPTERS: usize = 3;

const fn shared_bytes(float: Float) -> usize {
    STAGES * (float.tile_bytes(TILE_ROWS, TILE_COLS) + float.tile_bytes(TILE_ROWS + TILE_COLS, TILE_RANK))
}

pub(super) fn constants(float: Float) -> Constants {
    vec![
        ("TILE_ROWS", TILE_ROWS),
        ("TILE_COLS", TILE_COLS),
        ("TILE_RANK", TILE_RANK),
        ("CHUNKS", CHUNKS),
        ("STAGES", STAGES),
        ("MAX_ADAPTERS", MAX_ADAPTERS),
        ("SHARED_BYTES", shared_bytes(float)),
    ]
}

/// The products that make an adapter's two gradients.
#[derive(Clone)]
struct Adapter {
    of_b: Product,
    of_u: Product,
}

impl Adapter {
    fn dy(&self) -> Tensor {
        self.of_u.terms[0].lhs
    }

    fn rank(&self) -> usize {
        self.of_u.out.cols
    }

    fn bands(&self) -> usize {
        self.dy().cols.div_ceil(CHUNKS * TILE_COLS)
    }

    fn blocks(&self) -> usize {
        self.bands() * self.rank().div_ceil(TILE_RANK)
    }

    fn window(&self, first: usize, len: usize) -> Self {
        let mut own = self.clone();
        let (of_b, of_u) = (&mut own.of_b.terms[0], &mut own.of_u.terms[0]);
        for tensor in [&mut of_b.lhs, &mut of_b.rhs, &mut of_u.lhs, &mut own.of_u.out] {
            *tensor = tensor.window(first, len);
        }
        own
    }
}

pub(super) fn lower(operands: &OpOperands, op: &AdapterGrad) -> Vec<Step> {
    let (products, order) = op.as_products();
    let inputs = order.into_iter().map(|input| operands.inputs[input]).collect();
    let products = matmul::products(&OpOperands { inputs, ..operands.clone() }, &products);
    let adapters =
        Vec::from_iter(products.chunks(2).map(|pair| Adapter { of_b: pair[0].clone(), of_u: pair[1].clone() }));
    let suits = |it: &Adapter| it.of_u.float != Float::F32 && it.rank().is_multiple_of(it.of_u.float.vector());
    let is_wanted = operands.variants.contains(&Variant::AdapterGrad) && adapters.iter().all(suits);
    let fast = is_wanted.then(|| adapters.chunks(MAX_ADAPTERS).map(in_windows).collect::<Option<Vec<_>>>()).flatten();
    fast.map_or_else(|| matmul::lower(products), |steps| steps.concat())
}

/// As many rows at a time as the scratch memory has room for. `None` if it has none.
fn in_windows(adapters: &[Adapter]) -> Option<Vec<Step>> {
    let (rows, shares) = (adapters[0].dy().rows.room, PROCESSORS.div_ceil(adapters.iter().map(Adapter::blocks).sum()));
    let floats = |count: fn(&Adapter) -> usize| adapters.iter().map(count).sum::<usize>() * size_of::<f32>();
    let fixed = shares * floats(|it| it.of_b.out.elements()) + 2 * MAX_ADAPTERS * ALIGNMENT;
    let most = SCRATCH_BYTES.checked_sub(fixed)? / floats(|it| it.bands() * it.rank()) / TILE_ROWS * TILE_ROWS;
    let window = |first| launches(&Vec::from_iter(adapters.iter().map(|it| it.window(first, most))), shares);
    (most > 0).then(|| (0..rows).step_by(most).flat_map(window).map(Step::Kernel).collect())
}

fn launches(adapters: &[Adapter], most_shares: usize) -> [Launch; 2] {
    let (rows, float) = (adapters[0].dy().rows, adapters[0].of_u.float);
    let share_rows = rows.room.div_ceil(most_shares).next_multiple_of(TILE_ROWS);
    let (shares, mut scratch) = (rows.room.div_ceil(share_rows), Address::from(Base::Scratch));
    let (mut fields, mut partial, mut blocks, mut work) = (Vec::new(), Vec::new(), 0, Work::default());
    for own @ Adapter { of_b, of_u } in adapters {
        let [db, du] = [(of_b, shares), (of_u, own.bands())].map(|(product, count)| {
            let sums = Shares { product, address: scratch, count, transposed: false };
            scratch = scratch.plus(sums.bytes());
            sums
        });
        let (dy, u, b) = (own.dy(), of_b.terms[0].rhs, of_u.terms[0].rhs);
        fields.push(Argument::from(arguments![
            dy,
            u,
            b,
            db.address,
            du.address,
            dy.pitch,
            u.pitch,
            dy.cols,
            own.rank(),
            blocks
        ]));
        blocks += own.blocks();
        work.flops += of_b.flops() + of_u.flops();
        work.bytes += (dy.bytes() + u.bytes() + b.bytes() + db.bytes() + du.bytes()) as f64;
        partial.extend([db, du]);
    }
    let multiply = Launch {
        module: Module { family: Family::AdapterGrad, float },
        entry: "adapter_grad",
        grid: [blocks, shares, 1].map(narrowed),
        threads: 128,
        shared_bytes: narrowed(shared_bytes(float)),
        arguments: arguments![arguments![padded_array(fields, MAX_ADAPTERS), rows, adapters.len(), share_rows]],
        work,
    };
    [multiply, gemm::finish(&partial)]
}
