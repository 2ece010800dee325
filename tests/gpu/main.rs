//! End-to-end tests of the real `ftc` binary on the stand-in for a GPU, which `tests/cuda-sim/README.md` describes.

mod failures;
mod jobs;
mod kernels;
mod machine;
mod nodes;
mod refusals;
mod results;
mod staging;
#[path = "../cli/support/mod.rs"]
#[expect(dead_code, unused_imports, reason = "the tests on the CPU use the rest")]
mod support;
mod training;
