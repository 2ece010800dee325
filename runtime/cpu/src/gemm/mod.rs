//! Matrix products.
//!
//! A result is cut into blocks, and a task computes rows of a block to their full depth: no two tasks meet, and an op is
//! one hand-off to the pool. An element's sum is cut only where its own terms' depths decide, so its bits depend neither
//! on the blocks, nor on the threads, nor on the other products of its op.

mod block;
pub mod engine;
mod grouped;
mod one_row;
mod task;
mod tiling;

use std::ops::Range;

use engine::Depth;
use ftc_ir::DType;
use ftc_ir::op::{Layout, MatMul, TermOperands};
use tiling::{Tiling, Work};

use crate::deferred::DeferredUpdates;
use crate::microkernels::{Coded, Mask};
use crate::view::View;
use crate::workers::Workers;
use crate::{BadIndex, Launch, Tensor};

#[derive(Clone, Copy, PartialEq)]
enum Factor {
    Dense(View),
    Coded(Coded),
}

#[derive(Clone, Copy)]
struct Term {
    layout: Layout,
    lhs: View,
    rhs: Factor,
    mask: Option<Mask>,
}

impl Term {
    fn new(TermOperands { term, lhs, rhs, keys }: TermOperands<Tensor>, block: u32) -> Self {
        Self {
            layout: term.layout,
            lhs: lhs.into(),
            rhs: term.quantized.map_or(Factor::Dense((&rhs[0]).into()), |q| Factor::Coded(Coded::new(q, rhs))),
            mask: term.dropout.zip(keys).map(|(dropout, keys)| Mask::unscaled(dropout, block, keys.into())),
        }
    }

    fn depth(&self) -> usize {
        if self.layout == Layout::Tn { self.lhs.rows } else { self.lhs.cols }
    }

    /// The part of the left operand that holds some depth of some rows of the result.
    #[inline]
    fn lhs(&self, rows: Range<usize>, depth: Range<usize>) -> View {
        if self.layout == Layout::Tn { self.lhs.cut(depth, rows) } else { self.lhs.cut(rows, depth) }
    }

    fn rhs_depth(&self) -> Depth {
        if self.layout == Layout::Nt { Depth::AlongRows } else { Depth::DownColumns }
    }

    /// The mask, if the term has this layout, which says what it masks.
    fn mask_if(&self, layout: Layout) -> Option<&Mask> {
        self.mask.as_ref().filter(|_| self.layout == layout)
    }

    /// The term that makes the transpose, with the same bits.
    fn swapped(&self) -> Option<Self> {
        let Self { layout: Layout::Nt, lhs, rhs: Factor::Dense(rhs), mask: None } = *self else { return None };
        Some(Self { lhs: rhs, rhs: Factor::Dense(lhs), ..*self })
    }

    fn shares_lhs(&self, other: &Self) -> bool {
        self.lhs == other.lhs && self.mask_if(Layout::Nt) == other.mask_if(Layout::Nt)
    }

    fn shares_rhs(&self, other: &Self) -> bool {
        self.rhs == other.rhs && self.mask_if(Layout::Tn) == other.mask_if(Layout::Tn)
    }
}

/// `result = start + bias + scale · Σ terms`.
#[derive(Clone)]
struct Product {
    result: View,
    start: Option<View>,
    bias: Option<View>,
    scale: f32,
    /// Its place among the op's terms.
    terms: Range<usize>,
    /// How many threads its blocks should keep busy.
    threads: usize,
    /// Whether its terms make the transpose of the result.
    is_swapped: bool,
}

impl Product {
    fn new(result: View, start: Option<View>, bias: Option<View>, threads: usize) -> Self {
        Self { result, start, bias, scale: 1.0, terms: 0..0, threads, is_swapped: false }
    }

    /// The rows and columns of what its terms make.
    fn shape(&self) -> (usize, usize) {
        self.oriented(self.result.rows, self.result.cols)
    }

    fn oriented<T>(&self, rows: T, cols: T) -> (T, T) {
        if self.is_swapped { (cols, rows) } else { (rows, cols) }
    }

    /// The part of the result, or of the start, that some rows and columns of the terms go to.
    #[inline]
    fn cut(&self, view: View, rows: Range<usize>, cols: Range<usize>) -> View {
        let (rows, cols) = self.oriented(rows, cols);
        view.cut(rows, cols)
    }
}

/// Products of one shape whose blocks are computed together.
///
/// Packing an operand costs about as much as multiplying it by a thin matrix, so thin products with an operand in
/// common, as the adapters of Q, K and V are, form one group and pack it once. Any other product is a group of one.
struct Group {
    products: Range<usize>,
    shares_lhs: bool,
    shares_rhs: bool,
    tiling: Tiling,
    /// The rows that go through a round together.
    band: usize,
    tasks: Range<usize>,
}

/// The lists that describe one op. They are kept between ops for their memory.
pub struct Gemm {
    terms: Vec<Term>,
    products: Vec<Product>,
    groups: Vec<Group>,
    /// Work that its tasks do on the side.
    pub deferred: DeferredUpdates,
}

impl Gemm {
    const MAX_GROUP: usize = 3;
    /// The most rows or columns of a thin result.
    const THIN: usize = 64;
    /// More than any op of a model has, or takes at a time from its experts, so that the lists never grow.
    const ROOM: usize = 64;

    pub fn new() -> Self {
        Self {
            terms: Vec::with_capacity(Self::ROOM),
            products: Vec::with_capacity(Self::ROOM),
            groups: Vec::with_capacity(Self::ROOM),
            deferred: DeferredUpdates::new(),
        }
    }

    /// # Safety
    ///
    /// The launch is a sound one of `op`.
    pub unsafe fn run(&mut self, workers: &mut Workers, op: &MatMul, launch: &Launch) -> Result<(), BadIndex> {
        self.clear();
        // SAFETY: the launch is sound.
        unsafe { grouped::check(op, launch)? };
        for (operands, result) in op.split_operands(launch.inputs).zip(launch.outputs) {
            let terms = operands.terms().map(|term| Term::new(term, launch.scalars.block));
            let (start, bias) = (operands.start.map(View::from), operands.bias.map(View::from));
            let product = Product::new(result.into(), start, bias, workers.threads());
            let product = Product { scale: operands.product.scale.0, ..product };
            match operands.spans {
                // SAFETY: the operands are those of a sound launch, whose spans have been checked.
                Some(spans) => unsafe { self.add_experts(workers, &product, terms, View::from(spans).elements()) },
                None => self.add(product, terms),
            }
        }
        // SAFETY: a sound launch has valid operands of matching shapes, and results that nothing else overlaps.
        unsafe {
            if launch.scalars.is_one_reply {
                self.take_one_row_products(workers);
            }
            self.execute(workers);
        }
        Ok(())
    }

    /// `result = start + lhs · rhs`, with the transposes of `layout`.
    ///
    /// # Safety
    ///
    /// The views are valid and fit such a product. `result` overlaps none of the others, unless it is `start`.
    pub unsafe fn single(
        &mut self,
        workers: &mut Workers,
        layout: Layout,
        [lhs, rhs]: [View; 2],
        (start, bias): (Option<View>, Option<View>),
        result: View,
    ) {
        self.clear();
        let product = Product::new(result, start, bias, workers.threads());
        self.add(product, [Term { layout, lhs, rhs: Factor::Dense(rhs), mask: None }]);
        // SAFETY: the terms are the same.
        unsafe { self.execute(workers) }
    }

    fn add(&mut self, product: Product, terms: impl IntoIterator<Item = Term>) {
        let first = self.terms.len();
        self.terms.extend(terms);
        self.products.push(Product { terms: first..self.terms.len(), ..product });
    }

    fn clear(&mut self) {
        self.terms.clear();
        self.products.clear();
        self.groups.clear();
    }

    fn terms(&self, product: &Product) -> &[Term] {
        &self.terms[product.terms.clone()]
    }

    fn dtype(&self, product: &Product) -> DType {
        self.terms(product)[0].lhs.dtype
    }

    /// Only a right operand is packed, which few rows do not repay. So with those, as in decoding, a weight goes left.
    fn swap_products_of_few_rows(&mut self) {
        for product in &mut self.products {
            let (terms, View { rows, cols, .. }) = (&mut self.terms[product.terms.clone()], product.result);
            if rows <= Self::THIN && cols > Self::THIN && terms.iter().all(|term| term.swapped().is_some()) {
                terms.iter_mut().for_each(|term| *term = term.swapped().unwrap_or(*term));
                product.is_swapped = true;
            }
        }
    }

    /// Whether two products can be in one group that shares its left operand, and one that shares its right.
    fn sharing(&self, a: &Product, b: &Product) -> (bool, bool) {
        let ([x], [y]) = (self.terms(a), self.terms(b)) else { return (false, false) };
        let shape = |term: &Term, result: View| (term.layout, term.lhs.dtype, term.depth(), result.rows, result.cols);
        let alike = shape(x, a.result) == shape(y, b.result) && !a.is_swapped && !b.is_swapped;
        (
            alike && a.result.cols <= Self::THIN && x.shares_lhs(y),
            alike && a.result.rows <= Self::THIN && x.shares_rhs(y),
        )
    }

    /// Brings each group's products together, and returns the number of tasks.
    fn form_groups(&mut self, workers: &Workers) -> usize {
        let (mut first, mut tasks) = (0, 0);
        while first < self.products.len() {
            let (mut end, mut shared) = (first + 1, (false, false));
            for other in first + 1..self.products.len() {
                let sharing = self.sharing(&self.products[first], &self.products[other]);
                let joins = sharing != (false, false) && (end == first + 1 || sharing == shared);
                if joins && end - first < Self::MAX_GROUP {
                    self.products.swap(end, other);
                    (end, shared) = (end + 1, sharing);
                }
            }
            let product = &self.products[first];
            let (terms, table) = (self.terms(product), workers.kernels.of(self.dtype(product)));
            let ((shares_lhs, shares_rhs), products) = (shared, end - first);
            // A transposed left operand is packed a panel at a time, and so are swapped sums.
            let transposed = terms.iter().any(|term| term.layout == Layout::Tn);
            let band = if transposed || product.is_swapped { table.panel_width() } else { table.tile_rows };
            let tiling = Tiling::choose(Work {
                shape: product.shape(),
                products,
                depth: terms.iter().map(Term::depth).sum(),
                band,
                transposed,
                resident_cols: block::resident_cols(table, terms, if shares_rhs { 1 } else { products }),
                threads: product.threads,
            });
            let own = tasks..tasks + tiling.tasks();
            (first, tasks) = (end, own.end);
            self.groups.push(Group { products: end - products..end, shares_lhs, shares_rhs, tiling, band, tasks: own });
        }
        tasks
    }

    unsafe fn execute(&mut self, workers: &mut Workers) {
        self.swap_products_of_few_rows();
        let (tasks, kernels) = (self.form_groups(workers), workers.kernels);
        // SAFETY: the caller vouches for the products, and each part of each result belongs to one task.
        workers.run_in_turn(tasks, &|turn, scratch| unsafe { task::compute(self, kernels, turn, scratch) });
    }
}
