//! Models, tokenizers, data sets and adapters on disk.
//!
//! Internal to `ftc`, with no stable API. Wherever a function takes `root`, that is the spec's folder, which
//! relative paths start from.

#![forbid(unsafe_code)]

mod bounded;
pub mod card;
pub mod data;
pub mod description;
mod file_names;
mod files;
pub mod gguf;
#[cfg(feature = "hub")]
pub mod hub;
pub mod model;
pub mod owned;
pub mod panics;
pub mod peft;
pub mod tensorboard;
pub mod tensors;
pub mod text;

pub use bounded::read_at_most;
pub use files::read_text;

// Tensors and tokens are read from disk straight into typed slices.
const _: () = assert!(cfg!(target_endian = "little"));

/// How far a download or a pass over the data has come, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress<'a> {
    pub what: &'a str,
    pub done: u64,
    pub total: u64,
}
