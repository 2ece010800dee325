//! The CPU back end: plain reference kernels, and tuned ones chosen at run time.
//!
//! Internal to `ftc`, with no stable API.

mod attention;
mod backlog;
pub mod codec;
mod cpu;
mod gemm;
mod indices;
mod launch;
mod leaf;
mod level;
pub mod low_rank;
mod ops;
mod pool;
pub mod reference;
mod simd;
mod team;
mod update;
mod view;

pub use cpu::Cpu;
pub use launch::{BadIndex, Launch, Tensor};
pub use level::Level;
