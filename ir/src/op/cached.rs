//! The mixers of tokens as decoding runs them: a cache stands for the tokens of the earlier passes.

use super::typing::{expect, require, table};
use super::{Attention, Convolve, Definition, Effect, LinearAttention, Op, Scan, Typing, settings, text};
use crate::port::Port;
use crate::{DType, Extent, Type};

settings! {
    /// `(cache, places, the plain op's operands) -> (its first result, cache)`.
    ///
    /// A pass takes each of several sequences on from where an earlier pass left it. A sequence's tokens are neighbours,
    /// and their positions count up by one. One that starts at position 0 reads nothing that the cache held before.
    ///
    /// For attention, a token's place is the row of the cache that takes its keys and then its values. Its sequence and
    /// its gap lie in the cache as a record's do in a pass. For the others it is its sequence's *slot*: which of the
    /// cache's equal runs of rows holds its state.
    pub enum Cached {
        /// There is no dropout.
        Attention(Attention),
        /// Row `lag` holds `x` as it was `lag` tokens before the last one, or zeros from before the sequence's start.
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

    /// Whether the cache has a row for each token.
    pub const fn grows(self) -> bool {
        matches!(self, Self::Attention(_))
    }

    /// The port that has the tokens' places.
    pub const fn places(self) -> Port {
        if self.grows() { Port::CacheRows } else { Port::Slots }
    }

    /// The cache for this many places, given operands that the plain op accepts.
    pub const fn cache(self, operands: &[Type], places: usize) -> Type {
        let x = operands[0];
        let (dtype, rows, cols) = match self {
            Self::Attention(_) => (x.dtype, 1, operands[1].cols.saturating_mul(2)),
            Self::Convolve(_) => (x.dtype, operands[2].cols, x.cols),
            Self::Scan => (DType::F32, operands[2].cols, x.cols),
            Self::LinearAttention(op) => (DType::F32, op.key_size, operands[2].cols),
        };
        Type::matrix(dtype, rows.saturating_mul(places), cols)
    }

    /// The places in the cache, given all the operands of this op, which it accepts.
    pub fn room(self, inputs: &[Type]) -> usize {
        let rows = |ty: Type| Extent::default().rows(ty.rows);
        rows(inputs[0]) / rows(self.cache(&inputs[2..], 1)).max(1)
    }
}

impl Definition for Cached {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let (&[cache, places], operands) = inputs.split_first_chunk().ok_or("has too few operands")?;
        require(!matches!(self, Self::Attention(Attention { dropout: Some(_), .. })), "decoding has no dropout")?;
        let result = self.plain().infer(operands)?[0];
        table("the cache", cache)?;
        expect("the cache", cache, self.cache(operands, self.room(inputs)))?;
        expect("the places", places, self.places().ty(0))?;
        Ok(vec![result, cache])
    }

    fn effect(&self, output: usize) -> Effect {
        if output == 1 { Effect::Cache(0) } else { Effect::Write }
    }

    fn flops(&self, inputs: &[Type], extent: Extent) -> f64 {
        self.plain().flops(&inputs[2..], extent)
    }
}
