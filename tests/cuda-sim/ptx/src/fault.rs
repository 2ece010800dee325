//! What went wrong, and where.

use std::fmt;

/// The rule that was broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// Not well-formed PTX, or a cubin that carries none.
    Syntax,
    /// An instruction, modifier or directive that is not modelled.
    Unsupported,
    UnknownKernel,
    /// A grid, block, shared size or parameter buffer that a device would refuse.
    Launch,
    OutOfBounds,
    /// An access to a forbidden range inside an allocation.
    Guard,
    Misaligned,
    /// A read of memory that nothing has written.
    Unwritten,
    /// Two threads use a byte of shared memory, one writing, with no barrier between them.
    SharedRace,
    /// Two blocks of a launch use a byte of global memory, one writing.
    GlobalRace,
    /// A use of the destination of a `cp.async` before its wait.
    CopyInFlight,
    /// A use of a `wgmma`'s registers, or a write to its tiles, before its wait.
    ProductInFlight,
    /// A `wgmma` that lacks the fence for its registers, or for its tiles.
    Unfenced,
    /// A barrier or warp-wide instruction that some of its threads do not reach.
    Divergence,
    /// A block that does not finish.
    Runaway,
    /// The kernel executed `trap`, or an operation whose result is undefined.
    Trap,
}

/// Where a fault happened, as far as is known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Place {
    pub kernel: Option<String>,
    /// The line of PTX, counted from 1, and its instruction.
    pub ptx: Option<(u32, String)>,
    /// `file:line` of the source, where the PTX has line information.
    pub source: Option<String>,
    pub block: Option<[u32; 3]>,
    pub thread: Option<[u32; 3]>,
    pub address: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub kind: FaultKind,
    pub message: String,
    pub place: Box<Place>,
}

impl Fault {
    #[cold]
    pub(crate) fn new(kind: FaultKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), place: Box::default() }
    }

    pub(crate) fn syntax(message: impl Into<String>) -> Self {
        Self::new(FaultKind::Syntax, message)
    }

    pub(crate) fn unsupported(what: impl fmt::Display) -> Self {
        Self::new(FaultKind::Unsupported, format!("{what} is not modelled"))
    }

    /// Keeps a line that is already known, which lies deeper in the calls.
    pub(crate) fn at_line(mut self, line: u32) -> Self {
        self.place.ptx.get_or_insert((line, String::new()));
        self
    }

    pub(crate) fn at_address(mut self, address: u64) -> Self {
        self.place.address = Some(address);
        self
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Place { kernel, ptx, source, block, thread, address } = &*self.place;
        write!(f, "{}", self.message)?;
        if let Some(address) = address {
            write!(f, "; address {address:#x}")?;
        }
        if let Some(kernel) = kernel {
            write!(f, "; kernel {kernel}")?;
        }
        if let Some(block) = block {
            write!(f, "; block {block:?}")?;
        }
        if let Some(thread) = thread {
            write!(f, "; thread {thread:?}")?;
        }
        if let Some(source) = source {
            write!(f, "; at {source}")?;
        }
        if let Some((line, text)) = ptx {
            write!(f, "; PTX line {line}: `{text}`")?;
        }
        Ok(())
    }
}

impl std::error::Error for Fault {}
