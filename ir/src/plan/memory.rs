//! Buffers, their places in the arenas, and what a rank needs beside the arenas.

use serde::{Deserialize, Serialize};

use super::Device;
use crate::DType;

/// Host memory outside the arenas. The compiler counts these amounts and the runtime stays within them.
pub mod host {
    /// Code, stacks, the plan and the allocator's slack, for one rank.
    pub const PROCESS: usize = 48 << 20;
    /// The threads that take the norms which DoRA starts from.
    pub const NORMS: usize = 16 << 20;
    /// Staging for loading and saving, for one rank, beside one f32 for each block of the largest 4-bit tensor.
    pub const STAGING: usize = 8 << 20;
    /// Packed panels and tiles for each compute thread of the CPU back end.
    pub const SCRATCH_PER_THREAD: usize = 1 << 20;
    /// What a rank's compute threads share: the description of the op in hand.
    pub const SHARED_SCRATCH: usize = 64 << 10;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BufferId(pub usize);

/// An arena. On a CPU the device's is ordinary memory too. Only a few ops take an operand from the host's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Space {
    Device,
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum BufferKind {
    /// Written by the loader, then only read.
    Frozen,
    /// Trainable weights in the compute type, derived from the masters.
    Working,
    /// What the passes would compute from weights alone, such as a decoded 4-bit weight.
    Precomputed,
    Masters,
    Gradients,
    Moments,
    Port,
    /// Hidden states, their gradients and what a forward call keeps for its backward call.
    Activations,
    /// The temporaries and workspaces of one call.
    Frame,
    /// A unit's weights or gradients on their way between ranks or arenas.
    Transit,
    /// What an op of `decode` keeps of the earlier tokens. It lasts until another program runs.
    Cache,
}

impl BufferKind {
    /// Whether the contents outlast every program. Such a buffer shares its bytes with no other.
    pub const fn persists(self) -> bool {
        !matches!(self, Self::Activations | Self::Frame | Self::Transit | Self::Cache)
    }

    pub const fn label(self) -> &'static str {
        match self {
            Self::Frozen => "frozen weights",
            Self::Working => "working weights",
            Self::Precomputed => "precomputed weights",
            Self::Masters => "f32 masters",
            Self::Gradients => "gradients",
            Self::Moments => "optimizer state",
            Self::Port => "batch",
            Self::Activations => "activations",
            Self::Frame => "temporaries",
            Self::Transit => "transfer buffers",
            Self::Cache => "caches for replies",
        }
    }
}

/// A range of an arena. One that does not persist belongs to one program.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Buffer {
    pub name: String,
    pub kind: BufferKind,
    /// `None` for a frame or a call's kept activations, which mix types.
    pub dtype: Option<DType>,
    pub space: Space,
    pub offset: usize,
    pub bytes: usize,
}

/// One rank's memory, in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    pub device_arena: usize,
    pub host_arena: usize,
    /// What the device needs outside its arena, and for what.
    pub reserves: Vec<(String, usize)>,
    /// The same on a GPU's host, with a share of what the node's ranks have in common.
    pub host_reserves: Vec<(String, usize)>,
    /// What is live in the device arena at its fullest. The rest of the arena is gaps.
    pub at_peak: Vec<(BufferKind, usize)>,
}

impl Memory {
    pub const fn arena(&self, space: Space) -> usize {
        match space {
            Space::Device => self.device_arena,
            Space::Host => self.host_arena,
        }
    }

    /// The bytes of the device arena that are not live at its fullest.
    pub fn gaps(&self) -> usize {
        self.at_peak.iter().fold(self.device_arena, |rest, (_, size)| rest.saturating_sub(*size))
    }

    pub fn on_host(&self) -> usize {
        self.host_reserves.iter().map(|(_, bytes)| *bytes).fold(self.host_arena, usize::saturating_add)
    }

    pub fn peak(&self, device: &Device) -> usize {
        let host = if *device == Device::Cpu { self.host_arena } else { 0 };
        self.reserves.iter().map(|(_, bytes)| *bytes).chain([self.device_arena, host]).fold(0, usize::saturating_add)
    }
}
