//! Launches of `gemm.cu`: which tiles a product gets, how its depth is shared out, and which products share a launch.

use ftc_ir::op::Layout;
use ftc_ir::{ALIGNMENT, DType};

use super::module::Constants;
use super::operands::{Mask, Rows, SWEEP_THREADS, Tensor, arguments, narrowed, padded_array};
use super::product::{Grouping, Product, Term};
use super::{Address, Argument, Base, Family, Float, Launch, Module, SCRATCH_BYTES, Tiling, Work};

/// In one launch.
const MAX_PRODUCTS: usize = 3;
pub(super) const MAX_TERMS: usize = 8;
pub(super) const MAX_FINISHED: usize = 2 * MAX_PRODUCTS;
/// The depth of a tile in `coded.cu`.
pub(super) const RUN: usize = 64;
/// About as many as an H100 has. It is no fact of the device, so that a plan sums in the same order on any card.
pub(super) const PROCESSORS: usize = 128;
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
    stages: usize,
}

impl Tiling {
    const MAX_SKINNY_COLS: usize = 64;

    const fn shape(self) -> Shape {
        match self {
            Self::Square => Shape { m: 128, n: 128, k_bytes: 64, warps: 4, warps_abreast: 2, blocks: 2, stages: 4 },
            // With a stage fewer, two blocks fit an A100's shared memory.
            Self::Coded { .. } => Shape { stages: 3, ..Self::Square.shape() },
            Self::Skinny => Shape { m: 64, n: 32, k_bytes: 128, warps: 4, warps_abreast: 1, blocks: 4, stages: 4 },
        }
    }

    /// If the product has 4-bit terms, and `coded.cu` can take them all.
    fn for_codes(product: &Product) -> Option<Self> {
        let mut tilings = product.terms.iter().filter_map(|term| {
            let scales = (RUN >> term.coded?.block_bits).max(1);
            let is_whole = [term.rhs.rows.room, term.rhs.cols].iter().all(|size| size.is_multiple_of(RUN));
            Some((is_whole && term.mask.is_none() && product.float != Float::F32).then_some(Self::Coded { scales }))
        });
        tilings.next()?.filter(|first| tilings.all(|other| other == Some(*first)))
    }

    const fn scales(self) -> usize {
        if let Self::Coded { scales } = self { scales } else { 0 }
    }

    fn shared_bytes(self, float: Float) -> usize {
        let Shape { m, n, k_bytes, stages, .. } = self.shape();
        let k = k_bytes / float.size();
        let side = |outer| float.tile_bytes(outer, k).max(float.tile_bytes(k, outer));
        let for_codes = if self.scales() > 0 { 2 * float.tile_bytes(m + n, RUN) } else { 0 };
        for_codes.max(stages * (side(m) + side(n)))
    }
}

pub(super) fn constants(tiling: Tiling, float: Float) -> Constants {
    let Shape { m, n, k_bytes, warps, warps_abreast, blocks, stages } = tiling.shape();
    vec![
        ("TILE_M", m),
        ("TILE_N", n),
        ("TILE_K", k_bytes / float.size()),
        ("WARPS", warps),
        ("WARPS_N", warps_abreast),
        ("BLOCKS", blocks),
        ("STAGES", stages),
        ("RUN", RUN),
        ("SCALES", tiling.scales()),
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
        let tiling = Tiling::for_codes(&product).filter(|_| grouping.decodes_ahead).unwrap_or(tiling);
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

/// Dense f32 matrices in the scratch memory that add up to a product, or to its transpose.
pub(super) struct Shares<'a> {
    pub product: &'a Product,
    pub address: Address,
    pub count: usize,
    pub transposed: bool,
}

impl Shares<'_> {
    pub const fn bytes(&self) -> usize {
        (self.count * self.product.out.elements() * size_of::<f32>()).next_multiple_of(ALIGNMENT)
    }
}

/// For up to [`MAX_FINISHED`] products.
pub(super) fn finish(all: &[Shares]) -> Launch {
    let fields = |it: &Shares| arguments![epilogue(it.product), it.address, it.count, it.transposed].into();
    let largest = all.iter().map(|it| it.product.out.elements()).max().unwrap_or(0);
    let bytes: usize = all.iter().map(|it| it.bytes() + it.product.epilogue_bytes()).sum();
    Launch {
        module: Module { family: Family::Sweeps, float: all[0].product.float },
        entry: "gemm_finish",
        grid: [largest.div_ceil(SWEEP_THREADS), all.len(), 1].map(narrowed),
        threads: narrowed(SWEEP_THREADS),
        shared_bytes: 0,
        arguments: vec![padded_array(all.iter().map(fields).collect(), MAX_FINISHED)],
        work: Work { flops: 0.0, bytes: bytes as f64 },
    }
}

fn fit_one_launch(jobs: &[Job]) -> bool {
    jobs.len() <= MAX_PRODUCTS
        && jobs.iter().all(|job| job.module == jobs[0].module)
        && jobs.iter().map(|job| job.product.terms.len()).sum::<usize>() <= MAX_TERMS
        && jobs.iter().map(Job::scratch_bytes).sum::<usize>() <= SCRATCH_BYTES
}

fn launches(jobs: &[Job]) -> Vec<Launch> {
    let (mut products, mut terms, mut unfinished) = (vec![], vec![], vec![]);
    let (mut scratch, mut stored) = (Address::from(Base::Scratch), 0);
    for job in jobs {
        let (product, partial_bytes) = (&job.product, job.scratch_bytes());
        let epilogue = if partial_bytes == 0 {
            stored += product.epilogue_bytes();
            epilogue(product)
        } else {
            unfinished.push(Shares { product, address: scratch, count: job.shares, transposed: job.transposed });
            stored += partial_bytes;
            epilogue(&job.partial(scratch))
        };
        scratch = scratch.plus(partial_bytes);
        products.push(Argument::from(arguments![epilogue, terms.len(), terms.len() + product.terms.len(), job.shares]));
        terms.extend(product.terms.iter().map(|term| job.term(term)));
    }

    let Job { ref module, tiling, product: Product { out, .. }, .. } = jobs[0];
    // A product may be its bias alone.
    terms.extend(terms.is_empty().then(|| jobs[0].term(&Term::plain(Layout::Nn, out, out))));
    let batch = arguments![padded_array(products, MAX_PRODUCTS), padded_array(terms, MAX_TERMS), jobs.len()];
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
        let groupings = padded_array(groupings.iter().map(grouping).collect(), MAX_PRODUCTS);
        (multiply.entry, multiply.grid[1]) = (tiling.grouped_entry(), narrowed(stacks));
        multiply.arguments = arguments![arguments![batch, groupings], Base::Scalars];
    }
    [multiply].into_iter().chain((!unfinished.is_empty()).then(|| finish(&unfinished))).collect()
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
