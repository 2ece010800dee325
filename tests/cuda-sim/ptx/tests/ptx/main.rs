//! The interpreter against the PTX ISA, against planted faults, and against another compiler.

mod arithmetic;
mod control;
mod harness;
mod matrix;
mod memory;
mod strictness;
mod triton;
