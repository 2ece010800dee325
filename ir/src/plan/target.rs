//! The machines that a plan is made for.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Device {
    Cpu,
    Cuda { card: String },
}

impl Device {
    pub fn name(&self) -> &str {
        match self {
            Self::Cpu => "CPU",
            Self::Cuda { card } => card,
        }
    }
}

/// What is sharded. Shards are cut among `Target::shards` neighbouring ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Strategy {
    /// Nothing.
    Replicate,
    /// Masters, gradients and optimizer state.
    GradOp,
    /// Those, and the weights that kernels read.
    Full,
    /// As `Full` within each group of ranks, with a replica for each group.
    Hybrid { group: usize },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub device: Device,
    /// On all nodes. Each node holds `ranks / nodes` consecutive ones.
    pub ranks: usize,
    pub nodes: usize,
    pub strategy: Strategy,
    /// The most compute threads of one rank that the plan has scratch for.
    pub thread_cap: usize,
    /// For one rank.
    pub budget: usize,
    /// For one node's host memory, if that is known.
    pub host_budget: Option<usize>,
}

impl Strategy {
    /// Pieces that a sharded buffer is cut into. Rank `r` holds piece `r % shards`.
    pub const fn shards(self, ranks: usize) -> usize {
        match self {
            Self::Replicate => 1,
            Self::GradOp | Self::Full => ranks,
            Self::Hybrid { group } => group,
        }
    }
}

impl std::fmt::Display for Strategy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Hybrid { group } => write!(f, "Hybrid(group: {group})"),
            Self::Replicate | Self::GradOp | Self::Full => write!(f, "{self:?}"),
        }
    }
}

impl Target {
    pub const MAX_RANKS: usize = 4096;
    pub const MAX_THREADS: usize = 1024;

    pub const fn shards(&self) -> usize {
        self.strategy.shards(self.ranks)
    }

    pub const fn ranks_per_node(&self) -> usize {
        self.ranks / self.nodes
    }
}
