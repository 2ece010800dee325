//! The CPU back end: tuned kernels, chosen at run time.
//!
//! Internal to `ftc`, with no stable API.

mod algebra;
mod attention;
mod cpu;
mod deferred;
mod gemm;
mod indices;
mod isa;
pub mod low_rank;
mod microkernels;
mod ops;
mod pool;
mod simd;
mod update;
mod view;
mod workers;

pub use cpu::Cpu;
pub use ftc_reference::{BadIndex, Launch, Tensor};
pub use isa::Isa;
