//! The numbers that a formula is written with. Arithmetic on them records operations.

use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Neg, Sub};

use super::{Binary, Formula, Operation, Unary};

/// A formula that is being written.
pub(super) struct Trace {
    inputs: usize,
    operations: RefCell<Vec<Operation>>,
}

#[derive(Clone, Copy)]
pub struct Expr<'a> {
    trace: &'a Trace,
    value: usize,
}

impl Trace {
    pub fn new(inputs: usize) -> Self {
        Self { inputs, operations: RefCell::default() }
    }

    pub const fn value(&self, value: usize) -> Expr<'_> {
        Expr { trace: self, value }
    }

    pub fn finish(&self, name: String, results: &[Expr]) -> Formula {
        let (operations, results) = (self.operations.take(), results.iter().map(|result| result.value).collect());
        Formula { name, inputs: self.inputs, operations, results }.pruned(&Vec::from_iter(0..self.inputs))
    }
}

macro_rules! functions {
    ($($method:ident: $function:ident),*) => {
        $(pub fn $method(self) -> Self {
            self.unary(Unary::$function)
        })*
    };
}

impl Expr<'_> {
    functions! {
        exp: Exp, log: Log, sqrt: Sqrt, sigmoid: Sigmoid, softplus: Softplus, normal_cdf: NormalCdf, relu: Relu,
        step: Step, detach: Detach
    }

    /// An operation that was recorded before is computed only once.
    fn record(self, operation: Operation) -> Self {
        let mut operations = self.trace.operations.borrow_mut();
        let index = operations.iter().position(|known| *known == operation).unwrap_or_else(|| {
            operations.push(operation);
            operations.len() - 1
        });
        self.trace.value(self.trace.inputs + index)
    }

    /// A number in the same formula, rounded to f32.
    pub fn constant(self, number: f64) -> Self {
        self.record(Operation::Constant((number as f32).into()))
    }

    pub fn unary(self, function: Unary) -> Self {
        self.record(Operation::Unary(function, self.value))
    }

    pub fn binary(self, function: Binary, other: Self) -> Self {
        self.record(Operation::Binary(function, self.value, other.value))
    }

    pub fn at_most(self, limit: f64) -> Self {
        self.binary(Binary::Min, self.constant(limit))
    }

    pub fn log_sigmoid(self) -> Self {
        -(-self).softplus()
    }

    pub fn square(self) -> Self {
        self * self
    }
}

impl Neg for Expr<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

macro_rules! operators {
    ($($operator:ident: $method:ident),*) => {$(
        impl $operator for Expr<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.binary(Binary::$operator, other)
            }
        }

        impl $operator<f64> for Expr<'_> {
            type Output = Self;

            fn $method(self, other: f64) -> Self {
                self.$method(self.constant(other))
            }
        }

        impl<'a> $operator<Expr<'a>> for f64 {
            type Output = Expr<'a>;

            fn $method(self, other: Expr<'a>) -> Expr<'a> {
                other.constant(self).$method(other)
            }
        }
    )*};
}

operators!(Add: add, Sub: sub, Mul: mul, Div: div);
