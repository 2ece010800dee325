//! What a card must show before it trains: that its plain kernels agree with the CPU's reference, and that each fast
//! variant agrees with its plain twin and is faster.

mod admission;
mod bench;
mod plain;
mod probe;
mod reference;
mod verdicts;

pub use admission::{Admission, Choice, probe_for_parent};
pub use bench::{Bench, Layout};
pub use reference::{Check, check_kernels, checked_kernels};

/// A NaN in every float type. Results, and operands' rows beyond the count, start as these.
const POISON: u8 = 0xff;
