//! The CPU back end: plain reference kernels, and tuned ones chosen at run time.
//!
//! Internal to `ftc`, with no stable API.

pub mod codec;
mod launch;
pub mod reference;

pub use launch::{BadIndex, Launch, Tensor};
