//! RMS normalization. The gradients take each row's statistic afresh from `x`, which they read anyway.

use super::typing::{exactly, expect, float, with_optional};
use super::{Definition, Tape, Typing, settings, text};
use crate::{DType, Real, Type};

settings! {
    /// `(x, weight) -> weight · x / √(mean(x²) + eps)`.
    pub struct RmsNorm {
        pub eps: Real,
    }

    /// `(dy, x, weight, [addend]) -> dx + addend`.
    pub struct RmsNormGrad {
        pub eps: Real,
        pub addend: bool,
    }

    /// `(sum, dy, x) -> sum + dweight`.
    pub struct RmsNormWeightGrad {
        pub eps: Real,
    }
}

text! {
    RmsNorm: |op| format!("rms_norm<{:e}>", op.eps.0);
    RmsNormGrad: |op| if op.addend { "rms_norm_grad_add" } else { "rms_norm_grad" };
    RmsNormWeightGrad: |_| "rms_norm_weight_grad";
}

impl Definition for RmsNorm {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [x, weight] = exactly(inputs)?;
        expect("the weight", weight, Type::vector(x.dtype, x.cols))?;
        Ok(vec![float("the operand", x)?])
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        let (dy, inputs, eps) = (tape.upstream(), tape.inputs(), self.eps);
        tape.derive(0, RmsNormGrad { eps, addend: false }, &[dy, inputs[0], inputs[1]]);
        tape.accumulate(1, RmsNormWeightGrad { eps }, &[dy, inputs[0]]);
        Some(())
    }
}

impl Definition for RmsNormGrad {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let ([dy, x, weight], addend) = with_optional(inputs, self.addend)?;
        expect("dy", dy, x)?;
        expect("the addend", addend.unwrap_or(x), x)?;
        RmsNorm { eps: self.eps }.infer(&[x, weight])
    }
}

impl Definition for RmsNormWeightGrad {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [sum, dy, x] = exactly(inputs)?;
        expect("dy", dy, float("the operand", x)?)?;
        expect("the gradient sum", sum, Type::vector(DType::F32, x.cols))?;
        Ok(vec![sum])
    }

    fn overwrites(&self, _output: usize) -> Option<usize> {
        Some(0)
    }
}
