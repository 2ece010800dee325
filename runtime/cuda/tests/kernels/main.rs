//! The kernels: compiled by the real NVRTC for every architecture, and run on the stand-in against the CPU's reference.

mod compiling;
mod loading;
mod lowering;
mod machine_code;
mod runner;

ftc_op_suite::op_suite!(crate::runner::with_back_ends);
