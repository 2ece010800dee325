//! The CUDA back end. It links to nothing of NVIDIA's: the libraries are found when a GPU is first wanted.
//!
//! Internal to `ftc`, with no stable API.

pub mod kernels;
