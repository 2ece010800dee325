//! The functions of `libcublasLt`.

mod descriptors;
mod matmul;
mod problem;
mod product;

use std::ffi::c_char;

use descriptors::{Layout, Operation, Preference};
use matmul::Choice;

use crate::abi::{Handle, Out, Table};
use crate::status::{Code, Result, conclude};
use crate::world::{Locked, lock};

pub struct Objects {
    /// The device of each of the library's handles.
    handles: Table<usize>,
    operations: Table<Operation>,
    layouts: Table<Layout>,
    preferences: Table<Preference>,
    algorithms: Table<Choice>,
}

impl Objects {
    pub const fn new() -> Self {
        Self {
            handles: Table::new("cuBLASLt handle"),
            operations: Table::new("matmul descriptor"),
            layouts: Table::new("matrix layout"),
            preferences: Table::new("matmul preference"),
            algorithms: Table::new("algorithm from the heuristic"),
        }
    }
}

/// Runs the body of the function `name`, and gives its `cublasStatus_t`.
fn call(name: &str, body: impl FnOnce(Locked) -> Result) -> u32 {
    conclude(name, body(lock()), |code| match code {
        Code::NotInitialized | Code::InvalidContext => 1,
        Code::InvalidValue | Code::InvalidHandle => 7,
        Code::NotSupported => 15,
        _ => 13,
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetStatusName(status: u32) -> *const c_char {
    match status {
        0 => c"CUBLAS_STATUS_SUCCESS",
        1 => c"CUBLAS_STATUS_NOT_INITIALIZED",
        7 => c"CUBLAS_STATUS_INVALID_VALUE",
        13 => c"CUBLAS_STATUS_EXECUTION_FAILED",
        15 => c"CUBLAS_STATUS_NOT_SUPPORTED",
        _ => c"<unknown>",
    }
    .as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetVersion() -> usize {
    130_000
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtCreate(handle: Out<Handle>) -> u32 {
    call("cublasLtCreate", |mut world| {
        let device = world.current()?;
        world.forbid_during_capture()?;
        handle.set(world.cublaslt.handles.insert(device))
    })
}

/// It is documented to wait for the device.
#[unsafe(no_mangle)]
extern "C" fn cublasLtDestroy(handle: Handle) -> u32 {
    call("cublasLtDestroy", |mut world| {
        let device = world.cublaslt.handles.remove(handle)?;
        world.forbid_if_device_captures(device)?;
        let work = world.all_work(device);
        crate::world::World::synchronize(world, (device, work))
    })
}
