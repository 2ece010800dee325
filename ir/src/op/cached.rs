//! The mixers of tokens as decoding runs them: a cache stands for the tokens of the earlier passes.

use super::typing::{expect, require, table};
use super::{Attention, Convolve, Definition, Effect, LinearAttention, Op, Scan, Typing, settings, text};
use crate::{DType, Extent, Type};

settings! {
    /// `(cache, the plain op's operands) -> (its first result, cache)`.
    ///
    /// A pass takes one record on from where the last pass left it, so its positions count up by one. A record that
    /// starts at position 0 reads nothing that the cache held before.
    pub enum Cached {
        /// Row `p` of the cache holds the keys, then the values, of position `p`. There is no dropout.
        Attention(Attention),
        /// Row `lag` holds `x` as it was `lag` tokens before the last one, or zeros from before the record's start.
        Convolve(Convolve),
        /// Row `n` holds each channel's f32 state `n`.
        Scan,
        /// The f32 states of the heads, side by side.
        LinearAttention(LinearAttention),
    }
}

text! {
    Cached: |op| format!("cached_{}", op.plain());
}

impl Cached {
    /// The cached form of an op, if it mixes tokens.
    pub const fn of(op: &Op) -> Option<Self> {
        match *op {
            Op::Attention(op) => Some(Self::Attention(op)),
            Op::Convolve(op) => Some(Self::Convolve(op)),
            Op::Scan(_) => Some(Self::Scan),
            Op::LinearAttention(op) => Some(Self::LinearAttention(op)),
            _ => None,
        }
    }

    pub fn plain(self) -> Op {
        match self {
            Self::Attention(op) => op.into(),
            Self::Convolve(op) => op.into(),
            Self::Scan => Scan.into(),
            Self::LinearAttention(op) => op.into(),
        }
    }

    /// Whether the cache has a row for each position.
    pub const fn grows(self) -> bool {
        matches!(self, Self::Attention(_))
    }

    /// The cache for a record of up to `room` tokens, given operands that the plain op accepts.
    pub const fn cache(self, operands: &[Type], room: usize) -> Type {
        let x = operands[0];
        match self {
            Self::Attention(_) => Type::matrix(x.dtype, room, operands[1].cols.saturating_mul(2)),
            Self::Convolve(_) => Type::matrix(x.dtype, operands[2].cols, x.cols),
            Self::Scan => Type::matrix(DType::F32, operands[2].cols, x.cols),
            Self::LinearAttention(op) => Type::matrix(DType::F32, op.key_size, operands[2].cols),
        }
    }
}

impl Definition for Cached {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let (&cache, operands) = inputs.split_first().ok_or("has too few operands")?;
        require(!matches!(self, Self::Attention(Attention { dropout: Some(_), .. })), "decoding has no dropout")?;
        let result = self.plain().infer(operands)?[0];
        expect("the cache", cache, self.cache(operands, table("the cache", cache)?))?;
        Ok(vec![result, cache])
    }

    fn effect(&self, output: usize) -> Effect {
        if output == 1 { Effect::Cache(0) } else { Effect::Write }
    }

    fn flops(&self, inputs: &[Type], extent: Extent) -> f64 {
        self.plain().flops(&inputs[1..], extent)
    }
}
