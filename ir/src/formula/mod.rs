//! Formulas: functions from a few numbers to a few numbers.
//!
//! A formula is written once, as Rust arithmetic on [`Expr`]. Its gradient is derived, [`Formula::evaluate`] is its
//! reference, and each back end implements only the primitives.

pub mod activations;
mod expr;
mod gradient;
pub mod optimizer;
mod primitives;

use serde::{Deserialize, Serialize};

use crate::Real;
pub use expr::Expr;
use expr::Trace;
pub use gradient::Gradient;
pub use primitives::{Binary, Unary};

/// A formula's inputs are its first values, and each operation makes the next one of those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Operation {
    Constant(Real),
    Unary(Unary, usize),
    Binary(Binary, usize, usize),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Formula {
    pub name: String,
    pub inputs: usize,
    pub operations: Vec<Operation>,
    /// The value that each result is.
    pub results: Vec<usize>,
}

impl Operation {
    fn operands(self) -> impl Iterator<Item = usize> {
        let operands = match self {
            Self::Constant(_) => [None, None],
            Self::Unary(_, x) => [Some(x), None],
            Self::Binary(_, a, b) => [Some(a), Some(b)],
        };
        operands.into_iter().flatten()
    }

    fn renumbered(self, number: impl Fn(usize) -> usize) -> Self {
        match self {
            Self::Constant(_) => self,
            Self::Unary(function, x) => Self::Unary(function, number(x)),
            Self::Binary(function, a, b) => Self::Binary(function, number(a), number(b)),
        }
    }
}

impl Formula {
    /// The most inputs, and the most results. With `MAX_VALUES` it lets kernels keep all their state on the stack.
    pub const MAX_OPERANDS: usize = 8;
    pub const MAX_VALUES: usize = 128;

    /// ```
    /// use ftc_ir::formula::Formula;
    ///
    /// let softcap = Formula::new("softcap", |[x]| [60.0 * (x / 15.0).sigmoid() - 30.0]);
    /// assert_eq!(softcap.evaluate(&[0.0]).next(), Some(0.0));
    /// ```
    pub fn new<const INPUTS: usize, const RESULTS: usize>(
        name: impl Into<String>,
        define: impl for<'a> FnOnce([Expr<'a>; INPUTS]) -> [Expr<'a>; RESULTS],
    ) -> Self {
        let trace = Trace::new(INPUTS);
        trace.finish(name.into(), &define(std::array::from_fn(|input| trace.value(input))))
    }

    /// Each operation with the number of its value.
    pub fn numbered(&self) -> impl DoubleEndedIterator<Item = (usize, Operation)> {
        self.operations.iter().enumerate().map(|(index, operation)| (self.inputs + index, *operation))
    }

    /// Kernels trust a formula that passes.
    pub fn check(&self) -> Result<(), String> {
        let counts = 1..=Self::MAX_OPERANDS;
        if !counts.contains(&self.inputs) || !counts.contains(&self.results.len()) || self.values() > Self::MAX_VALUES {
            return Err("the formula is empty or too large".to_owned());
        }
        let ordered = self.numbered().all(|(value, operation)| operation.operands().all(|operand| operand < value));
        if !ordered || self.results.iter().any(|result| *result >= self.values()) {
            return Err("the formula reads a value that it has not made".to_owned());
        }
        Ok(())
    }

    fn values(&self) -> usize {
        self.inputs + self.operations.len()
    }

    /// The results, in f64.
    pub fn evaluate(&self, inputs: &[f64]) -> impl Iterator<Item = f64> + use<'_> {
        let mut values = [0.0; Self::MAX_VALUES];
        values[..self.inputs].copy_from_slice(inputs);
        for (value, operation) in self.numbered() {
            values[value] = match operation {
                Operation::Constant(constant) => constant.0.into(),
                Operation::Unary(function, x) => function.evaluate(values[x]),
                Operation::Binary(function, a, b) => function.evaluate(values[a], values[b]),
            };
        }
        self.results.iter().map(move |result| values[*result])
    }

    /// For each value, whether a result depends on it.
    fn live(&self) -> Vec<bool> {
        let mut live = vec![false; self.values()];
        self.results.iter().for_each(|result| live[*result] = true);
        for (value, operation) in self.numbered().rev() {
            if live[value] {
                operation.operands().for_each(|operand| live[operand] = true);
            }
        }
        live
    }

    pub fn reads(&self, input: usize) -> bool {
        self.live()[input]
    }

    /// With only these inputs, which must hold all that it reads, and no operation that the results do not need.
    fn pruned(&self, inputs: &[usize]) -> Self {
        let (live, mut numbers, mut operations) = (self.live(), vec![0; self.values()], Vec::new());
        inputs.iter().enumerate().for_each(|(new, old)| numbers[*old] = new);
        for (value, operation) in self.numbered().filter(|(value, _)| live[*value]) {
            numbers[value] = inputs.len() + operations.len();
            operations.push(operation.renumbered(|operand| numbers[operand]));
        }
        let results = self.results.iter().map(|result| numbers[*result]).collect();
        Self { name: self.name.clone(), inputs: inputs.len(), operations, results }
    }

    /// One formula for `self` with some of its inputs computed by `inner`, which has one result. The lists say which
    /// input of the new formula each old one is, and `None` stands for that result.
    pub fn after(&self, own_inputs: &[Option<usize>], inner: &Self, inner_inputs: &[usize]) -> Self {
        let trace = Trace::new(own_inputs.iter().flatten().chain(inner_inputs).max().map_or(0, |last| last + 1));
        let computed = inner.replay(&Vec::from_iter(inner_inputs.iter().map(|input| trace.value(*input))), &[]);
        let input = |input: &Option<usize>| input.map_or(computed[inner.results[0]], |input| trace.value(input));
        let values = self.replay(&Vec::from_iter(own_inputs.iter().map(input)), &[]);
        let results = Vec::from_iter(self.results.iter().map(|result| values[*result]));
        trace.finish(format!("{}_then_{}", inner.name, self.name), &results)
    }

    /// Whether it is `a + b`.
    pub fn is_sum(&self) -> bool {
        self.inputs == 2 && self.operations == [Operation::Binary(Binary::Add, 0, 1)] && self.results == [2]
    }

    /// The constant, if all that it does is to multiply by one.
    pub fn as_scale(&self) -> Option<Real> {
        match (self.inputs, &self.operations[..], &self.results[..]) {
            (1, [Operation::Constant(factor), Operation::Binary(Binary::Mul, a, b)], [2]) if a != b => Some(*factor),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests;
