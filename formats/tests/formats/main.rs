//! The crate through its public interface, on files that each test writes.

mod chats;
mod dataset;
#[cfg(feature = "hub")]
mod hub;
mod model;
mod older_tokenizers;
mod peft;
mod records;
mod support;
mod tensors;
mod torch;
mod vocabulary;
