//! Ops that treat each element by itself.

use super::typing::{exactly, expect, float, require};
use super::{Definition, Tape, Typing, settings, text};
use crate::{DType, Real, Type};

settings! {
    pub enum Activation {
        /// `x · σ(x)`.
        Silu,
        Relu,
        /// `x · Φ(x)`, with the normal distribution's `Φ`.
        Gelu,
        /// `x · (1 + tanh(√(2/π) · (x + 0.044715 · x³))) / 2`.
        GeluTanh,
    }

    /// All operands and results have one type.
    pub enum Pointwise {
        /// `(a, b) -> a + b`.
        Add,
        /// `(a, b) -> a · b`.
        Mul,
        /// `(x) -> factor · x`.
        Scale(Real),
        /// `(x) -> f(x)`.
        Activate(Activation),
        /// `(dy, x) -> dy · f'(x)`.
        ActivateGrad(Activation),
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
    Activation: |function| match function {
        Activation::Silu => "silu",
        Activation::Relu => "relu",
        Activation::Gelu => "gelu",
        Activation::GeluTanh => "gelu_tanh",
    };
    Pointwise: |op| match op {
        Pointwise::Add => "add".to_owned(),
        Pointwise::Mul => "mul".to_owned(),
        Pointwise::Scale(factor) => format!("scale<{factor}>"),
        Pointwise::Activate(function) => function.to_string(),
        Pointwise::ActivateGrad(function) => format!("{function}_grad"),
        Pointwise::SwiGlu => "swiglu".to_owned(),
        Pointwise::SwiGluGrad => "swiglu_grad".to_owned(),
    };
    AddBias: |_| "add_bias";
    BiasGrad: |_| "bias_grad";
}

impl Activation {
    pub const ALL: [Self; 4] = [Self::Silu, Self::Relu, Self::Gelu, Self::GeluTanh];
    /// `GeluTanh` is `x · σ(a · x + b · x³)` with these `a` and `b`.
    pub const GELU_TANH: [f32; 2] = [1.595_769_2, 0.071_354_814];
}

impl Definition for Pointwise {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let (operands, results) = match self {
            Self::Scale(_) | Self::Activate(_) => (1, 1),
            Self::Add | Self::Mul | Self::ActivateGrad(_) | Self::SwiGlu => (2, 1),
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
            // Its result, which the next layer's gradient keeps anyway, is positive just where its operand is.
            Self::Activate(Activation::Relu) => {
                tape.derive(0, Self::ActivateGrad(Activation::Relu), &[dy, tape.output()])
            }
            Self::Activate(function) => tape.derive(0, Self::ActivateGrad(*function), &[dy, x[0]]),
            Self::ActivateGrad(_) | Self::SwiGlu | Self::SwiGluGrad => return None,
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
