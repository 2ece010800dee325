//! A strict interpreter for PTX, so that CUDA kernels can be tested with no GPU.
//!
//! It runs the 32 lanes of a warp at once, and the warps and blocks of a launch one after another. What a GPU would let
//! pass with a wrong or lucky result is a [`Fault`] here (see [`FaultKind`]), and so is any instruction or modifier
//! that is not modelled. Atomics on floats are refused on purpose: their order changes the sum.
//!
//! It does not model timing, the order in which tensor cores add, or the error of `.approx` instructions, which are as
//! exact as the host's. In global memory it sees a block use what an earlier block of the launch wrote, but not a block
//! overwrite what an earlier one read, nor races within a block.
//!
//! `syntax` reads the text, `decode` resolves names and inlines calls, `isa` turns each instruction into a closure, and
//! `machine` runs those. To model a new instruction, add it to a file in `isa` and name it in `isa::decode`.

mod accesses;
mod cubin;
mod decode;
mod fault;
mod isa;
mod kernel;
mod machine;
mod memory;
mod module;
mod syntax;

pub use accesses::{Accesses, tagged};
pub use cubin::ptx_of_cubin;
pub use fault::{Fault, FaultKind, Place};
pub use kernel::{Kernel, Param};
pub use memory::{Memory, Snapshot};
pub use module::Module;
