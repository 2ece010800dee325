//! The CUDA back end. It links to nothing of NVIDIA's: the libraries are found when a GPU is first wanted.
//!
//! [`Cuda`] finds the cards, a [`DeviceContext`] is one of them opened, and a [`Gpu`] runs a plan on it.
//!
//! Internal to `ftc`, with no stable API.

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

pub use check::{Admission, Bench, Check, Choice, Layout, check_kernels, checked_kernels, probe_for_parent};
pub use compiler::{Compiler, Cubin};
pub use count::{KernelWork, Peaks, count};
pub use device_context::DeviceContext;
pub use ffi::search_environment;
pub use gpu::{Gpu, QUANTIZED_AT_ONCE, SCALES_AT_ONCE};
pub use lowering::largest_steps;
pub use network::{NCCL_SETTINGS, Network, Peers};
pub use survey::{Card, Cuda, Found, Unavailable, Version};
pub use timer::KernelTime;
