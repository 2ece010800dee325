//! What ranks and their hub say to each other.

use std::fmt;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::float::Float;

/// A process, and a device in it.
pub type Member = (u32, usize);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reduction {
    Sum,
    Max,
    Min,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    AllGather,
    ReduceScatter(Reduction),
    AllReduce(Reduction),
    Split,
}

/// What all ranks must agree on.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Signature {
    pub kind: Kind,
    pub count: usize,
    /// As `ncclDataType_t`.
    pub data_type: u32,
}

impl Signature {
    pub fn element_size(self) -> Option<usize> {
        [1, 1, 4, 4, 8, 8, 2, 4, 8, 2].get(self.data_type as usize).copied()
    }

    pub fn float(self) -> Option<Float> {
        match self.data_type {
            6 => Some(Float::F16),
            7 => Some(Float::F32),
            9 => Some(Float::Bf16),
            _ => None,
        }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?} of {} elements of type {}", self.kind, self.count, self.data_type)
    }
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    Join {
        rank: usize,
        ranks: usize,
        member: Member,
    },
    /// The next collective is queued, after so many with each rank, counting those of all communicators.
    Announce {
        signature: Signature,
        earlier: Vec<u64>,
    },
    /// A stream has reached the collective of this number. The payload is the rank's input.
    Contribute(u64),
    /// The communicator is destroyed in good order.
    Leave,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Ready(Vec<Member>),
    /// Another rank waits in the collective of this number.
    Wanted(u64),
    /// The payload is the rank's output.
    Finished(u64),
    /// The ranks have broken a rule.
    Misuse(String),
    /// A rank has aborted or died.
    Lost,
}

pub fn send(mut socket: &UnixStream, message: &impl Serialize, payload: &[u8]) -> io::Result<()> {
    let message = serde_json::to_vec(message)?;
    let frames = [&message, payload].map(|part| [&part.len().to_le_bytes(), part].concat());
    socket.write_all(&frames.concat())
}

pub fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<(T, Vec<u8>)> {
    let mut frame = || {
        let mut length = [0; size_of::<usize>()];
        socket.read_exact(&mut length)?;
        let mut bytes = vec![0; usize::from_le_bytes(length)];
        socket.read_exact(&mut bytes).map(|()| bytes)
    };
    Ok((serde_json::from_slice(&frame()?)?, frame()?))
}
