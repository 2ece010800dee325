//! The optimizers. Each is written once, over any [`Number`].
//!
//! Over [`Expr`] that gives the formula that the reference evaluates and CUDA prints. The CPU runs it over vectors in
//! registers, since an update that hides inside a product has no time for strips.

use std::fmt;
use std::ops::{Add, Div, Mul, Sub};

use ordered_float::OrderedFloat;
use serde::{Deserialize, Serialize};

use super::{Expr, Formula};

pub trait Number: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    /// A number of the same kind as `self`, rounded to f32.
    fn constant(self, number: f64) -> Self;
    fn sqrt(self) -> Self;
    fn mul_add(self, factor: Self, addend: Self) -> Self;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Optimizer {
    Sgd,
    /// As in PyTorch: decoupled decay, and `eps` outside the bias-corrected root.
    AdamW {
        betas: [OrderedFloat<f64>; 2],
        eps: OrderedFloat<f64>,
        weight_decay: OrderedFloat<f64>,
    },
    /// Muon's first half. In place of a master, it gives the direction that is to be orthogonalized.
    Momentum {
        beta: OrderedFloat<f64>,
        nesterov: bool,
    },
    /// Muon's second half, whose "gradient" is the orthogonalized direction.
    Descent {
        weight_decay: OrderedFloat<f64>,
    },
}

/// A weight's master, then its moments. Those that the optimizer lacks are passed through.
pub type WeightState<N> = [N; 1 + Optimizer::MAX_MOMENTS];

/// What a step is for all weights alike.
#[derive(Clone, Copy)]
pub struct Coefficients<N> {
    pub rate: N,
    /// 1 for the weights that decay, and 0 for the others.
    pub decays: N,
    /// `1 - beta^step` for each moment.
    pub bias_corrections: [N; Optimizer::MAX_MOMENTS],
}

impl Optimizer {
    pub const MAX_MOMENTS: usize = 2;

    pub const fn name(self) -> &'static str {
        match self {
            Self::Sgd => "sgd",
            Self::AdamW { .. } => "adamw",
            Self::Momentum { .. } => "momentum",
            Self::Descent { .. } => "descent",
        }
    }

    /// The names of the running averages that it keeps for each weight.
    pub const fn moments(self) -> &'static [&'static str] {
        match self {
            Self::Sgd | Self::Descent { .. } => &[],
            Self::Momentum { .. } => &["momentum"],
            Self::AdamW { .. } => &["mean", "variance"],
        }
    }

    /// Whether the gradient is still to be clipped and freed of the loss scale.
    pub const fn scales_gradient(self) -> bool {
        !matches!(self, Self::Descent { .. })
    }

    /// The share that a step keeps of each moment that has a bias correction.
    pub fn betas(self) -> [f64; Self::MAX_MOMENTS] {
        match self {
            Self::Sgd | Self::Momentum { .. } | Self::Descent { .. } => [0.0; Self::MAX_MOMENTS],
            Self::AdamW { betas, .. } => betas.map(f64::from),
        }
    }

    /// In f32 the subtraction would lose most digits in the first steps.
    pub fn bias_corrections(self, step: u64) -> [f64; Self::MAX_MOMENTS] {
        self.betas().map(|beta| 1.0 - libm::pow(beta, step as f64))
    }

    pub fn has_weight_decay(self) -> bool {
        matches!(self, Self::AdamW { weight_decay, .. } | Self::Descent { weight_decay } if weight_decay.0 > 0.0)
    }

    /// Always inlined, so that it is compiled for the instructions of a SIMD caller.
    #[inline(always)]
    pub fn step<N: Number>(
        self,
        [weight, mean, variance]: WeightState<N>,
        g: N,
        step: Coefficients<N>,
    ) -> WeightState<N> {
        let Coefficients { rate, decays, bias_corrections: [first, second] } = step;
        match self {
            Self::Sgd => [weight - rate * g, mean, variance],
            Self::AdamW { betas: [OrderedFloat(beta1), OrderedFloat(beta2)], eps, weight_decay } => {
                let mean = mean.mul_add(g.constant(beta1), g * g.constant(1.0 - beta1));
                let variance = variance.mul_add(g.constant(beta2), g * g.constant(1.0 - beta2) * g);
                let direction = mean / variance.sqrt().mul_add(g.constant(1.0) / second.sqrt(), g.constant(eps.0));
                let decay = rate * g.constant(weight_decay.0) * decays;
                [weight - direction.mul_add(rate / first, weight * decay), mean, variance]
            }
            Self::Momentum { beta: OrderedFloat(beta), nesterov } => {
                let towards_gradient = |mean: N| mean.mul_add(g.constant(beta), g * g.constant(1.0 - beta));
                let mean = towards_gradient(mean);
                [if nesterov { towards_gradient(mean) } else { mean }, mean, variance]
            }
            Self::Descent { weight_decay } => {
                [weight - rate * weight.mul_add(g.constant(weight_decay.0) * decays, g), mean, variance]
            }
        }
    }

    /// From the state, the gradient and the coefficients, each in the order of its fields, to the new state.
    pub fn formula(self) -> Formula {
        Formula::new(self.name(), |[weight, mean, variance, gradient, rate, decays, first, second]| {
            self.step(
                [weight, mean, variance],
                gradient,
                Coefficients { rate, decays, bias_corrections: [first, second] },
            )
        })
    }
}

impl fmt::Display for Optimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sgd => f.write_str(self.name()),
            Self::AdamW { betas: [first, second], eps, weight_decay } => {
                write!(f, "adamw<betas {first} {second}, eps {:e}, decay {weight_decay}>", eps.0)
            }
            Self::Momentum { beta, nesterov } => {
                write!(f, "momentum<{beta}{}>", if *nesterov { ", nesterov" } else { "" })
            }
            Self::Descent { weight_decay } => write!(f, "descent<decay {weight_decay}>"),
        }
    }
}

impl Number for Expr<'_> {
    fn constant(self, number: f64) -> Self {
        Expr::constant(self, number)
    }

    fn sqrt(self) -> Self {
        Expr::sqrt(self)
    }

    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }
}
