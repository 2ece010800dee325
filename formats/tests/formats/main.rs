//! The crate through its public interface, on files that each test writes.

mod chats;
mod containers;
mod context;
mod dataset;
mod exports;
#[cfg(feature = "hub")]
mod hub;
mod lengths;
mod lossless;
mod mixtures;
mod model;
mod older_tokenizers;
mod peft;
mod records;
mod sources;
mod support;
mod tensors;
mod tools;
mod torch;
mod vocabulary;
