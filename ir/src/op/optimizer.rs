//! Ops over a whole flat group, or a rank's shard of one.

use super::typing::{SCALAR, exactly, expect, float, require};
use super::{Definition, Effect, Sum, Typing, settings, text};
use crate::formula::optimizer::Optimizer;
use crate::{DType, Type};

settings! {
    /// `() -> 0`.
    pub struct Zero(pub Type);

    /// `(sum, x) -> sum + Σ x²`, for f32 `x`.
    pub struct SquareSum;

    /// One optimizer step, in place, on the gradient times `Scalars::gradient_scale`:
    ///
    /// `(masters, gradient, [moments]) -> (masters, 0, [moments], [working copy])`.
    pub struct Update {
        pub optimizer: Optimizer,
        /// The group's elements before this one decay. Element `i` of a shard is `Scalars::shard · len + i`.
        pub decay_end: usize,
        /// Also writes the new masters in this type.
        pub working: Option<DType>,
    }
}

text! {
    Zero: |_| "zero";
    SquareSum: |_| "square_sum";
    Update: |op| match op.decay_end {
        0 => op.optimizer.to_string(),
        end => format!("{}[decays before {end}]", op.optimizer),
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
        2 + self.optimizer.moments().len()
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
