//! The functions of `libcuda`.

mod arguments;
mod copy;
mod device;
mod graph;
mod launch;
mod memory;
mod module;
mod pinned;
mod stream;

pub use copy::export;
pub use graph::Instance;
pub use module::{Function, Module};

use crate::status::{Result, conclude};
use crate::world::{Locked, lock};

/// Runs the body of the function `name`, and gives its `CUresult`.
fn call(name: &str, body: impl FnOnce(Locked) -> Result) -> u32 {
    conclude(name, body(lock()), |code| code as u32)
}
