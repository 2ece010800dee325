//! The CPU back end: tuned kernels, chosen at run time.
//!
//! Internal to `ftc`, with no stable API.

mod attention;
mod backlog;
mod cpu;
mod gemm;
mod indices;
mod leaf;
mod level;
pub mod low_rank;
mod ops;
mod pool;
mod simd;
mod team;
mod update;
mod view;

pub use cpu::Cpu;
pub use ftc_reference::{BadIndex, Launch, Tensor};
pub use level::Level;
