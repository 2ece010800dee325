//! The units that NVRTC compiles. A run compiles those that its plan uses, so there are few, and shapes are arguments.

use std::fmt;

use ftc_ir::DType;
use ftc_ir::formula::Formula;
use ftc_ir::formula::optimizer::Optimizer;
use ftc_ir::op::Attention;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Float {
    F32,
    Bf16,
    F16,
}

impl Float {
    pub const ALL: [Self; 3] = [Self::F32, Self::Bf16, Self::F16];

    /// # Panics
    ///
    /// If the type is not a float.
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::F32 => Self::F32,
            DType::Bf16 => Self::Bf16,
            DType::F16 => Self::F16,
            DType::Index | DType::Route | DType::U8 => panic!("{dtype} is not a float"),
        }
    }

    pub const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 | Self::F16 => 2,
        }
    }

    /// Elements in a 16-byte access.
    pub(super) const fn vector(self) -> usize {
        16 / self.size()
    }

    /// The bytes of a `Tile` in shared memory.
    pub(super) const fn tile_bytes(self, rows: usize, cols: usize) -> usize {
        rows * (cols + self.vector()) * self.size()
    }

    pub(super) const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tiling {
    Square,
    /// For results as narrow as a LoRA's rank, which are made as fast as the long factor can be read.
    Skinny,
}

impl Tiling {
    pub(super) const ALL: [Self; 2] = [Self::Square, Self::Skinny];

    pub(super) const fn entry(self) -> &'static str {
        match self {
            Self::Square => "gemm_square",
            Self::Skinny => "gemm_skinny",
        }
    }

    pub(super) const fn grouped_entry(self) -> &'static str {
        match self {
            Self::Square => "grouped_square",
            Self::Skinny => "grouped_skinny",
        }
    }
}

/// The channels that a head is padded to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Width {
    Narrow,
    Usual,
    Broad,
    Broadest,
}

impl Width {
    pub(super) const ALL: [Self; 4] = [Self::Narrow, Self::Usual, Self::Broad, Self::Broadest];

    pub const fn channels(self) -> usize {
        match self {
            Self::Narrow => 64,
            Self::Usual => 128,
            Self::Broad => 256,
            Self::Broadest => Attention::MAX_HEAD_SIZE,
        }
    }

    pub(super) fn of(op: Attention) -> Self {
        Self::ALL.into_iter().find(|width| op.head_size <= width.channels()).expect("a well-typed head size")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    /// All the kernels whose speed is that of memory.
    Sweeps,
    Gemm(Tiling),
    Grouped(Tiling),
    Attention(Width),
    AttentionGrad(Width),
    Scan,
    LinearAttention,
    Map(Formula),
    PairLoss(Formula),
    Update(Optimizer),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Module {
    pub family: Family,
    pub float: Float,
}

/// Numbers that the kernels and their launches must agree on.
pub(super) type Constants = Vec<(&'static str, usize)>;

impl Module {
    /// All but those that are printed from a formula.
    pub fn all() -> Vec<Self> {
        let attention =
            Width::ALL.into_iter().flat_map(|width| [Family::Attention(width), Family::AttentionGrad(width)]);
        let products = Tiling::ALL.into_iter().flat_map(|tiling| [Family::Gemm(tiling), Family::Grouped(tiling)]);
        let families =
            [Family::Sweeps, Family::Scan, Family::LinearAttention].into_iter().chain(products).chain(attention);
        families.flat_map(|family| Float::ALL.map(|float| Self { family: family.clone(), float })).collect()
    }
}

impl fmt::Display for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let float = self.float.name();
        match self.family {
            Family::Sweeps => write!(f, "sweeps_{float}"),
            Family::Gemm(tiling) => write!(f, "{}_{float}", tiling.entry()),
            Family::Grouped(tiling) => write!(f, "{}_{float}", tiling.grouped_entry()),
            Family::Attention(width) => write!(f, "attention_{}_{float}", width.channels()),
            Family::AttentionGrad(width) => write!(f, "attention_grad_{}_{float}", width.channels()),
            Family::Scan => write!(f, "scan_{float}"),
            Family::LinearAttention => write!(f, "linear_attention_{float}"),
            Family::Map(_) => write!(f, "map_{float}"),
            Family::PairLoss(_) => write!(f, "pair_loss_{float}"),
            Family::Update(optimizer) => write!(f, "{}_{float}", optimizer.name()),
        }
    }
}
