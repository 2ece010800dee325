//! Divides a matrix product between the library and our own GEMM.
//!
//! The library gets each large plain term. Ours goes first, with the start, the bias and all the other terms, such as a
//! LoRA's, and the library then adds to its result. So a wide result is written once more than it would be without the
//! adapter, and is read back only under the cover of a product that waits for arithmetic, not for memory. A 16-bit
//! result is rounded after each of these passes.
//!
//! Grouped products are ours alone: the library takes its sizes on the host, which never learns the experts' spans.

use ftc_ir::op::{Layout, MatMul, ProductOperands, Start, TermOperands};

use super::codec::Coded;
use super::gemm::{self, MAX_TERMS};
use super::operands::{OpOperands, Rows, Tensor};
use super::product::{Grouping, Product, Term};
use super::{Factor, LibraryGemm, Step, Variant, Work};

/// A term with a fixed size below this waits for memory, and is better off fused.
const LEAST_LIBRARY_SIZE: usize = 64;

impl Term {
    fn new(operands: &OpOperands, TermOperands { term, lhs, rhs, keys }: TermOperands<Tensor>) -> Self {
        let decoded = term.quantized.map(|weight| Tensor {
            rows: Rows::fixed(weight.rows),
            cols: weight.cols,
            pitch: weight.cols,
            ..rhs[0]
        });
        let corner = term.corner.map(|[rows, cols]| Tensor { rows: Rows::fixed(rows), cols, ..rhs[0] });
        Self {
            coded: term.quantized.map(|weight| Coded::new(weight, rhs)),
            mask: keys.map(|keys| operands.mask(term.dropout, Some(keys))),
            ..Self::plain(term.layout, *lhs, decoded.or(corner).unwrap_or(rhs[0]))
        }
    }

    fn suits_library(&self) -> bool {
        let large = |rows: Rows| rows.room >= if rows.count.is_some() { 1 } else { LEAST_LIBRARY_SIZE };
        let large = |factor: Tensor| large(factor.rows) && factor.cols >= LEAST_LIBRARY_SIZE;
        self.coded.is_none() && self.mask.is_none() && large(self.lhs) && large(self.rhs)
    }
}

impl Product {
    /// Products that give this one when run in turn: those for our GEMM, then those for the library, deepest last.
    fn passes(&self) -> (Vec<Self>, Vec<Self>) {
        let (mut large, small): (Vec<Term>, Vec<Term>) =
            self.terms.iter().partition(|term| self.grouping.is_none() && term.suits_library());
        large.sort_by_key(|term| term.depth().room);
        let mut own: Vec<&[Term]> = small.chunks(MAX_TERMS).collect();
        // The library would put the bias in the rows beyond the count as well.
        if own.is_empty() && self.bias.is_some() {
            own.push(&[]);
        }
        let (mut start, mut bias) = (self.start, self.bias);
        let mut pass =
            |terms: &[Term]| Self { start: start.replace(self.out), bias: bias.take(), terms: terms.to_vec(), ..*self };
        (own.into_iter().map(&mut pass).collect(), large.chunks(1).map(pass).collect())
    }

    fn on_library(self) -> Step {
        let Term { layout, lhs, rhs, .. } = self.terms[0];
        let factor = |tensor: Tensor, transposed| Factor { address: tensor.address, pitch: tensor.pitch, transposed };
        Step::Library(LibraryGemm {
            m: self.out.rows.room,
            n: self.out.cols,
            k: self.terms[0].depth().room,
            operands: self.float,
            result: self.out.float(),
            lhs: factor(lhs, layout == Layout::Tn),
            rhs: factor(rhs, layout == Layout::Nt),
            scale: self.scale,
            addend: self.start.map(|start| start.address),
            out: self.out.address,
            out_pitch: self.out.pitch,
            work: Work { flops: self.flops(), bytes: (self.factor_bytes() + self.epilogue_bytes()) as f64 },
            fallback: gemm::lower(vec![self]),
        })
    }
}

/// No product may read another's result.
pub(super) fn lower(products: Vec<Product>) -> Vec<Step> {
    let products = products.iter().filter(|product| product.out.elements() > 0);
    let (own, library): (Vec<_>, Vec<_>) = products.map(Product::passes).unzip();
    let rounds = (0..own.iter().map(Vec::len).max().unwrap_or(0))
        .map(|round| own.iter().filter_map(|passes| passes.get(round).cloned()).collect());
    let own = rounds.flat_map(gemm::lower).map(Step::Kernel);
    own.chain(library.into_iter().flatten().map(Product::on_library)).collect()
}

pub(super) fn products(operands: &OpOperands, op: &MatMul) -> Vec<Product> {
    let decodes_ahead = operands.variants.contains(&Variant::CodedExperts);
    let product = |(own, &out): (ProductOperands<Tensor>, &Tensor)| {
        let terms: Vec<Term> = own.terms().map(|term| Term::new(operands, term)).collect();
        let start = if own.product.start == Start::Sum { Some(out) } else { own.start.copied() };
        let (bias, scale) = (own.bias.copied(), own.product.scale.0);
        let (routed, stacked) = (terms[0].lhs.rows, terms[0].layout == Layout::Tn);
        let grouping = own.spans.map(|&spans| Grouping { spans, routed, stacked, decodes_ahead });
        Product { out, start, bias, scale, float: terms[0].lhs.float(), terms, grouping }
    };
    op.split_operands(&operands.inputs).zip(&operands.outputs).map(product).collect()
}
