//! Puts a module's text together from the kernels' files, and the constants of their launches.

use std::fmt::Write;

use super::{Family, Module, attention, cached, codec, gemm, head, mamba, site};

macro_rules! files {
    ($($name:literal),*) => { &[$(($name, include_str!($name))),*] };
}

impl Module {
    /// What NVRTC must be told. It would take a generic lambda for a host function.
    pub const OPTIONS: [&str; 2] = ["--std=c++17", "--device-as-default-execution-space"];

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
