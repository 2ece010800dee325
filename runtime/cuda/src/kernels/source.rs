//! Puts a module's text together from the kernels' files, and the constants of their launches.

use std::fmt::Write;

use super::{
    Family, Module, Team, Tiling, adapter_grad, attention, cached, codec, formula, gemm, head, linear_attention, mamba,
    operands,
};

macro_rules! embedded {
    ($name:literal) => {
        ($name, include_str!($name))
    };
}

macro_rules! files {
    ($($name:literal),*) => { &[$(embedded!($name)),*] };
}

impl Team {
    fn preamble(self) -> String {
        if self == Self::Warpgroup { "#define SWIZZLES\n".to_owned() } else { String::new() }
    }

    const fn file(self) -> (&'static str, &'static str) {
        match self {
            Self::Warp => embedded!("attention_warp.cuh"),
            Self::Warpgroup => embedded!("attention_warpgroup.cuh"),
        }
    }
}

impl Module {
    /// What NVRTC must be told. It would take a generic lambda for a host function.
    pub const OPTIONS: [&str; 2] = ["--std=c++17", "--device-as-default-execution-space"];

    /// It includes nothing. It must not be compiled with fast math, or with subnormals flushed.
    pub fn source(&self) -> String {
        let printed;
        let (preamble, constants, files): (_, _, &[(&str, &str)]) = match self.family {
            Family::Sweeps => (
                codec::tables(),
                [
                    vec![("DECODE_BATCH", codec::DECODE_BATCH), ("SOFTMAX_THREADS", head::SOFTMAX_THREADS)],
                    vec![("MAX_SUBMATRICES", codec::MAX_SUBMATRICES), ("MAX_FINISHED", gemm::MAX_FINISHED)],
                    mamba::convolve_constants(),
                    cached::constants(),
                ]
                .concat(),
                files!(
                    "codec.cuh",
                    "formula.cuh",
                    "elementwise.cu",
                    "rows.cu",
                    "norm.cu",
                    "convolve.cu",
                    "cached.cu",
                    "cached_attention.cu",
                    "epilogue.cuh",
                    "gemm_finish.cu",
                    "head.cu",
                    "sample.cu",
                    "ranking.cuh",
                    "rrhf.cu",
                    "squares.cu",
                    "codec.cu",
                    "experts.cu"
                ),
            ),
            Family::Gemm(tiling) => (
                format!("#define GEMM {}\n{}", tiling.entry(), codec::tables()),
                gemm::constants(tiling, self.float),
                files!("codec.cuh", "mma.cuh", "epilogue.cuh", "gemm.cu"),
            ),
            Family::Grouped(tiling) => (
                format!("#define GROUPED {}\n{}", tiling.grouped_entry(), codec::tables()),
                gemm::constants(tiling, self.float),
                match tiling {
                    Tiling::Coded { .. } => files!(
                        "codec.cuh",
                        "mma.cuh",
                        "epilogue.cuh",
                        "gemm.cu",
                        "lookup.cuh",
                        "coded.cu",
                        "grouped.cu"
                    ),
                    Tiling::Square | Tiling::Skinny => {
                        files!("codec.cuh", "mma.cuh", "epilogue.cuh", "gemm.cu", "grouped.cu")
                    }
                },
            ),
            Family::AdapterGrad => {
                (String::new(), adapter_grad::constants(self.float), files!("mma.cuh", "adapter_grad.cu"))
            }
            Family::Attention(width, team) => (
                team.preamble(),
                attention::Shape::forward(width, team, self.float).constants(),
                &[embedded!("mma.cuh"), team.file(), embedded!("attention.cuh"), embedded!("attention_forward.cu")],
            ),
            Family::AttentionGrad(width, team) => (
                team.preamble(),
                attention::Shape::backward(width, team, self.float).constants(),
                &[embedded!("mma.cuh"), team.file(), embedded!("attention.cuh"), embedded!("attention_backward.cu")],
            ),
            Family::Scan => (String::new(), mamba::scan_constants(), files!("scan.cu")),
            Family::LinearAttention => (
                String::new(),
                linear_attention::constants(self.float),
                files!("mma.cuh", "linear_attention.cuh", "linear_attention.cu"),
            ),
            Family::Map(ref formula) => {
                printed = formula::source(formula);
                (String::new(), Vec::new(), &[embedded!("formula.cuh"), ("formula", &printed), embedded!("map.cu")])
            }
            Family::PairLoss(ref formula) => {
                printed = formula::source(formula);
                let [primitives, records] = [embedded!("formula.cuh"), embedded!("ranking.cuh")];
                (String::new(), Vec::new(), &[primitives, ("formula", &printed), records, embedded!("pair_loss.cu")])
            }
            Family::Update(optimizer) => {
                printed = formula::source(&optimizer.formula());
                let entry = format!("#define UPDATE {}\n", optimizer.name());
                (entry, Vec::new(), &[embedded!("formula.cuh"), ("formula", &printed), embedded!("update.cu")])
            }
        };
        let mut source = format!("#define ELEMENT {0}\n#define ELEMENT_IS_{0}\n{preamble}", self.float.name());
        for (name, value) in constants.into_iter().chain([("SWEEP_THREADS", operands::SWEEP_THREADS)]) {
            let _ = writeln!(source, "[[maybe_unused]] constexpr int {name} = {value};");
        }
        for (name, text) in [embedded!("common.cuh")].iter().chain(files) {
            let _ = write!(source, "#line 1 \"{name}\"\n{text}");
        }
        source
    }
}
