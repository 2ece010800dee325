//! Programs: flat lists of calls to shared bodies, with transfers between the calls.

use serde::{Deserialize, Serialize};

use super::{Body, BodyId, BufferId, Home, Operand};
use crate::{Extent, Type};

/// A byte offset into a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place(pub BufferId, pub usize);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    pub body: BodyId,
    /// What the call works on, such as `model.layers.3`.
    pub label: String,
    /// Becomes `Scalars::block`.
    pub block: u32,
    pub bindings: Vec<Place>,
    /// `None` if the body has no frame.
    pub frame: Option<BufferId>,
    /// If set, only the ranks that hold this shard make the call. That is how ranks divide an update's work.
    pub shard: Option<usize>,
}

impl Call {
    /// Where a variable of its `body` is, or a view's container. `None` for a temporary of a call with no frame, which is empty.
    pub fn place(&self, body: &Body, operand: Operand) -> Option<Place> {
        match body.variables[operand].home {
            Home::Slot(_) => Some(self.bindings[operand]),
            Home::Frame(offset) | Home::Tile(offset) => self.frame.map(|frame| Place(frame, offset)),
            Home::View { of, .. } => self.place(body, of),
        }
    }
}

/// The ranks that take part in a collective, with `s` for `Target::shards`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    World,
    /// Those with the same `rank / s`, who together hold one copy.
    Shards,
    /// Those with the same `rank % s`, who hold the same shard.
    Replicas,
}

/// Work on buffers that runs beside the computation. Sums are f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transfer {
    /// Among `Scope::Shards`: `whole` becomes everyone's `shard`, in rank order.
    AllGather {
        shard: BufferId,
        whole: BufferId,
    },
    /// Among `Scope::Shards`: adds this rank's piece of everyone's `whole` to `shard`. It may write `whole` too.
    ReduceScatter {
        whole: BufferId,
        shard: BufferId,
    },
    AllReduce {
        buffer: BufferId,
        among: Scope,
    },
    /// Between the arenas.
    Copy {
        from: BufferId,
        to: BufferId,
    },
    /// The same for one tensor, at the same offset in both. Only the rows that the pass has are copied.
    CopyRows {
        from: BufferId,
        to: BufferId,
        offset: usize,
        ty: Type,
    },
}

/// A queue beside the computation's. Its transfers run one at a time, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Communication,
    Copy,
}

impl Transfer {
    pub const fn stream(self) -> Stream {
        match self {
            Self::AllGather { .. } | Self::ReduceScatter { .. } | Self::AllReduce { .. } => Stream::Communication,
            Self::Copy { .. } | Self::CopyRows { .. } => Stream::Copy,
        }
    }

    /// The buffer that it reads and the one that it writes. A sum reads its destination too.
    pub const fn ends(self) -> (BufferId, BufferId) {
        match self {
            Self::AllGather { shard: from, whole: to }
            | Self::ReduceScatter { whole: from, shard: to }
            | Self::Copy { from, to }
            | Self::CopyRows { from, to, .. } => (from, to),
            Self::AllReduce { buffer, .. } => (buffer, buffer),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    Call(Call),
    /// Queues a transfer. It begins after all earlier commands but unawaited transfers, after the earlier transfers
    /// of its stream, and after the event `after`. Its end is an event: a program's `n`th `Start` makes event `n`.
    Start {
        transfer: Transfer,
        after: Option<usize>,
    },
    /// Holds later commands until the event, and so until all that the event came after.
    Wait(usize),
}

impl Command {
    /// Those that it names.
    pub fn buffers(&self) -> impl Iterator<Item = BufferId> {
        let (places, others) = match self {
            Self::Call(call) => (&call.bindings[..], [call.frame, None]),
            Self::Start { transfer, .. } => (&[][..], <[BufferId; 2]>::from(transfer.ends()).map(Some)),
            Self::Wait(_) => (&[][..], [None; 2]),
        };
        places.iter().map(|place| place.0).chain(others.into_iter().flatten())
    }
}

/// It ends with every transfer done.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// The longest pass that it takes.
    pub capacity: Extent,
    pub commands: Vec<Command>,
}

/// A run loads frozen weights, masters and moments, runs `prepare`, and then in each step runs `train` for each
/// pass, `reduce`, and `update` if the loss and the norm are finite. `score` and `decode` fit between steps.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Programs {
    /// Derives the working weights from the masters and all that is precomputed from the weights, and clears the gradients
    /// and the loss.
    pub prepare: Program,
    /// One forward and backward pass, added to the gradients and the loss.
    pub train: Program,
    /// Finishes the gradients across ranks, and totals `Port::Loss` and `Port::SquaredNorm`.
    pub reduce: Program,
    /// The optimizer step. It leaves things as `prepare` does.
    pub update: Program,
    /// A forward pass with no dropout, into `Port::LogProbs` and `Port::LogitMargins`.
    pub score: Program,
    /// A forward pass with no dropout over the next tokens of one record, with at most one scored row, into
    /// `Port::Logits`. Its caches stand for the record's earlier tokens, if no other program has run since those.
    pub decode: Program,
}

impl Programs {
    pub const fn named(&self) -> [(&'static str, &Program); 6] {
        [
            ("prepare", &self.prepare),
            ("train", &self.train),
            ("reduce", &self.reduce),
            ("update", &self.update),
            ("score", &self.score),
            ("decode", &self.decode),
        ]
    }
}
