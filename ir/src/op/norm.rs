//! RMS and layer normalization. The gradients take the statistics afresh from `x`, which they read anyway.
//!
//! Each run of channels as long as the weight is normalized by itself: a whole row, or one head of it.

use super::typing::{exactly, expect, float, require, with_optional};
use super::{Accumulate, Definition, Effect, Position, Sum, Tape, Typing, settings, text};
use crate::{DType, Real, Type};

settings! {
    /// `(x, weight, [bias]) -> weight · c / √(mean(c²) + eps) + bias`, where `c` is `x`, less its mean if `centered`.
    pub struct Norm {
        pub eps: Real,
        /// Makes it a layer norm, which has a bias and takes whole rows only.
        pub centered: bool,
        /// The factor is `1 + weight`, summed in f32, since 16 bits would lose most of a small weight.
        pub plus_one: bool,
    }

    /// `(dy, x, weight, [addend]) -> dx + addend`.
    pub struct NormGrad {
        pub norm: Norm,
        pub addend: bool,
    }

    /// `(sum, dy, x) -> sum + dweight`.
    pub struct NormWeightGrad(pub Norm);
}

text! {
    Norm: |op| format!("{}<{:e}{}>", op.name(), op.eps.0, if op.plus_one { ", 1 + weight" } else { "" });
    NormGrad: |op| format!("{}_grad{}", op.norm.name(), if op.addend { "_add" } else { "" });
    NormWeightGrad: |op| format!("{}_weight_grad", op.0.name());
}

impl Norm {
    pub fn rms(eps: f32) -> Self {
        Self { eps: eps.into(), centered: false, plus_one: false }
    }

    /// What is added to each element of the weight.
    pub const fn offset(self) -> f32 {
        if self.plus_one { 1.0 } else { 0.0 }
    }

    const fn name(self) -> &'static str {
        if self.centered { "layer_norm" } else { "rms_norm" }
    }

    /// Checks that `vector`, of `dtype`, has an element for each channel of a run.
    fn check(self, x: Type, role: &str, vector: Type, dtype: DType) -> Result<(), String> {
        let run = if self.centered { x.cols } else { vector.cols };
        require(run > 0 && float("the operand", x)?.cols.is_multiple_of(run), "a row is not a whole number of runs")?;
        expect(role, vector, Type::vector(dtype, run))
    }
}

impl Definition for Norm {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let ([x, weight], bias) = with_optional(inputs, self.centered)?;
        self.check(x, "the weight", weight, x.dtype)?;
        expect("the bias", bias.unwrap_or(weight), weight)?;
        Ok(vec![x])
    }

    fn is_tokenwise(&self, _inputs: &[Type]) -> bool {
        true
    }

    fn takes_view(&self, _at: Position) -> bool {
        true
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        let (dy, inputs) = (tape.grad_output(), tape.inputs());
        tape.derive(0, NormGrad { norm: *self, addend: false }, &[dy, inputs[0], inputs[1]]);
        tape.accumulate(1, NormWeightGrad(*self), &[dy, inputs[0]]);
        if self.centered {
            tape.accumulate(2, Accumulate, &[dy]);
        }
        Some(())
    }
}

impl Definition for NormGrad {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let ([dy, x, weight], addend) = with_optional(inputs, self.addend)?;
        self.norm.check(x, "the weight", weight, x.dtype)?;
        expect("dy", dy, x)?;
        expect("the addend", addend.unwrap_or(x), x)?;
        Ok(vec![x])
    }

    fn is_tokenwise(&self, _inputs: &[Type]) -> bool {
        true
    }

    fn takes_view(&self, _at: Position) -> bool {
        true
    }
}

impl Definition for NormWeightGrad {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [sum, dy, x] = exactly(inputs)?;
        self.0.check(x, "the gradient sum", sum, DType::F32)?;
        expect("dy", dy, x)?;
        Ok(vec![sum])
    }

    fn is_tokenwise(&self, _inputs: &[Type]) -> bool {
        true
    }

    fn effect(&self, _output: usize) -> Effect {
        Effect::Add(0, Sum::Gradient)
    }
}
