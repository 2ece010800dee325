//! A strict interpreter for PTX.
#![allow(dead_code)]

mod cubin;
mod fault;
mod memory;

use std::sync::Arc;

pub use cubin::ptx_of_cubin;
pub use fault::{Fault, FaultKind, Place};
pub use memory::{Memory, Snapshot};

pub struct Module;

impl Module {
    pub fn parse(_ptx: &str) -> Result<Self, Fault> {
        Err(Fault::unsupported("PTX"))
    }

    pub fn from_cubin(cubin: &[u8]) -> Result<Self, Fault> {
        Self::parse(&ptx_of_cubin(cubin)?)
    }

    /// Decodes the kernel on first use. `FaultKind::UnknownKernel` if there is none of that name.
    pub fn kernel(&self, _name: &str) -> Result<Arc<Kernel>, Fault> {
        Err(Fault::unsupported("PTX"))
    }
}

/// A parameter's place in the buffer that a launch takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Param {
    pub offset: usize,
    pub size: usize,
    pub align: usize,
}

pub struct Kernel {
    pub name: String,
    pub params: Vec<Param>,
    /// The length of the buffer that a launch takes.
    pub param_bytes: usize,
    pub static_shared_bytes: usize,
    /// The most threads in a block, from `.maxntid` or `.reqntid`.
    pub max_threads: Option<u32>,
}

impl Kernel {
    /// Checks the limits common to all devices. The device's own limit on shared memory is the caller's to check.
    pub fn launch(
        &self,
        _grid: [u32; 3],
        _block: [u32; 3],
        _dynamic_shared: usize,
        _params: &[u8],
        _memory: &mut Memory,
    ) -> Result<(), Fault> {
        Err(Fault::unsupported("PTX"))
    }
}
