//! A matrix product, as both the library and our own GEMM are given it.

use ftc_ir::op::Layout;

use super::Float;
use super::codec::Coded;
use super::operands::{Mask, Rows, Tensor};

#[derive(Clone, Copy, Debug)]
pub(super) struct Term {
    pub layout: Layout,
    pub lhs: Tensor,
    /// If `coded`, only its shape counts.
    pub rhs: Tensor,
    pub coded: Option<Coded>,
    pub mask: Option<Mask>,
}

impl Term {
    pub const fn plain(layout: Layout, lhs: Tensor, rhs: Tensor) -> Self {
        Self { layout, lhs, rhs, coded: None, mask: None }
    }

    pub const fn depth(&self) -> Rows {
        match self.layout {
            Layout::Nt | Layout::Nn => Rows::fixed(self.lhs.cols),
            Layout::Tn => self.lhs.rows,
        }
    }
}

/// What makes a product grouped: `Grouping` in `grouped.cu`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grouping {
    pub spans: Tensor,
    pub routed: Rows,
    /// Whether the result is a stack, which has the routed rows in its depth.
    pub stacked: bool,
    /// Whether `coded.cu` is wanted.
    pub decodes_ahead: bool,
}

impl Grouping {
    pub const fn experts(self) -> usize {
        self.spans.cols - 1
    }
}

/// `out = start + bias + scale · Σ terms`.
#[derive(Clone, Debug)]
pub(super) struct Product {
    pub out: Tensor,
    pub start: Option<Tensor>,
    pub bias: Option<Tensor>,
    pub scale: f32,
    /// The type of the factors and the bias.
    pub float: Float,
    pub terms: Vec<Term>,
    pub grouping: Option<Grouping>,
}

impl Product {
    pub fn of(out: Tensor, start: Option<Tensor>, term: Term) -> Self {
        Self { out, start, bias: None, scale: 1.0, float: term.lhs.float(), terms: vec![term], grouping: None }
    }

    pub fn flops(&self) -> f64 {
        self.terms.iter().map(|term| 2.0 * (self.rows() * self.out.cols) as f64 * term.depth().room as f64).sum()
    }

    /// Of the result, or of one matrix if that is a stack.
    pub fn rows(&self) -> usize {
        self.out.rows.room / self.grouping.filter(|grouping| grouping.stacked).map_or(1, Grouping::experts)
    }

    pub fn factor_bytes(&self) -> usize {
        let bytes = |term: &Term| term.lhs.bytes() + term.coded.map_or(term.rhs.bytes(), |coded| coded.bytes);
        self.terms.iter().map(bytes).sum()
    }

    pub fn epilogue_bytes(&self) -> usize {
        [Some(self.out), self.start, self.bias].into_iter().flatten().map(Tensor::bytes).sum()
    }
}
