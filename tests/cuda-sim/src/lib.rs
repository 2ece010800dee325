//! A strict stand-in for the CUDA driver, cuBLASLt and NCCL. See `README.md`.
//!
//! The exported functions have the C signatures of NVIDIA's headers, and trust host pointers as the originals do.

mod abi;
mod cublaslt;
mod driver;
mod float;
mod knobs;
mod nccl;
mod status;
mod world;
