//! The ops. Each one's typing, gradient and cost sit together in a [`Definition`].
//!
//! An op computes in f32 whatever its operands' types, and rounds once, as it stores.

mod attention;
mod cached;
mod columns;
mod convert;
mod dropout;
mod effect;
mod experts;
mod head;
mod linear_attention;
mod lora;
mod mamba;
mod map;
mod matmul;
mod norm;
mod optimizer;
mod ranking;
mod rows;
mod sample;
mod typing;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use attention::*;
pub use cached::*;
pub use columns::*;
pub use convert::*;
pub use dropout::*;
pub use effect::*;
pub use experts::*;
pub use head::*;
pub use linear_attention::*;
pub use lora::*;
pub use mamba::*;
pub use map::*;
pub use matmul::*;
pub use norm::*;
pub use optimizer::*;
pub use ranking::*;
pub use rows::*;
pub use sample::Sample;

use crate::plan::Device;
use crate::value::Value;
use crate::{Extent, Rows, Type};

/// The output types, or why the operands do not fit.
pub type Typing = Result<Vec<Type>, String>;

/// An op's operand or result, by its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    Input(usize),
    Output(usize),
}

/// All that the compiler and the verifier know of an op. `Display` gives its text form.
pub trait Definition: fmt::Display {
    fn infer(&self, inputs: &[Type]) -> Typing;

    fn effect(&self, _output: usize) -> Effect {
        Effect::Write
    }

    /// Whether a float input stays f32 in every precision.
    fn keeps_f32(&self, _input: usize) -> bool {
        false
    }

    /// Whether only a GPU has a kernel for it.
    fn is_for_gpus(&self) -> bool {
        false
    }

    /// Whether a GPU's kernel takes some columns of a wider matrix there, if that is a float with a row for each token.
    fn takes_view(&self, _at: Position) -> bool {
        false
    }

    /// Whether an input may lie in the host's arena, where a GPU's kernel reaches it over the bus: the op looks up
    /// rows in it, or sweeps it once.
    fn takes_from_host(&self, _input: usize) -> bool {
        false
    }

    /// Whether it treats each token by itself, so that it can run on one tile of them after another.
    fn is_tokenwise(&self, _inputs: &[Type]) -> bool {
        false
    }

    /// Whether each element is read before the results at its place are written, so that one may take an operand's bytes.
    fn is_elementwise(&self) -> bool {
        false
    }

    /// Arithmetic in matrix products. An op with none is priced by the bytes that it moves.
    fn flops(&self, _inputs: &[Type], _extent: Extent) -> f64 {
        0.0
    }

    /// Scratch bytes that the op needs while it runs. An increase needs a new format version.
    fn workspace(&self, _inputs: &[Type], _capacity: Extent) -> usize {
        0
    }

    fn gpu_workspace(&self, inputs: &[Type], capacity: Extent) -> usize {
        self.workspace(inputs, capacity)
    }

    /// Emits the gradients of the inputs. `None` for the ops that only arise in or after differentiation.
    fn gradient(&self, _tape: &mut dyn Tape) -> Option<()> {
        None
    }
}

impl dyn Definition + '_ {
    /// The input that `output` replaces in place.
    pub fn overwrites(&self, output: usize) -> Option<usize> {
        self.effect(output).overwrites()
    }

    pub fn workspace_on(&self, device: &Device, inputs: &[Type], capacity: Extent) -> usize {
        match device {
            Device::Cpu => self.workspace(inputs, capacity),
            Device::Cuda { .. } => self.gpu_workspace(inputs, capacity),
        }
    }

    /// Whether a loop over tiles gives what the op gives at once: each result has a row for each token, or is a sum.
    pub fn runs_in_tiles(&self, inputs: &[Type], results: &[Type]) -> bool {
        let rows = || inputs.iter().chain(results).map(|ty| ty.rows);
        let is_sum = |output| matches!(self.effect(output), Effect::Add(..));
        rows().all(|rows| matches!(rows, Rows::Tokens | Rows::Fixed(_)))
            && rows().any(|rows| rows == Rows::Tokens)
            && results.iter().enumerate().all(|(output, ty)| ty.rows == Rows::Tokens || is_sum(output))
            && self.is_tokenwise(inputs)
    }
}

/// What differentiation shows an op of its place in the graph. A float input that wants a gradient must be given one,
/// by `send` or `set_sum`, or be detached.
pub trait Tape {
    fn inputs(&self) -> Vec<Value>;
    fn output(&self) -> Value;
    /// The gradient of the op's first output.
    fn grad_output(&self) -> Value;
    /// The gradient of any output: zeros if nothing depends on it, and one row if only the sum of its rows is used.
    fn grad_of_output(&mut self, output: usize) -> Value;
    fn emit(&mut self, op: Op, inputs: &[Value]) -> Value;
    /// Whether an input is a trainable parameter, or depends on one.
    fn wants(&self, input: usize) -> bool;
    fn send(&mut self, input: usize, gradient: Value);
    /// Says that the results have no derivative by this input.
    fn detach(&mut self, input: usize);
    /// An f32 sum to add an input's gradient to, if one is wanted: a parameter's running sum, or else zeros.
    fn sum(&mut self, input: usize) -> Option<Value>;
    fn set_sum(&mut self, input: usize, sum: Value);
}

impl dyn Tape + '_ {
    /// Sends `op(operands)` as the gradient of `input`, if one is wanted.
    fn derive(&mut self, input: usize, op: impl Into<Op>, operands: &[Value]) {
        if self.wants(input) {
            let gradient = self.emit(op.into(), operands);
            self.send(input, gradient);
        }
    }

    /// Replaces an input's gradient sum by `op(sum, operands)`, if a gradient is wanted.
    pub fn accumulate(&mut self, input: usize, op: impl Into<Op>, operands: &[Value]) {
        if let Some(sum) = self.sum(input) {
            let sum = self.emit(op.into(), &[&[sum], operands].concat());
            self.set_sum(input, sum);
        }
    }
}

macro_rules! ops {
    ($($name:ident),* $(,)?) => {
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum Op {
            $($name($name)),*
        }

        impl std::ops::Deref for Op {
            type Target = dyn Definition;

            fn deref(&self) -> &Self::Target {
                match self {
                    $(Self::$name(op) => op),*
                }
            }
        }

        $(impl From<$name> for Op {
            fn from(op: $name) -> Self {
                Self::$name(op)
            }
        })*
    };
}

ops! {
    Cast, Dequantize,
    Embed, EmbedGrad, SelectRows, SelectRowsGrad,
    MatMul, Assemble, AdapterGrad, Map, Accumulate, Dropout,
    Norm, NormGrad, NormWeightGrad, Split, Join,
    Rope, Attention, AttentionGrad, AttentionRopeGrad,
    RouterTopK, RouterTopKGrad, SortRoutes, Dispatch, Combine, CombineWeightGrad, RoutedKeys, RouterStats, BalanceLoss,
    Convolve, ConvolveGrad, Scan, ScanGrad, LinearAttention, LinearAttentionGrad,
    Cached, Sample,
    HeadLogProbs, LogitMargins, HeadGrad, HeadLoss, SftLoss, SftLossGrad,
    RankLoss, RankLossGrad,
    Zero, SquareSum, Update,
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

fn cap_text(cap: Option<crate::Real>) -> String {
    cap.map(|cap| format!(", cap {cap}")).unwrap_or_default()
}

/// Declares an op's settings with the traits that e-graphs and plan files need.
macro_rules! settings {
    ($($item:item)*) => {
        $(
            #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
            $item
        )*
    };
}

/// Gives an op its text form.
macro_rules! text {
    ($($name:ty: |$op:pat_param| $text:expr;)*) => {
        $(impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let $op = self;
                f.write_str(&$text)
            }
        })*
    };
}

use {settings, text};
