//! Ops over a whole flat group, or a rank's shard of one.

use ordered_float::OrderedFloat;

use super::typing::{SCALAR, exactly, expect, float, require};
use super::{Definition, Effect, Sum, Typing, settings, text};
use crate::{DType, Type};

settings! {
    /// `() -> 0`.
    pub struct Zero(pub Type);

    /// `(sum, x) -> sum + Σ x²`, for f32 `x`.
    pub struct SquareSum;

    /// As in PyTorch: decoupled decay, and `eps` outside the bias-corrected root.
    pub struct AdamW {
        pub beta1: OrderedFloat<f64>,
        pub beta2: OrderedFloat<f64>,
        pub eps: OrderedFloat<f64>,
        pub weight_decay: OrderedFloat<f64>,
        /// The group's elements before this one decay. Element `i` of a shard is `Scalars::shard · len + i`.
        pub decay_end: usize,
    }

    /// One optimizer step, in place, on the gradient times `Scalars::gradient_scale`:
    ///
    /// `(masters, gradient, [first moment, second moment]) -> (masters, 0, [moments], [working copy])`.
    pub struct Update {
        /// Plain SGD if `None`.
        pub adamw: Option<AdamW>,
        /// Also writes the new masters in this type.
        pub working: Option<DType>,
    }
}

text! {
    Zero: |_| "zero";
    SquareSum: |_| "square_sum";
    Update: |op| match op.adamw {
        Some(AdamW { beta1, beta2, eps, weight_decay, decay_end }) => {
            format!("adamw<betas {beta1} {beta2}, eps {:e}, decay {weight_decay} before {decay_end}>", eps.0)
        }
        None => "sgd".to_owned(),
    };
}

impl Definition for Zero {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [] = exactly(inputs)?;
        Ok(vec![float("the result", self.0)?])
    }

    fn effect(&self, _output: usize) -> Effect {
        Effect::Clear
    }
}

impl Definition for SquareSum {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [sum, x] = exactly(inputs)?;
        expect("the sum", sum, SCALAR)?;
        expect("the operand", x, Type::vector(DType::F32, x.cols))?;
        Ok(vec![sum])
    }

    fn effect(&self, _output: usize) -> Effect {
        Effect::Add(0, Sum::SquaredNorm)
    }
}

impl Update {
    /// The operands, each of which is also a result.
    pub const fn states(&self) -> usize {
        if self.adamw.is_some() { 4 } else { 2 }
    }
}

impl Definition for Update {
    fn infer(&self, inputs: &[Type]) -> Typing {
        require(inputs.len() == self.states(), "has the wrong number of operands")?;
        let state = Type::vector(DType::F32, inputs[0].cols);
        inputs.iter().try_for_each(|input| expect("the optimizer's state", *input, state))?;
        let working = self.working.map(|dtype| float("the working copy", state.with_dtype(dtype))).transpose()?;
        Ok(inputs.iter().copied().chain(working).collect())
    }

    fn effect(&self, output: usize) -> Effect {
        if output < self.states() { Effect::Optimize(output) } else { Effect::Write }
    }
}
