//! The ops with which a GPU runs LoRA: weights put together for one large product, and gradients that share a read.

use serde::{Deserialize, Serialize};

use super::typing::{expect, float, require, table};
use super::{Definition, Effect, Layout, MatMul, Position, Product, Quantized, Start, Sum, Typing, settings, text};
use crate::{DType, Extent, Real, Type};

settings! {
    /// What fills a [`Submatrix`].
    pub enum Filling {
        Zeros,
        /// One operand.
        Dense,
        /// The parts of a 4-bit matrix, decoded.
        Decoded(Quantized),
    }

    /// The rows and the columns that it starts at, and how many it has of each.
    pub struct Submatrix {
        pub at: [usize; 2],
        pub size: [usize; 2],
        pub filling: Filling,
    }
}

/// `([matrix], each submatrix's operands…) -> matrix`: a block matrix.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Assemble {
    pub result: Type,
    /// Whether it changes its first operand in place. Otherwise the submatrices cover the result.
    pub in_place: bool,
    pub submatrices: Vec<Submatrix>,
}

/// `(sum, dy, u, b)… -> (sum + dyᵀ · u, scale · dy · b)…`: for each adapter, the gradients of `B` and of `u`, which `B`
/// multiplies.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AdapterGrad {
    pub scales: Vec<Real>,
}

text! {
    Assemble: |op| if op.in_place { "place" } else { "assemble" };
    AdapterGrad: |op| format!("adapter_grad<{}>", Vec::from_iter(op.scales.iter().map(Real::to_string)).join(", "));
}

impl Submatrix {
    pub fn operands(self) -> usize {
        match self.filling {
            Filling::Zeros => 0,
            Filling::Dense => 1,
            Filling::Decoded(weight) => weight.operands(),
        }
    }

    fn end(self, axis: usize) -> usize {
        self.at[axis].saturating_add(self.size[axis])
    }

    fn overlaps(self, other: Self) -> bool {
        (0..2).all(|axis| self.at[axis] < other.end(axis) && other.at[axis] < self.end(axis))
    }
}

impl Assemble {
    /// Columns come in multiples of this, so that a kernel moves whole vectors.
    pub const GRAIN: usize = 8;
    const MAX_SUBMATRICES: usize = 64;

    /// The 4-bit weights of a well-typed op, each with its parts.
    pub fn decoded<'a, T>(&'a self, operands: &'a [T]) -> impl Iterator<Item = (Quantized, &'a [T])> {
        self.split_operands(operands).filter_map(|(own, parts)| match own.filling {
            Filling::Decoded(weight) => Some((weight, parts)),
            Filling::Zeros | Filling::Dense => None,
        })
    }

    pub fn operands(&self) -> usize {
        usize::from(self.in_place) + self.submatrices.iter().map(|own| own.operands()).sum::<usize>()
    }

    /// Each submatrix of a well-typed op, with its operands.
    pub fn split_operands<'a, T>(&'a self, operands: &'a [T]) -> impl Iterator<Item = (Submatrix, &'a [T])> {
        self.submatrices.iter().scan(usize::from(self.in_place), |next, own| {
            let first = std::mem::replace(next, *next + own.operands());
            Some((*own, &operands[first..*next]))
        })
    }
}

impl Definition for Assemble {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let Self { result, in_place, ref submatrices } = *self;
        require((1..=Self::MAX_SUBMATRICES).contains(&submatrices.len()), "has too few or too many submatrices")?;
        require(inputs.len() == self.operands(), "has the wrong number of operands")?;
        let rows = table("the result", float("the result", result)?)?;
        expect("the matrix", if in_place { inputs[0] } else { result }, result)?;
        let mut covered = 0usize;
        for (number, (own, operands)) in self.split_operands(inputs).enumerate() {
            let ty = Type::matrix(result.dtype, own.size[0], own.size[1]);
            match own.filling {
                Filling::Zeros => {}
                Filling::Dense => expect("a submatrix", operands[0], ty)?,
                Filling::Decoded(weight) => {
                    require(weight.matrices == 1, "a submatrix is a stack")?;
                    expect("a submatrix", weight.decoded(operands, result.dtype)?, ty)?;
                }
            }
            let is_whole = [own.at[1], own.size[1], result.cols].iter().all(|cols| cols.is_multiple_of(Self::GRAIN));
            require(is_whole && !own.size.contains(&0), "a submatrix is empty, or its columns are not aligned")?;
            require(own.end(0) <= rows && own.end(1) <= result.cols, "a submatrix lies outside the result")?;
            require(!submatrices[..number].iter().any(|other| other.overlaps(own)), "two submatrices overlap")?;
            covered = covered.saturating_add(ty.elements(Extent::default()));
        }
        require(in_place || covered == result.elements(Extent::default()), "the submatrices leave a gap")?;
        Ok(vec![result])
    }

    fn effect(&self, _output: usize) -> Effect {
        if self.in_place { Effect::Patch(0) } else { Effect::Write }
    }

    fn is_for_gpus(&self) -> bool {
        true
    }
}

impl AdapterGrad {
    /// The op as separate products, and for each of their operands, which of this op's it is.
    pub fn as_products(&self) -> (MatMul, Vec<usize>) {
        let pair = |scale: &Real| {
            let of_b = Product { start: Start::Sum, wide: true, ..Product::plain(Layout::Tn) };
            [of_b, Product { scale: *scale, ..Product::plain(Layout::Nn) }]
        };
        let operands = (0..self.scales.len()).flat_map(|adapter| [0, 1, 2, 1, 3].map(|own| 4 * adapter + own));
        (MatMul { products: self.scales.iter().flat_map(pair).collect() }, operands.collect())
    }

    fn on_products<T>(&self, inputs: &[Type], work: impl FnOnce(MatMul, &[Type]) -> T) -> T {
        let (products, operands) = self.as_products();
        work(products, &Vec::from_iter(operands.into_iter().map(|operand| inputs[operand])))
    }
}

impl Definition for AdapterGrad {
    fn infer(&self, inputs: &[Type]) -> Typing {
        require(inputs.len() == 4 * self.scales.len(), "has the wrong number of operands")?;
        for &[sum, dy, _, b] in inputs.as_chunks().0 {
            expect("the sum", sum, b.with_dtype(DType::F32))?;
            expect("dy", dy, Type { cols: dy.cols, ..inputs[1] })?;
        }
        self.on_products(inputs, |products, types| products.infer(types))
    }

    fn is_tokenwise(&self, _inputs: &[Type]) -> bool {
        true
    }

    fn effect(&self, output: usize) -> Effect {
        if output.is_multiple_of(2) { Effect::Add(2 * output, Sum::Gradient) } else { Effect::Write }
    }

    fn flops(&self, inputs: &[Type], extent: Extent) -> f64 {
        self.on_products(inputs, |products, types| products.flops(types, extent))
    }

    fn is_for_gpus(&self) -> bool {
        true
    }

    fn takes_view(&self, _at: Position) -> bool {
        true
    }
}
