//! Tensor types. Every tensor is a dense, row-major matrix.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Every buffer, temporary and parameter starts on a multiple of this many bytes.
pub const ALIGNMENT: usize = 64;

/// An `f32` that ops can compare and hash.
pub type Real = ordered_float::OrderedFloat<f32>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum DType {
    F32,
    Bf16,
    F16,
    /// Token ids, positions and keys, as `u32`. No op produces or casts one.
    Index,
    /// The tables that route tokens to experts, and sampled tokens, as `u32`. No op casts one.
    Route,
    /// Quantization codes, which only decoding reads.
    U8,
}

impl DType {
    pub const fn size(self) -> usize {
        match self {
            Self::F32 | Self::Index | Self::Route => 4,
            Self::Bf16 | Self::F16 => 2,
            Self::U8 => 1,
        }
    }

    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::Bf16 | Self::F16)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::Index => "index",
            Self::Route => "route",
            Self::U8 => "u8",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Rows {
    /// A row for each token of the pass.
    Tokens,
    /// A row for each token whose successor is scored.
    Scored,
    /// This many rows for each token, sorted by the expert that takes them.
    Routed(usize),
    Fixed(usize),
}

/// Values for the symbolic row counts: a body's capacity, or the length of one pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub tokens: usize,
    pub scored: usize,
}

impl Extent {
    pub const fn rows(self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.tokens,
            Rows::Scored => self.scored,
            Rows::Routed(k) => self.tokens.saturating_mul(k),
            Rows::Fixed(count) => count,
        }
    }

    pub const fn holds(self, other: Self) -> bool {
        other.tokens <= self.tokens && other.scored <= self.scored
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Type {
    pub dtype: DType,
    pub rows: Rows,
    pub cols: usize,
}

impl Type {
    pub const fn new(dtype: DType, rows: Rows, cols: usize) -> Self {
        Self { dtype, rows, cols }
    }

    pub const fn matrix(dtype: DType, rows: usize, cols: usize) -> Self {
        Self::new(dtype, Rows::Fixed(rows), cols)
    }

    pub const fn vector(dtype: DType, len: usize) -> Self {
        Self::matrix(dtype, 1, len)
    }

    pub const fn with_dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Saturates, so that an absurd size fails a bounds check instead of wrapping past it.
    pub const fn elements(self, extent: Extent) -> usize {
        extent.rows(self.rows).saturating_mul(self.cols)
    }

    pub const fn bytes(self, extent: Extent) -> usize {
        self.elements(extent).saturating_mul(self.dtype.size())
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtype, rows, cols } = self;
        f.pad(&match rows {
            Rows::Tokens => format!("{dtype}[tokens, {cols}]"),
            Rows::Scored => format!("{dtype}[scored, {cols}]"),
            Rows::Routed(k) => format!("{dtype}[tokens × {k}, {cols}]"),
            Rows::Fixed(1) => format!("{dtype}[{cols}]"),
            Rows::Fixed(rows) => format!("{dtype}[{rows}, {cols}]"),
        })
    }
}

/// All that varies between two executions of a program, apart from the contents of buffers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Scalars {
    pub extent: Extent,
    /// One over the step's scored tokens on all ranks, or over its records for a ranking objective.
    /// In f16 it also carries the loss scale, which `gradient_scale` takes out again.
    pub loss_weight: f32,
    /// The optimizer step, from 1.
    pub step: u64,
    pub learning_rate: f32,
    /// The factor that clipping puts on every gradient.
    pub gradient_scale: f32,
    /// Which shard of each sharded group this rank holds.
    pub shard: usize,
    /// The calling block, so that layers which share a body draw different dropout masks.
    pub block: u32,
    /// Whether the program writes one reply at a time. A product of one row may then add in an order of its own.
    pub is_one_reply: bool,
}
