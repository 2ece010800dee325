//! The stand-in, through the C API: each mistake is caught, and its corrected twin passes.
//!
//! The constants and prototypes are cudarc's, which are generated from NVIDIA's headers.
#![cfg(target_os = "linux")]
#![expect(clippy::undocumented_unsafe_blocks, reason = "every block calls the C API with live host memory")]

mod capture;
mod cublaslt;
mod driver;
mod gpu;
mod kernels;
mod nccl;
mod streams;
