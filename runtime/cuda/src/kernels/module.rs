//! The units that NVRTC compiles. A run compiles those that its plan uses, so there are few, and shapes are arguments.

use std::fmt::{self, Write};

use ftc_ir::DType;

use super::attention::Width;
use super::gemm::Tiling;
use super::{attention, cached, codec, gemm, head, mamba, site};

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

    const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    /// All the kernels whose speed is that of memory.
    Sweeps,
    Gemm(Tiling),
    Grouped(Tiling),
    Attention(Width),
    AttentionGrad(Width),
    Scan,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Module {
    pub family: Family,
    pub float: Float,
}

/// Numbers that the kernels and their launches must agree on.
pub(super) type Constants = Vec<(&'static str, usize)>;

macro_rules! files {
    ($($name:literal),*) => { &[$(($name, include_str!($name))),*] };
}

impl Module {
    /// What NVRTC must be told. It would take a generic lambda for a host function.
    pub const OPTIONS: [&str; 2] = ["--std=c++17", "--device-as-default-execution-space"];

    pub fn all() -> Vec<Self> {
        let attention =
            Width::ALL.into_iter().flat_map(|width| [Family::Attention(width), Family::AttentionGrad(width)]);
        let products = Tiling::ALL.into_iter().flat_map(|tiling| [Family::Gemm(tiling), Family::Grouped(tiling)]);
        let families = [Family::Sweeps, Family::Scan].into_iter().chain(products).chain(attention);
        families.flat_map(|family| Float::ALL.map(|float| Self { family, float })).collect()
    }

    /// It includes nothing. It must not be compiled with fast math, or with subnormals flushed.
    pub fn source(self) -> String {
        let (preamble, constants, files): (_, _, &[(&str, &str)]) = match self.family {
            Family::Sweeps => (
                codec::tables(),
                [
                    vec![("DECODE_BATCH", codec::DECODE_BATCH), ("SOFTMAX_THREADS", head::SOFTMAX_THREADS)],
                    mamba::convolve_constants(),
                    cached::constants(),
                ]
                .concat(),
                files!(
                    "codec.cuh",
                    "elementwise.cu",
                    "rows.cu",
                    "norm.cu",
                    "convolve.cu",
                    "cached.cu",
                    "head.cu",
                    "ranking.cu",
                    "optimizer.cu",
                    "codec.cu",
                    "experts.cu"
                ),
            ),
            Family::Gemm(tiling) => (
                format!("#define GEMM {}\n{}", tiling.entry(), codec::tables()),
                gemm::constants(tiling, self.float),
                files!("codec.cuh", "mma.cuh", "gemm.cu"),
            ),
            Family::Grouped(tiling) => (
                format!("#define GROUPED {}\n{}", tiling.grouped_entry(), codec::tables()),
                gemm::constants(tiling, self.float),
                files!("codec.cuh", "mma.cuh", "gemm.cu", "grouped.cu"),
            ),
            Family::Attention(width) => (
                String::new(),
                attention::Shape::forward(width, self.float).constants(),
                files!("mma.cuh", "attention.cuh", "attention_forward.cu"),
            ),
            Family::AttentionGrad(width) => (
                String::new(),
                attention::Shape::backward(width, self.float).constants(),
                files!("mma.cuh", "attention.cuh", "attention_backward.cu"),
            ),
            Family::Scan => (String::new(), mamba::scan_constants(), files!("scan.cu")),
        };
        let mut source = format!("#define ELEMENT {}\n{preamble}", self.float.name());
        for (name, value) in constants.into_iter().chain([("SWEEP_THREADS", site::SWEEP_THREADS)]) {
            let _ = writeln!(source, "[[maybe_unused]] constexpr int {name} = {value};");
        }
        for (name, text) in [("common.cuh", include_str!("common.cuh"))].iter().chain(files) {
            let _ = write!(source, "#line 1 \"{name}\"\n{text}");
        }
        source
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
        }
    }
}
