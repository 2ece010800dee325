//! Products of one row, for one reply at a time. Their time is that of reading the weights, so nothing is packed.

use std::ops::Range;

use ftc_ir::DType;
use ftc_ir::op::Layout;

use super::{Factor, Gemm, Product, Term};
use crate::microkernels::Kernels;
use crate::view::{View, pieces};
use crate::workers::{Scratch, Workers};

/// The columns of the result that are made together.
const COLS: usize = 256;
/// The 4-bit rows that are decoded together.
const DECODED: usize = 4;
/// The row and those rows must fit the scratch memory.
const MOST_DEPTH: usize = 1 << 15;

fn has_one_row(product: &Product, terms: &[Term]) -> bool {
    let is_plain = |term: &Term| term.layout == Layout::Nt && term.mask.is_none() && term.depth() <= MOST_DEPTH;
    product.result.rows == 1 && terms[product.terms.clone()].iter().all(is_plain)
}

impl Gemm {
    /// Computes the products that suit it, and leaves the others.
    ///
    /// # Safety
    ///
    /// As for [`Gemm::execute`].
    pub(super) unsafe fn take_one_row_products(&mut self, workers: &mut Workers) {
        let (kernels, parts) = (workers.kernels, workers.threads());
        let products = || self.products.iter().filter(|product| has_one_row(product, &self.terms));
        workers.run(products().next().map_or(0, |_| parts), &|part, scratch| {
            for product in products() {
                let cols = product.result.cols;
                for cols in pieces(part * cols / parts..(part + 1) * cols / parts, COLS) {
                    // SAFETY: the caller vouches for the product, and these columns of it are this task's alone.
                    unsafe { self.columns(kernels, product, cols, scratch.clone()) }
                }
            }
        });
        self.products.retain(|product| !has_one_row(product, &self.terms));
    }

    unsafe fn columns(&self, kernels: &Kernels, product: &Product, cols: Range<usize>, mut scratch: Scratch) {
        let (table, mut sums) = (kernels.of(self.dtype(product)), [0.0; COLS + DECODED]);
        let cut = |view: View| view.cut_cols(cols.clone());
        // SAFETY: the cuts lie in the operands, and all that is written but the result is this task's scratch.
        unsafe {
            for term in self.terms(product) {
                let (mut scratch, depth) = (scratch.clone(), term.depth());
                let x = scratch.matrix(DType::F32, 1, depth);
                (table.typed.widen)(term.lhs, x, None);
                match &term.rhs {
                    Factor::Dense(weight) => (table.typed.add_dots)(x, weight.cut_rows(cols.clone()), &mut sums),
                    Factor::Coded(weight) => {
                        let decoded = scratch.matrix(term.lhs.dtype, DECODED, depth);
                        for rows in pieces(cols.clone(), DECODED) {
                            for (to, row) in rows.clone().enumerate() {
                                (table.exact.decode)(weight, row * depth, decoded.cut_row(to));
                            }
                            (table.typed.add_dots)(
                                x,
                                decoded.cut_rows(0..rows.len()),
                                &mut sums[rows.start - cols.start..],
                            );
                        }
                    }
                }
            }
            let bias = product.bias.map(|bias| {
                let wide = scratch.matrix(DType::F32, 1, cols.len());
                (table.typed.widen)(cut(bias), wide, None);
                wide
            });
            let (sums, finish) = (View::row_of(&mut sums[..cols.len()]), kernels.of(product.result.dtype).typed.finish);
            finish(sums, product.scale, bias, product.start.map(cut), cut(product.result));
        }
    }
}
