//! Matrix products, in the one shape that all fusion leads to.
//!
//! Each result is `start + bias + scale · Σ terms`. A linear layer is one term; its LoRA is a second, which a kernel
//! treats as more depth of the same product; the input gradient of Q, K and V with their adapters is six. Results
//! that share an operand sit in one op, so that a kernel reads the operand once.
//!
//! A *grouped* product is one such product for each expert, on that expert's span of the routed rows. Whichever matrix
//! is in the role of `w` is then a stack: the experts' matrices, one below the other.

use serde::{Deserialize, Serialize};

use super::typing::{expect, float, require, spans, table};
use super::{Accumulate, Cast, Definition, Dropout, Effect, Position, Quantized, Sum, Tape, Typing, settings, text};
use crate::{DType, Extent, Real, Rows, Type};

settings! {
    /// The three products of a linear layer `y = x·wᵀ`, named for which operands are transposed.
    pub enum Layout {
        /// `lhs · rhsᵀ`: `y` from `x` and `w`. Dropout masks `lhs`.
        Nt,
        /// `lhs · rhs`: `dx` from `dy` and `w`. Dropout masks the term's result.
        Nn,
        /// `lhsᵀ · rhs`: `dw` from `dy` and `x`. Dropout masks `rhs`.
        Tn,
    }

    /// Its operands are `lhs`, then `rhs` or the parts of a 4-bit `rhs`, then the dropout keys if it has dropout.
    pub struct Term {
        pub layout: Layout,
        /// A 4-bit `rhs`, which is decoded and rounded to the type of `lhs`.
        pub quantized: Option<Quantized>,
        /// Masks whichever matrix has the shape of `x`; see [`Layout`].
        pub dropout: Option<Dropout>,
        /// Takes only this many of the first rows and columns of a dense `rhs`.
        pub corner: Option<[usize; 2]>,
    }

    pub enum Start {
        Zero,
        /// An operand of the result's type.
        Addend,
        /// An f32 operand that the result replaces.
        Sum,
    }
}

/// One result. Its operands are the start if there is one, the bias if there is one, the experts' spans if it is
/// grouped, then each term's.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Product {
    pub start: Start,
    pub bias: bool,
    pub grouped: bool,
    pub scale: Real,
    pub terms: Vec<Term>,
    /// Whether the result is f32 instead of the operands' type.
    pub wide: bool,
}

/// Its operands are each product's in turn. A result's bits do not depend on which others share its op.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MatMul {
    pub products: Vec<Product>,
}

/// A product's share of an op's operands.
#[derive(Debug)]
pub struct ProductOperands<'a, T> {
    pub product: &'a Product,
    pub start: Option<&'a T>,
    pub bias: Option<&'a T>,
    pub spans: Option<&'a T>,
    /// The operands of all the terms.
    pub factors: &'a [T],
}

#[derive(Debug)]
pub struct TermOperands<'a, T> {
    pub term: Term,
    pub lhs: &'a T,
    /// One matrix, or the parts of a 4-bit one.
    pub rhs: &'a [T],
    pub keys: Option<&'a T>,
}

text! {
    Term: |term| {
        let layout = format!("{:?}", term.layout).to_lowercase();
        let quantized = term.quantized.map(|weight| format!(" {}", weight.scheme)).unwrap_or_default();
        let corner = term.corner.map(|[rows, cols]| format!("[..{rows}, ..{cols}]")).unwrap_or_default();
        format!("{layout}{quantized}{corner}{}", term.dropout.map(|dropout| format!(" {dropout}")).unwrap_or_default())
    };
    Product: |product| {
        let start = match product.start {
            Start::Zero => "",
            Start::Addend => "addend + ",
            Start::Sum => "sum + ",
        };
        let terms = product.terms.iter().map(Term::to_string).collect::<Vec<_>>().join(" + ");
        let terms = if product.scale == 1.0 { terms } else { format!("{} × ({terms})", product.scale) };
        let terms = if product.grouped { format!("grouped {terms}") } else { terms };
        format!("{start}{}{terms}", if product.bias { "bias + " } else { "" })
    };
    MatMul: |op| format!("matmul<{}>", op.products.iter().map(Product::to_string).collect::<Vec<_>>().join("; "));
}

impl Term {
    pub const fn plain(layout: Layout) -> Self {
        Self { layout, quantized: None, dropout: None, corner: None }
    }

    pub fn operands(self) -> usize {
        1 + self.quantized.map_or(1, Quantized::operands) + usize::from(self.dropout.is_some())
    }
}

impl Product {
    pub fn plain(layout: Layout) -> Self {
        let terms = vec![Term::plain(layout)];
        Self { start: Start::Zero, bias: false, grouped: false, scale: 1.0.into(), terms, wide: false }
    }

    pub fn operands(&self) -> usize {
        let factors: usize = self.terms.iter().map(|term| term.operands()).sum();
        usize::from(self.start != Start::Zero) + usize::from(self.bias) + usize::from(self.grouped) + factors
    }
}

impl From<Product> for super::Op {
    fn from(product: Product) -> Self {
        MatMul { products: vec![product] }.into()
    }
}

/// Splits off the first `count` items.
fn take<'a, T>(items: &mut &'a [T], count: usize) -> &'a [T] {
    let (taken, rest) = items.split_at(count);
    *items = rest;
    taken
}

impl MatMul {
    /// Splits the operands of a well-typed op among its products.
    pub fn split_operands<'a, T>(
        &'a self,
        mut operands: &'a [T],
    ) -> impl Iterator<Item = ProductOperands<'a, T>> + Clone {
        self.products.iter().map(move |product| {
            let mut own = take(&mut operands, product.operands());
            let start = take(&mut own, usize::from(product.start != Start::Zero)).first();
            let bias = take(&mut own, usize::from(product.bias)).first();
            let spans = take(&mut own, usize::from(product.grouped)).first();
            ProductOperands { product, start, bias, spans, factors: own }
        })
    }
}

impl<'a, T> ProductOperands<'a, T> {
    pub fn terms(&self) -> impl Iterator<Item = TermOperands<'a, T>> + Clone + use<'a, T> {
        let mut factors = self.factors;
        self.product.terms.iter().map(move |&term| {
            let lhs = &take(&mut factors, 1)[0];
            let rhs = take(&mut factors, term.quantized.map_or(1, Quantized::operands));
            TermOperands { term, lhs, rhs, keys: take(&mut factors, usize::from(term.dropout.is_some())).first() }
        })
    }
}

impl TermOperands<'_, Type> {
    /// The type of the term's result, and the length of its sums, with `experts` if the product is grouped.
    fn infer(&self, experts: Option<usize>) -> Result<(Type, Rows), String> {
        let lhs = float("the left operand", *self.lhs)?;
        let rhs = self.term.quantized.map_or(Ok(self.rhs[0]), |weight| weight.decoded(self.rhs, lhs.dtype))?;
        let rhs = match self.term.corner {
            Some([rows, cols]) => {
                require(self.term.quantized.is_none() && experts.is_none(), "only a dense matrix has a corner")?;
                let is_inside = (1..=table("the matrix", rhs)?).contains(&rows) && (1..=rhs.cols).contains(&cols);
                require(is_inside, "the corner is empty, or larger than its matrix")
                    .map(|()| Type::matrix(rhs.dtype, rows, cols))?
            }
            None => rhs,
        };
        require(lhs.dtype == rhs.dtype, "the operands of a product differ in dtype")?;
        let mismatch = || format!("cannot multiply {lhs} and {rhs} as {}", self.term);
        require(
            experts.is_some() == matches!(lhs.rows, Rows::Routed(_)),
            "grouped products, and no others, take routed rows",
        )?;
        let (depth, experts) = (Rows::Fixed(lhs.cols), experts.unwrap_or(1));
        require(
            self.term.quantized.is_none_or(|weight| weight.matrices == experts),
            "each expert needs its own codes",
        )?;
        let stacked = lhs.cols.saturating_mul(experts);
        let (result, depth, masked) = match (self.term.layout, rhs.rows) {
            (Layout::Nt, Rows::Fixed(rows)) if lhs.cols == rhs.cols && rows.is_multiple_of(experts) => {
                (Type { cols: rows / experts, ..lhs }, depth, lhs)
            }
            (Layout::Nn, rows) if rows == Rows::Fixed(stacked) => (Type { cols: rhs.cols, ..lhs }, depth, lhs),
            (Layout::Tn, rows) if rows == lhs.rows && self.term.quantized.is_none() => {
                (Type::matrix(lhs.dtype, stacked, rhs.cols), rows, rhs)
            }
            _ => return Err(mismatch()),
        };
        self.term.dropout.zip(self.keys).map_or(Ok(()), |(dropout, keys)| dropout.check(masked, *keys))?;
        Ok((result, depth))
    }
}

impl ProductOperands<'_, Type> {
    /// How many there are, if the product is grouped.
    pub fn experts(&self) -> Option<usize> {
        self.spans.map(|spans| spans.cols.saturating_sub(1))
    }

    pub fn flops(&self, extent: Extent) -> f64 {
        let flops = |term: TermOperands<Type>| {
            let (result, depth) = term.infer(self.experts()).ok()?;
            // A routed row adds to only one matrix of a stack.
            let matrices = self.experts().filter(|_| term.term.layout == Layout::Tn).unwrap_or(1);
            Some(2.0 * (result.elements(extent) / matrices) as f64 * extent.rows(depth) as f64)
        };
        self.terms().filter_map(flops).sum()
    }

    fn infer(&self) -> Result<Type, String> {
        let experts = self.spans.map(|table| spans(*table)).transpose()?;
        require(experts.is_none() || self.bias.is_none(), "a grouped product takes no bias")?;
        let first = self.terms().next().ok_or("a product has no terms")?;
        let alike = self.terms().all(|term| term.lhs.rows == first.lhs.rows);
        require(experts.is_none() || alike, "the terms of a grouped product differ in their rows")?;
        let (narrow, _) = first.infer(experts)?;
        self.terms().try_for_each(|term| expect("a term", term.infer(experts)?.0, narrow))?;
        let result = if self.product.wide { narrow.with_dtype(DType::F32) } else { narrow };
        require(self.product.wide || self.product.start != Start::Sum, "a running sum must be f32")?;
        expect("the start", self.start.copied().unwrap_or(result), result)?;
        self.bias.map_or(Ok(()), |bias| expect("the bias", *bias, Type::vector(narrow.dtype, narrow.cols)))?;
        Ok(result)
    }
}

impl Definition for MatMul {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let operands: usize = self.products.iter().map(Product::operands).sum();
        require(operands > 0 && inputs.len() == operands, "has the wrong number of operands")?;
        self.split_operands(inputs).map(|product| product.infer()).collect()
    }

    fn is_tokenwise(&self, inputs: &[Type]) -> bool {
        self.split_operands(inputs).flat_map(|product| product.terms()).all(|term| term.lhs.rows == Rows::Tokens)
    }

    fn is_for_gpus(&self) -> bool {
        self.products.iter().flat_map(|product| &product.terms).any(|term| term.corner.is_some())
    }

    /// A kernel walks a start and its result together, so neither is a view.
    fn takes_view(&self, at: Position) -> bool {
        let mut firsts =
            self.products.iter().scan(0, |next, own| Some((std::mem::replace(next, *next + own.operands()), own)));
        match at {
            Position::Input(input) => !firsts.any(|(first, own)| first == input && own.start != Start::Zero),
            Position::Output(output) => self.products[output].start == Start::Zero,
        }
    }

    fn effect(&self, output: usize) -> Effect {
        match self.products.get(output).map(|product| product.start) {
            Some(Start::Sum) => Effect::Add(self.products[..output].iter().map(Product::operands).sum(), Sum::Gradient),
            _ => Effect::Write,
        }
    }

    fn flops(&self, inputs: &[Type], extent: Extent) -> f64 {
        self.split_operands(inputs).map(|product| product.flops(extent)).sum()
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        let &Product { grouped, wide, bias, .. } = self.products.first()?;
        let plain = |layout| Product { grouped, ..Product::plain(layout) };
        let is = |layout| self.products == [Product { wide, bias, ..plain(layout) }];
        let (mut dy, inputs) = (tape.grad_output(), tape.inputs());
        let (before, &[x, w]) = inputs.split_last_chunk()?;
        let spans = &before[usize::from(bias)..];
        if bias {
            tape.accumulate(0, Accumulate, &[dy]);
        }
        if dy.ty.dtype != x.ty.dtype {
            dy = tape.emit(Cast(x.ty.dtype).into(), &[dy]);
        }
        if is(Layout::Tn) && before.is_empty() {
            tape.derive(0, plain(Layout::Nt), &[w, dy]);
            tape.derive(1, plain(Layout::Nn), &[x, dy]);
            return Some(());
        }
        // A weight stored as `[in, out]` goes forward as `Nn`, and its gradients swap sides.
        let (back, factors) =
            if is(Layout::Nt) { (Layout::Nn, [dy, x]) } else { is(Layout::Nn).then_some((Layout::Nt, [x, dy]))? };
        tape.derive(before.len(), plain(back), &[spans, &[dy, w]].concat());
        let sum = Product { start: Start::Sum, wide: true, ..plain(Layout::Tn) };
        tape.accumulate(before.len() + 1, sum, &[spans, &factors].concat());
        Some(())
    }
}
