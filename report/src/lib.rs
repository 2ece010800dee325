//! Reports on a plan, for people.
//!
//! Internal to `ftc`, with no stable API.

#![forbid(unsafe_code)]

mod diff;
mod job_settings;
#[cfg(feature = "compiler")]
mod limits;
mod numbered;
#[cfg(feature = "compiler")]
mod page;
#[cfg(feature = "compiler")]
mod roofline;
mod summary;

pub use diff::Diff;
#[cfg(feature = "compiler")]
pub use limits::limits;
#[cfg(feature = "compiler")]
pub use page::web_page;
#[cfg(feature = "compiler")]
pub use roofline::kernel_table;
pub use summary::Summary;
