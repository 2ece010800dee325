//! The CUDA back end. It links to nothing of NVIDIA's: the libraries are found when a GPU is first wanted.
//!
//! [`Cuda`] finds the cards, a [`DeviceContext`] is one of them opened, and a [`Gpu`] runs a plan on it.
//!
//! Internal to `ftc`, with no stable API.

mod bench;
mod blas;
mod check;
mod compiler;
mod count;
mod device;
mod device_context;
mod driver;
mod ffi;
mod gpu;
pub mod kernels;
mod lowering;
mod network;
mod staging;
mod survey;
mod timer;

pub use bench::{Bench, Layout};
pub use check::{Check, check_kernels};
pub use compiler::{Compiler, Cubin};
pub use count::{KernelWork, Peaks, count};
pub use device_context::DeviceContext;
pub use gpu::{Gpu, QUANTIZED_AT_ONCE};
pub use network::{Network, Peers};
pub use survey::{Card, Cuda, Found, Unavailable, Version};
pub use timer::KernelTime;
