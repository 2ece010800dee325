//! The verifier accepts what the compiler emits, and rejects each plan that is broken in one way.

mod accepted;
mod bodies;
mod caches;
mod edit;
mod experts;
mod fixtures;
mod loops;
mod mutations;
mod offloading;
mod programs;
mod steps;
mod tables;
mod text;
mod views;
