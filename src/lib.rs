//! A fine-tuning compiler and runtime: if it compiles, it trains.
//!
//! A [`Spec`] compiles to a [`Plan`], which fixes every type, shard and address before a weight is loaded.
//! The library never prints and never exits; it reports to an observer and returns an [`Error`].
//!
//! ```no_run
//! # fn main() -> Result<(), ftc::Error> {
//! let spec = ftc::Spec::load("examples/quickstart.ron".as_ref())?;
//! let plan = spec.compile(&ftc::CompileOptions::default(), &|_| ())?;
//! println!("{}", plan.summary());
//! plan.train(&ftc::RunOptions::default(), &|event| {
//!     if let ftc::Event::Step { step, loss, .. } = event {
//!         println!("step {step}: loss {loss:.3}");
//!     }
//! })?;
//! # Ok(())
//! # }
//! ```

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod diff;
mod doctor;
mod import;
mod numbered;
mod plan;
mod records;
mod report;
mod roofline;
mod settings;
mod spec;
mod summary;

pub use diff::Diff;
pub use doctor::doctor;
pub use ftc_ir::Diagnostic as Error;
pub use ftc_runtime::{Event, Outcome, Prompt, RunOptions};
pub use import::{Import, starter_spec};
pub use plan::Plan;
pub use records::Record;
pub use spec::{CompileOptions, Spec};
pub use summary::Summary;

/// Receives the [`Event`]s of a compilation or a run, from any thread.
pub type Observer<'a> = &'a (dyn Fn(Event) + Sync);

/// The folder that holds `file`. The current one is empty, so that paths joined to it read as the user wrote them.
fn folder_of(file: &std::path::Path) -> &std::path::Path {
    file.parent().unwrap_or("".as_ref())
}
