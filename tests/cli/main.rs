//! End-to-end tests of the real `ftc` binary on the CPU.

mod added_tokens;
mod arithmetic;
mod diagnostics;
mod eval;
mod experts;
mod exports;
mod families;
mod fixtures;
mod four_bit_checkpoints;
mod generate;
mod hub_data;
mod import;
mod install;
mod jamba;
mod jobs;
mod limits;
mod merge;
mod nodes;
mod objectives;
mod plans;
mod released;
mod reports;
mod resume;
mod splits;
mod support;
mod text;
