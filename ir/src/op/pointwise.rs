//! Ops that treat each element by itself.

use super::typing::{exactly, expect, float, require};
use super::{Definition, Tape, Typing, settings, text};
use crate::{DType, Real, Type};

settings! {
    /// All operands and results have one type.
    pub enum Pointwise {
        /// `(a, b) -> a + b`.
        Add,
        /// `(a, b) -> a · b`.
        Mul,
        /// `(x) -> factor · x`.
        Scale(Real),
        /// `(x) -> x · σ(x)`.
        Silu,
        /// `(dy, x) -> dy · silu'(x)`.
        SiluGrad,
        /// `(gate, up) -> silu(gate) · up`.
        SwiGlu,
        /// `(dy, gate, up) -> (dgate, dup)`.
        SwiGluGrad,
    }

    /// `(x, bias) -> x + bias` in every row.
    pub struct AddBias;

    /// `(sum, dy) -> sum + Σ rows of dy`.
    pub struct BiasGrad;
}

text! {
    Pointwise: |op| match op {
        Pointwise::Add => "add".to_owned(),
        Pointwise::Mul => "mul".to_owned(),
        Pointwise::Scale(factor) => format!("scale<{factor}>"),
        Pointwise::Silu => "silu".to_owned(),
        Pointwise::SiluGrad => "silu_grad".to_owned(),
        Pointwise::SwiGlu => "swiglu".to_owned(),
        Pointwise::SwiGluGrad => "swiglu_grad".to_owned(),
    };
    AddBias: |_| "add_bias";
    BiasGrad: |_| "bias_grad";
}

impl Definition for Pointwise {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let (operands, results) = match self {
            Self::Scale(_) | Self::Silu => (1, 1),
            Self::Add | Self::Mul | Self::SiluGrad | Self::SwiGlu => (2, 1),
            Self::SwiGluGrad => (3, 2),
        };
        require(inputs.len() == operands, "has the wrong number of operands")?;
        let ty = float("the first operand", inputs[0])?;
        inputs.iter().try_for_each(|input| expect("an operand", *input, ty))?;
        Ok(vec![ty; results])
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        let (dy, x) = (tape.upstream(), tape.inputs());
        match self {
            Self::Add => (0..2).for_each(|input| tape.send(input, dy)),
            Self::Mul => (0..2).for_each(|input| tape.derive(input, Self::Mul, &[dy, x[1 - input]])),
            Self::Scale(_) => tape.derive(0, *self, &[dy]),
            Self::Silu => tape.derive(0, Self::SiluGrad, &[dy, x[0]]),
            Self::SiluGrad | Self::SwiGlu | Self::SwiGluGrad => return None,
        }
        Some(())
    }
}

impl Definition for AddBias {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [x, bias] = exactly(inputs)?;
        expect("the bias", bias, Type::vector(x.dtype, x.cols))?;
        Ok(vec![float("the operand", x)?])
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        tape.send(0, tape.upstream());
        tape.accumulate(1, BiasGrad, &[tape.upstream()]);
        Some(())
    }
}

impl Definition for BiasGrad {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [sum, dy] = exactly(inputs)?;
        expect("the gradient sum", sum, Type::vector(DType::F32, float("dy", dy)?.cols))?;
        Ok(vec![sum])
    }

    fn overwrites(&self, _output: usize) -> Option<usize> {
        Some(0)
    }
}
