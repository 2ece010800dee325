//! Types, ops, graphs and plans: all that passes between ftc's compiler and its runtime.
//!
//! Internal to `ftc`, with no stable API.

#![forbid(unsafe_code)]

mod diagnostic;
pub mod dialect;
pub mod formula;
pub mod graph;
pub mod job;
pub mod op;
pub mod plan;
mod port;
pub mod python_json;
pub mod shape;
pub mod text;
mod types;
pub mod units;
mod value;
mod verify;

pub use diagnostic::{Diagnostic, Result, nearest, printable};
pub use plan::Plan;
pub use types::{ALIGNMENT, DType, Extent, Real, Rows, Scalars, Type};
pub use verify::{Verified, verify};
