//! The units that NVRTC compiles. A run compiles those that its plan uses, so there are few, and shapes are arguments.

use std::fmt;

use ftc_ir::DType;
use ftc_ir::formula::Formula;
use ftc_ir::formula::optimizer::Optimizer;
use ftc_ir::op::Attention;

use super::Variant;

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
    /// Square, for experts' 4-bit weights, with this many scales in a tile's depth.
    Coded {
        scales: usize,
    },
}

impl Tiling {
    const PLAIN: [Self; 2] = [Self::Square, Self::Skinny];

    pub(super) const fn entry(self) -> &'static str {
        match self {
            Self::Square | Self::Coded { .. } => "gemm_square",
            Self::Skinny => "gemm_skinny",
        }
    }

    pub(super) const fn grouped_entry(self) -> &'static str {
        match self {
            Self::Square => "grouped_square",
            Self::Skinny => "grouped_skinny",
            Self::Coded { .. } => "grouped_coded",
        }
    }
}

/// The threads that make one of attention's products together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Team {
    Warp,
    /// Four warps, on Hopper.
    Warpgroup,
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
    AdapterGrad,
    Attention(Width, Team),
    AttentionGrad(Width, Team),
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
    /// All that a card of this architecture can run, but those that are printed from a formula.
    pub fn all(architecture: u32) -> Vec<Self> {
        let teams = Width::ALL.into_iter().flat_map(|width| [(width, Team::Warp), (width, Team::Warpgroup)]);
        let attention =
            teams.flat_map(|(width, team)| [Family::Attention(width, team), Family::AttentionGrad(width, team)]);
        let products = Tiling::PLAIN.into_iter().flat_map(|tiling| [Family::Gemm(tiling), Family::Grouped(tiling)]);
        let coded = [1, 2].map(|scales| Family::Grouped(Tiling::Coded { scales }));
        let families = [Family::Sweeps, Family::Scan, Family::LinearAttention, Family::AdapterGrad].into_iter();
        let families = families.chain(products).chain(coded).chain(attention);
        let exists = |module: &Self| match module.family {
            Family::Attention(width, team) | Family::AttentionGrad(width, team) if !team.takes(width, module.float) => {
                false
            }
            _ => module
                .variant()
                .is_none_or(|it| module.float != Float::F32 && Variant::all_for(architecture).contains(&it)),
        };
        families
            .flat_map(|family| Float::ALL.map(|float| Self { family: family.clone(), float }))
            .filter(exists)
            .collect()
    }

    /// `None` for a plain one.
    pub const fn variant(&self) -> Option<Variant> {
        match self.family {
            Family::Attention(_, Team::Warpgroup) | Family::AttentionGrad(_, Team::Warpgroup) => {
                Some(Variant::WarpgroupAttention)
            }
            Family::AdapterGrad => Some(Variant::AdapterGrad),
            Family::Grouped(Tiling::Coded { .. }) => Some(Variant::CodedExperts),
            _ => None,
        }
    }

    /// As NVRTC names it. Code with `wgmma` runs on no later card.
    pub fn target(&self, architecture: u32) -> String {
        format!("sm_{architecture}{}", if self.variant() == Some(Variant::WarpgroupAttention) { "a" } else { "" })
    }
}

impl fmt::Display for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let float = self.float.name();
        match self.family {
            Family::Sweeps => write!(f, "sweeps_{float}"),
            Family::Gemm(tiling) => write!(f, "{}_{float}", tiling.entry()),
            Family::Grouped(tiling) => write!(f, "{}_{float}", tiling.grouped_entry()),
            Family::Attention(width, _) => write!(f, "attention_{}_{float}", width.channels()),
            Family::AttentionGrad(width, _) => write!(f, "attention_grad_{}_{float}", width.channels()),
            Family::AdapterGrad => write!(f, "adapter_grad_{float}"),
            Family::Scan => write!(f, "scan_{float}"),
            Family::LinearAttention => write!(f, "linear_attention_{float}"),
            Family::Map(_) => write!(f, "map_{float}"),
            Family::PairLoss(_) => write!(f, "pair_loss_{float}"),
            Family::Update(optimizer) => write!(f, "{}_{float}", optimizer.name()),
        }
    }
}
