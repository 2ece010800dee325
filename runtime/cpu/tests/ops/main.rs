//! The op suite on the CPU's kernels, and checks of the reference that it judges by.

mod codec;
mod gradients;
mod runner;
mod stage;

ftc_op_suite::op_suite!(crate::runner::with_back_ends);
