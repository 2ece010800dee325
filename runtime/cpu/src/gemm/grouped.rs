//! Grouped products, as one ordinary product for each expert.

use std::ops::Range;

use ftc_ir::op::{Layout, MatMul};

use super::{Factor, Gemm, Product, Term};
use crate::indices::checked_spans;
use crate::view::View;
use crate::workers::Workers;
use crate::{BadIndex, Launch};

/// Spare blocks let the threads even out experts of different sizes.
const SPARE: usize = 4;

/// Checks the spans of every product, before any result is written.
///
/// # Safety
///
/// The launch is a sound one of `op`.
pub(super) unsafe fn check(op: &MatMul, launch: &Launch) -> Result<(), BadIndex> {
    for product in op.split_operands(launch.inputs) {
        if let Some(spans) = product.spans {
            // SAFETY: the spans are an operand.
            unsafe { checked_spans(spans.into(), product.factors[0].rows)? };
        }
    }
    Ok(())
}

impl Term {
    fn of_expert(self, expert: usize, experts: usize, rows: Range<usize>) -> Self {
        let rhs = match self.rhs {
            Factor::Dense(x) if self.layout == Layout::Tn => Factor::Dense(x.cut_rows(rows.clone())),
            Factor::Dense(stack) => Factor::Dense(stack.unstack(expert, experts)),
            Factor::Coded(stack) => Factor::Coded(stack.matrix(expert)),
        };
        Self { lhs: self.lhs.cut_rows(rows.clone()), rhs, mask: self.mask.map(|mask| mask.cut(rows, 0)), ..self }
    }
}

impl Gemm {
    /// Adds each expert's part of `whole`, and runs what has been added whenever the lists are full.
    ///
    /// # Safety
    ///
    /// The product and those added before it are valid, and `spans` has been checked.
    pub(super) unsafe fn add_experts(
        &mut self,
        workers: &mut Workers,
        whole: &Product,
        terms: impl Iterator<Item = Term> + Clone,
        spans: &[u32],
    ) {
        let (experts, count) = (spans.len() - 1, terms.clone().count());
        let stacked = terms.clone().any(|term| term.layout == Layout::Tn);
        for (expert, ends) in spans.windows(2).enumerate() {
            let rows = ends[0] as usize..ends[1] as usize;
            // An idle expert has no rows of a result, and adds nothing to a sum.
            if rows.is_empty() && (!stacked || whole.start == Some(whole.result)) {
                continue;
            }
            if self.terms.len() + count > Self::ROOM {
                // SAFETY: the caller vouches for the products.
                unsafe { self.execute(workers) };
                self.clear();
            }
            let own = |view: View| if stacked { view.unstack(expert, experts) } else { view.cut_rows(rows.clone()) };
            let share = (SPARE * whole.threads * rows.len()).div_ceil(spans[experts].max(1) as usize);
            let (result, start, threads) = (own(whole.result), whole.start.map(own), share.clamp(1, whole.threads));
            let terms = terms.clone().map(|term| term.of_expert(expert, experts, rows.clone()));
            self.add(Product { result, start, threads, ..whole.clone() }, terms);
        }
    }
}
