//! The cases of each row, for activations of one type. The quick sizes are aligned, as a model's are. The others are
//! empty, prime, or one past a vector, tile or cache block.
//!
//! Beside an op's cases stand its noise and its least bad index, where no common one fits.

pub mod attention;
pub mod cached;
pub mod columns;
pub mod elementwise;
pub mod experts;
pub mod formulas;
pub mod grouped;
pub mod head;
pub mod linear_attention;
pub mod mamba;
pub mod matmul;
pub mod optimizer;
pub mod ranking;
pub mod rows;
