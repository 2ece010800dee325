//! A rank's memory, and the execution of programs in it.

mod arena;
mod cpu;
mod executor;
mod poison;
mod streams;

use ftc_ir::plan::{BufferId, Call, Operand, Transfer};
use ftc_ir::{Extent, Result, Scalars};

pub use cpu::Kernels;
pub use executor::{Executor, Fault, Settings};

/// The host's way into a rank's buffers, between programs. A range outside its buffer is a bug, and panics.
pub trait BufferAccess {
    fn read(&self, buffer: BufferId, offset: usize, bytes: &mut [u8]);
    fn write(&mut self, buffer: BufferId, offset: usize, bytes: &[u8]);
}

/// The first instruction of a call to give a result that is not finite.
#[derive(Clone, Copy, Debug)]
struct NotFinite {
    instruction: usize,
    /// An operand that was not finite already.
    operand: Option<Operand>,
}

/// What a back end provides. It takes whole calls, so that a GPU can replay each one as a graph.
///
/// Only [`Executor`] drives a back end, and only with the commands of a verified program, in order, at an extent
/// within that program's capacity. A back end's `unsafe` code rests on that.
trait Backend: BufferAccess {
    /// Begins a program of this capacity.
    fn begin(&mut self, capacity: Extent);

    fn call(&mut self, call: &Call, scalars: Scalars) -> Result<()>;

    /// As `call`, looking at every result.
    fn audit(&mut self, call: &Call, scalars: Scalars) -> Result<Option<NotFinite>>;

    fn start(&mut self, event: usize, transfer: Transfer, after: Option<usize>);

    fn wait(&mut self, event: usize) -> Result<()>;

    /// Ends a program, even one that failed: no transfer runs afterwards, and events count from 0 again.
    fn settle(&mut self) -> Result<()>;

    /// Fills a buffer with NaNs from `offset` on.
    fn poison(&mut self, buffer: BufferId, offset: usize);

    /// Runs `task` on the host's threads, once for each number below `count`.
    fn for_each(&mut self, count: usize, task: &(dyn Fn(usize) + Sync));
}
