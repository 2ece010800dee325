//! Ops over a whole flat group, or a rank's shard of one.

use super::typing::{exactly, expect, float, require};
use super::{Definition, Effect, Sum, Typing, settings, text};
use crate::formula::optimizer::Optimizer;
use crate::{DType, Extent, Type};

settings! {
    /// `() -> 0`.
    pub struct Zero(pub Type);

    /// `(sum, x) -> sum + Σ x²`, for f32 `x`. The sum is taken in f64 and held as an f32 and the rest, so that how the
    /// gradients are cut into groups does not show in the first.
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
        pub moments: MomentFormat,
    }

    /// How an optimizer's running averages are stored.
    #[derive(Default)]
    pub enum MomentFormat {
        #[default]
        F32,
        /// AdamW's, in blocks of a byte for each weight and then an f32 scale. A byte times the scale is the square root
        /// of the mean, with its sign, or the fourth root of the variance.
        EightBit,
    }
}

text! {
    Zero: |_| "zero";
    SquareSum: |_| "square_sum";
    Update: |op| {
        let bits = if op.moments == MomentFormat::EightBit { "[8-bit]" } else { "" };
        match op.decay_end {
            0 => format!("{}{bits}", op.optimizer),
            end => format!("{}{bits}[decays before {end}]", op.optimizer),
        }
    };
}

impl Definition for Zero {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [] = exactly(inputs)?;
        Ok(vec![float("the result", self.0)?])
    }

    fn is_tokenwise(&self, _inputs: &[Type]) -> bool {
        true
    }

    fn effect(&self, _output: usize) -> Effect {
        Effect::Clear
    }
}

impl Definition for SquareSum {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [sum, x] = exactly(inputs)?;
        expect("the sum", sum, Type::vector(DType::F32, 2))?;
        expect("the operand", x, Type::vector(DType::F32, x.cols))?;
        Ok(vec![sum])
    }

    fn effect(&self, _output: usize) -> Effect {
        Effect::Add(0, Sum::SquaredNorm)
    }
}

impl MomentFormat {
    /// Parameters and shards start on multiples of this, so a block holds the same weights under any sharding.
    pub const BLOCK: usize = crate::ALIGNMENT;
    pub const BLOCK_BYTES: usize = Self::BLOCK + size_of::<f32>();

    /// Of one moment of so many weights.
    pub const fn ty(self, weights: usize) -> Type {
        match self {
            Self::F32 => Type::vector(DType::F32, weights),
            Self::EightBit => Type::vector(DType::U8, weights.div_ceil(Self::BLOCK).saturating_mul(Self::BLOCK_BYTES)),
        }
    }

    pub const fn bytes(self, weights: usize) -> usize {
        self.ty(weights).bytes(Extent { tokens: 0, scored: 0 })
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
        inputs[..2].iter().try_for_each(|input| expect("the optimizer's state", *input, state))?;
        inputs[2..].iter().try_for_each(|input| expect("a moment", *input, self.moments.ty(state.cols)))?;
        let has_blocks =
            state.cols.is_multiple_of(MomentFormat::BLOCK) && matches!(self.optimizer, Optimizer::AdamW { .. });
        require(self.moments == MomentFormat::F32 || has_blocks, "only whole blocks of AdamW's moments take 8 bits")?;
        let working = self.working.map(|dtype| float("the working copy", state.with_dtype(dtype))).transpose()?;
        Ok(inputs.iter().copied().chain(working).collect())
    }

    fn takes_from_host(&self, _input: usize) -> bool {
        true
    }

    fn effect(&self, output: usize) -> Effect {
        if output < self.states() { Effect::Optimize(output) } else { Effect::Write }
    }
}
