//! A rank's memory, and the execution of programs in it.

mod arena;
mod cpu;
mod cuda;
mod executor;
mod local;
mod poison;
mod stopwatch;
mod streams;

use ftc_ir::op::Scheme;
use ftc_ir::plan::{BufferId, Call, Operand, Place, Transfer};
use ftc_ir::{DType, Extent, Result, Scalars};

pub use executor::{Executor, Fault};
pub use local::LocalDevices;

use crate::options::Settings;

/// The host's way into a rank's buffers, between programs. A range outside its buffer is a bug, and panics.
pub trait BufferAccess {
    fn read(&self, buffer: BufferId, offset: usize, bytes: &mut [u8]) -> Result<()>;
    fn write(&mut self, buffer: BufferId, offset: usize, bytes: &[u8]) -> Result<()>;
}

/// A device that makes 4-bit codes itself, the same as [`ftc_reference::codec`] does, between programs.
pub trait Quantizer {
    /// The most weights at a time, which are whole blocks of any size, and the most scales that it keeps.
    fn capacity(&self) -> [usize; 2];

    /// Takes some of those weights, from `offset` bytes into them.
    fn stage(&mut self, offset: usize, weights: &[u8]) -> Result<()>;

    /// Quantizes the first `len` of them into `codes`, while the host goes on.
    fn quantize(&mut self, scheme: Scheme, dtype: DType, len: usize, codes: Place) -> Result<()>;

    /// Waits for the scale of each block since this was last called.
    fn take_scales(&mut self, absmax: &mut [f32]) -> Result<()>;
}

/// One piece of timed work.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Span {
    pub name: String,
    /// Seconds since the first of the spans that were taken together.
    pub start: f64,
    pub seconds: f64,
    pub flops: f64,
    pub bytes: f64,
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
    /// Several reads, for which a GPU is awaited once.
    fn read_all(&self, parts: &mut [(Place, &mut [u8])]) -> Result<()> {
        parts.iter_mut().try_for_each(|(Place(buffer, offset), bytes)| self.read(*buffer, *offset, bytes))
    }

    /// Begins a program of this capacity, for a pass of `extent`.
    fn begin(&mut self, capacity: Extent, extent: Extent);

    fn call(&mut self, call: &Call, scalars: Scalars) -> Result<()>;

    /// As `call`, looking at every result.
    fn audit(&mut self, call: &Call, scalars: Scalars) -> Result<Option<NotFinite>>;

    fn start(&mut self, event: usize, transfer: Transfer, after: Option<usize>) -> Result<()>;

    fn wait(&mut self, event: usize) -> Result<()>;

    /// Ends a program, even one that failed: no transfer runs afterwards, and events count from 0 again.
    fn end(&mut self) -> Result<()>;

    /// Makes any update that was deferred. No result depends on this, only where the time goes.
    fn catch_up(&mut self) {}

    /// Fills a buffer with NaNs from `offset` on.
    fn poison(&mut self, buffer: BufferId, offset: usize) -> Result<()>;

    /// Runs `task` on the host's threads, once for each number below `count`.
    fn for_each(&mut self, count: usize, task: &(dyn Fn(usize) + Sync));

    fn quantizer(&mut self) -> Option<&mut dyn Quantizer> {
        None
    }

    /// Since this was last called, when profiling.
    fn spans(&mut self) -> Result<Vec<Span>>;
}
