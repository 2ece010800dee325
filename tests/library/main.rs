//! The `ftc` crate as a program uses it.

mod api;
mod batches;
mod decoding;
mod embedding;
mod gpu;
mod refusals;
mod rewards;
mod sessions;
mod specs;
mod stepping;
#[path = "../cli/support/mod.rs"]
#[expect(dead_code, unused_imports, reason = "the tests of the command line use the rest")]
mod support;
