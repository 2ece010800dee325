//! Why a file of PyTorch cannot be read.

use std::io;

pub type Outcome<T> = Result<T, Fault>;

#[derive(Debug)]
pub enum Fault {
    CutShort,
    Damaged(String),
    /// Something that PyTorch can read, and this reader does not.
    Unsupported(String),
    Unreadable(io::Error),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::CutShort } else { Self::Unreadable(error) }
    }
}

pub fn damaged(what: &str) -> Fault {
    Fault::Damaged(what.to_owned())
}
