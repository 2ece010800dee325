//! The functions that formulas are made of, with their values and derivatives. Each passes a NaN on.

use std::f64::consts::{SQRT_2, TAU};

use serde::{Deserialize, Serialize};

use super::Expr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Unary {
    Neg,
    Exp,
    Log,
    Sqrt,
    Sigmoid,
    /// `log(1 + exp(x))`.
    Softplus,
    /// The standard normal distribution's `Φ`.
    NormalCdf,
    Relu,
    /// 1 if `x` is positive, else 0.
    Step,
    /// `x`, with no gradient.
    Detach,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Min,
}

impl Unary {
    pub const ALL: [Self; 10] = {
        use Unary::*;
        [Neg, Exp, Log, Sqrt, Sigmoid, Softplus, NormalCdf, Relu, Step, Detach]
    };

    pub(super) fn evaluate(self, x: f64) -> f64 {
        match self {
            _ if x.is_nan() => x,
            Self::Neg => -x,
            Self::Exp => libm::exp(x),
            Self::Log => libm::log(x),
            Self::Sqrt => x.sqrt(),
            Self::Sigmoid => 1.0 / (1.0 + libm::exp(-x)),
            Self::Softplus => x.max(0.0) + libm::log1p(libm::exp(-x.abs())),
            Self::NormalCdf => libm::erfc(-x / SQRT_2) / 2.0,
            Self::Relu => x.max(0.0),
            Self::Step => f64::from(x > 0.0),
            Self::Detach => x,
        }
    }

    /// The gradient of `x`, given `y = self(x)` and its gradient.
    pub(super) fn backward<'a>(self, dy: Expr<'a>, x: Expr<'a>, y: Expr<'a>) -> Option<Expr<'a>> {
        Some(match self {
            Self::Neg => -dy,
            Self::Exp => dy * y,
            Self::Log => dy / x,
            Self::Sqrt => dy / (y + y),
            // `1 - y` would lose the digits of a small slope.
            Self::Sigmoid => dy * (y * (-x).sigmoid()),
            Self::Softplus => dy * x.sigmoid(),
            Self::NormalCdf => dy * ((x * x * -0.5).exp() * (1.0 / TAU.sqrt())),
            // The next layer's gradient keeps `y` anyway, so `x` need not be kept.
            Self::Relu => dy * y.step(),
            Self::Step | Self::Detach => return None,
        })
    }
}

impl Binary {
    pub const ALL: [Self; 5] = [Self::Add, Self::Sub, Self::Mul, Self::Div, Self::Min];

    pub(super) fn evaluate(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Min if a < b || a.is_nan() => a,
            Self::Min => b,
        }
    }

    /// The gradients of `a` and `b`, given `y = self(a, b)` and its gradient.
    pub(super) fn backward<'a>(self, dy: Expr<'a>, a: Expr<'a>, b: Expr<'a>, y: Expr<'a>) -> [Expr<'a>; 2] {
        match self {
            Self::Add => [dy, dy],
            Self::Sub => [dy, -dy],
            Self::Mul => [dy * b, dy * a],
            Self::Div => [dy / b, -(dy / b * y)],
            Self::Min => [dy * (b - a).step(), dy * (1.0 - (b - a).step())],
        }
    }
}
