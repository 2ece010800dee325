//! Launches of `gemm.cu`: which tiles a product gets, how its depth is shared out, and which products share a launch.

use ftc_ir::op::Layout;
use ftc_ir::{ALIGNMENT, DType};

use super::module::Constants;
use super::operands::{Mask, Rows, SWEEP_THREADS, Tensor, arguments, narrowed};
use super::product::{Grouping, Product, Term};
use super::{Address, Argument, Base, Family, Float, Launch, Module, SCRATCH_BYTES, Tiling, Work};

/// In one launch.
const MAX_PRODUCTS: usize = 3;
pub(super) const MAX_TERMS: usize = 8;
const STAGES: usize = 4;
/// About as many as an H100 has. It is no fact of the device, so that a plan sums in the same order on any card.
const PROCESSORS: usize = 128;
/// The shortest share of a depth that is worth a block and its partial sums.
const LEAST_SHARE: usize = 256;

struct Shape {
    m: usize,
    n: usize,
    /// A tile's depth.
    k_bytes: usize,
    warps: usize,
    warps_abreast: usize,
    /// On a processor at one time.
    blocks: usize,
}

impl Tiling {
    const MAX_SKINNY_COLS: usize = 64;

    const fn shape(self) -> Shape {
        match self {
            Self::Square => Shape { m: 128, n: 128, k_bytes: 64, warps: 4, warps_abreast: 2, blocks: 2 },
            Self::Skinny => Shape { m: 64, n: 32, k_bytes: 128, warps: 4, warps_abreast: 1, blocks: 4 },
        }
    }

    fn shared_bytes(self, float: Float) -> usize {
        let Shape { m, n, k_bytes, .. } = self.shape();
        let k = k_bytes / float.size();
        let side = |outer| float.tile_bytes(outer, k).max(float.tile_bytes(k, outer));
        STAGES * (side(m) + side(n))
    }
}

pub(super) fn constants(tiling: Tiling, float: Float) -> Constants {
    let Shape { m, n, k_bytes, warps, warps_abreast, blocks } = tiling.shape();
    vec![
        ("TILE_M", m),
        ("TILE_N", n),
        ("TILE_K", k_bytes / float.size()),
        ("WARPS", warps),
        ("WARPS_N", warps_abreast),
        ("BLOCKS", blocks),
        ("STAGES", STAGES),
        ("SHARED_BYTES", tiling.shared_bytes(float)),
        ("MAX_PRODUCTS", MAX_PRODUCTS),
        ("MAX_TERMS", MAX_TERMS),
    ]
}

/// How one product is made. It depends on nothing but the product, and so neither do the result's bits.
struct Job {
    product: Product,
    module: Module,
    tiling: Tiling,
    /// Whether the kernel makes the transpose, which turns a result of few rows into a skinny one.
    transposed: bool,
    tiles: usize,
    shares: usize,
}

impl Job {
    fn new(product: Product) -> Self {
        if let Some(grouping) = product.grouping {
            return Self::grouped(product, grouping);
        }
        let (rows, cols) = (product.out.rows.room, product.out.cols);
        let room = SCRATCH_BYTES / (rows * cols * size_of::<f32>());
        let all_tn = !product.terms.is_empty() && product.terms.iter().all(|term| term.layout == Layout::Tn);
        let transposed = all_tn && rows <= Tiling::MAX_SKINNY_COLS && rows < cols && room > 0;
        let (rows, cols) = if transposed { (cols, rows) } else { (rows, cols) };
        let tiling = if cols <= Tiling::MAX_SKINNY_COLS { Tiling::Skinny } else { Tiling::Square };
        let tiles = rows.div_ceil(tiling.shape().m) * cols.div_ceil(tiling.shape().n);
        let depth = product.terms.iter().map(|term| term.depth().room).max().unwrap_or(0);
        let shares = (PROCESSORS * tiling.shape().blocks / tiles).min(depth / LEAST_SHARE).min(room).max(1);
        let module = Module { family: Family::Gemm(tiling), float: product.float };
        Self { product, module, tiling, transposed, tiles, shares }
    }

    /// The experts multiply the tiles, so no depth is shared out. Any expert, and the rows beyond the count, may end
    /// within a tile.
    fn grouped(product: Product, grouping: Grouping) -> Self {
        let (rows, cols) = (product.rows(), product.out.cols);
        let narrowest = if grouping.stacked { rows.min(cols) } else { cols };
        let tiling = if narrowest <= Tiling::MAX_SKINNY_COLS { Tiling::Skinny } else { Tiling::Square };
        let Shape { m, n, .. } = tiling.shape();
        let down = if grouping.stacked { rows.div_ceil(m) } else { rows.min(rows.div_ceil(m) + grouping.experts()) };
        let module = Module { family: Family::Grouped(tiling), float: product.float };
        Self { product, module, tiling, transposed: false, tiles: down * cols.div_ceil(n), shares: 1 }
    }

    /// Of partial sums; 0 if the kernel stores the result itself.
    fn scratch_bytes(&self) -> usize {
        let matrices = if self.shares > 1 || self.transposed { self.shares } else { 0 };
        (matrices * self.product.out.elements() * size_of::<f32>()).next_multiple_of(ALIGNMENT)
    }

    /// The product whose shares go to `address`, bare.
    fn partial(&self, address: Address) -> Product {
        let out = self.product.out;
        let (rows, cols) = if self.transposed { (Rows::fixed(out.cols), out.rows.room) } else { (out.rows, out.cols) };
        let out = Tensor { address, rows, cols, pitch: cols, dtype: DType::F32 };
        Product { out, start: None, bias: None, scale: 1.0, ..self.product.clone() }
    }

    /// `Term` in `gemm.cu`.
    fn term(&self, term: &Term) -> Argument {
        let factor = |tensor: Tensor| arguments![tensor, tensor.pitch];
        let (left, right) = if self.transposed { (term.rhs, term.lhs) } else { (term.lhs, term.rhs) };
        let (layout, masked): (u32, _) = match term.layout {
            Layout::Nt => (0, Masked::Left),
            Layout::Nn => (1, Masked::Result),
            Layout::Tn => (2, if self.transposed { Masked::Left } else { Masked::Right }),
        };
        let (mask, masked) = term.mask.map_or((Mask::none(), Masked::Nothing), |mask| (mask, masked));
        let coded = term.coded.unwrap_or_default();
        arguments![factor(left), factor(right), coded, term.depth(), mask, layout, masked as u32].into()
    }
}

/// `Masked` in `gemm.cu`.
enum Masked {
    Nothing,
    Left,
    Right,
    Result,
}

/// `Epilogue` in `gemm.cu`.
fn epilogue(&Product { out, start, bias, scale, float, .. }: &Product) -> Argument {
    arguments![out, start, bias, out.rows, out.cols, out.pitch, out.float() != float, scale].into()
}

/// An array that the kernel reads only the given items of.
fn array(mut items: Vec<Argument>, len: usize, filler: Argument) -> Argument {
    items.resize(len, filler);
    items.into()
}

fn fit_one_launch(jobs: &[Job]) -> bool {
    jobs.len() <= MAX_PRODUCTS
        && jobs.iter().all(|job| job.module == jobs[0].module)
        && jobs.iter().map(|job| job.product.terms.len()).sum::<usize>() <= MAX_TERMS
        && jobs.iter().map(Job::scratch_bytes).sum::<usize>() <= SCRATCH_BYTES
}

fn launches(jobs: &[Job]) -> Vec<Launch> {
    let (mut products, mut terms, mut unfinished) = (vec![], vec![], vec![]);
    let (mut scratch, mut stored, mut finished, mut largest) = (Address::from(Base::Scratch), 0, 0, 0);
    for job in jobs {
        let (product, partial_bytes) = (&job.product, job.scratch_bytes());
        let epilogue = if partial_bytes == 0 {
            stored += product.epilogue_bytes();
            epilogue(product)
        } else {
            unfinished.push(Argument::from(arguments![epilogue(product), scratch, job.shares, job.transposed]));
            stored += partial_bytes;
            finished += partial_bytes + product.epilogue_bytes();
            largest = largest.max(product.out.elements());
            epilogue(&job.partial(scratch))
        };
        scratch = scratch.plus(partial_bytes);
        products.push(Argument::from(arguments![epilogue, terms.len(), terms.len() + product.terms.len(), job.shares]));
        terms.extend(product.terms.iter().map(|term| job.term(term)));
    }

    let Job { ref module, tiling, product: Product { out, .. }, .. } = jobs[0];
    let (unused_product, unused_term) = (products[0].clone(), jobs[0].term(&Term::plain(Layout::Nn, out, out)));
    let batch =
        arguments![array(products, MAX_PRODUCTS, unused_product), array(terms, MAX_TERMS, unused_term), jobs.len()];
    let most = |count: fn(&Job) -> usize| jobs.iter().map(count).max().unwrap_or(0);
    let flops = jobs.iter().map(|job| job.product.flops()).sum();
    let read: usize = jobs.iter().map(|job| job.product.factor_bytes()).sum();
    let mut multiply = Launch {
        module: module.clone(),
        entry: tiling.entry(),
        grid: [jobs.len() * most(|job| job.tiles), most(|job| job.shares), 1].map(narrowed),
        threads: narrowed(32 * tiling.shape().warps),
        shared_bytes: narrowed(tiling.shared_bytes(module.float)),
        arguments: arguments![batch.clone()],
        work: Work { flops, bytes: (read + stored) as f64 },
    };
    let groupings: Vec<Grouping> = jobs.iter().filter_map(|job| job.product.grouping).collect();
    if let Some(stacks) = groupings.iter().map(|own| if own.stacked { own.experts() } else { 1 }).max() {
        let grouping = |own: &Grouping| Argument::from(arguments![own.spans, own.routed, own.experts(), own.stacked]);
        let groupings = array(groupings.iter().map(grouping).collect(), MAX_PRODUCTS, grouping(&groupings[0]));
        (multiply.entry, multiply.grid[1]) = (tiling.grouped_entry(), narrowed(stacks));
        multiply.arguments = arguments![arguments![batch, groupings], Base::Scalars];
    }
    let finish = unfinished.first().cloned().map(|unused| Launch {
        module: module.clone(),
        entry: "gemm_finish",
        grid: [largest.div_ceil(SWEEP_THREADS), unfinished.len(), 1].map(narrowed),
        threads: narrowed(SWEEP_THREADS),
        shared_bytes: 0,
        arguments: vec![array(unfinished, MAX_PRODUCTS, unused)],
        work: Work { flops: 0.0, bytes: finished as f64 },
    });
    [multiply].into_iter().chain(finish).collect()
}

/// Each product has a result that is not empty and at most [`MAX_TERMS`] terms, and none reads another's result.
pub(super) fn lower(products: Vec<Product>) -> Vec<Launch> {
    let jobs: Vec<Job> = products.into_iter().map(Job::new).collect();
    let (mut rest, mut all) = (&jobs[..], vec![]);
    while !rest.is_empty() {
        let count = 1 + (2..=rest.len()).take_while(|&count| fit_one_launch(&rest[..count])).count();
        all.extend(launches(&rest[..count]));
        rest = &rest[count..];
    }
    all
}
