//! A fine-tuning compiler and runtime: if it compiles, it trains.
//!
//! A `Spec` compiles to a [`Plan`], which fixes every type, shard and address before a weight is loaded. A plan trains
//! on the spec's data with [`Plan::train`], or on the caller's batches in a [`Session`]. The library never prints and
//! never exits; it reports to an observer and returns an [`Error`]. So it does where a dependency panics on a damaged
//! file, but the program's panic hook sees that panic first.
//!
//! ```
//! # #[cfg(feature = "compiler")] {
//! # let (model, folder) = ("tests/fixtures/lora-gqa-sgd/model", tempfile::tempdir()?);
//! # let output = folder.path();
//! use ftc::{CompileOptions, Example, RunOptions, Setting, Spec};
//!
//! let mut spec = Spec::new(model, ".")?;
//! spec.set("adapter.rank", 4)?
//!     .set("data.max_len", 32)?
//!     .set("train.steps", 10)?
//!     .set("train.optimizer.lr", 0.01)?
//!     .set("target.device", Setting::ron("Cpu"))?
//!     .set("output.dir", output)?;
//! let mut options = CompileOptions::default();
//! options.no_data = true;
//! let plan = spec.compile(&options, |_| ())?;
//! println!("it takes {} bytes", plan.figures().peak_bytes_per_rank);
//!
//! let batch = [Example::completion(&[3, 4], &[5, 6, 7])];
//! let mut session = plan.start(&RunOptions::default(), |event| println!("{event:?}"))?;
//! let before = session.evaluate(&batch)?.loss;
//! while session.done_steps() < session.steps() {
//!     session.step(&batch)?;
//! }
//! assert!(session.evaluate(&batch)?.loss < before);
//! assert!(session.export()?.join("adapter_config.json").exists());
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Stability
//!
//! What these pages show keeps compiling in later versions, and a plan or checkpoint keeps running. Hidden items, the
//! `ftc-*` crates, `serde`'s traits and words meant for a person are outside that promise.
//!
//! # Features
//!
//! All are on by default.
//!
//! | feature | adds |
//! | --- | --- |
//! | `compiler` | `Spec` and all that needs one. Without it, plans are compiled elsewhere and loaded or embedded. |
//! | `hub` | Models by hub id. Without it there is no HTTP client, and a model is a folder. |
//! | `cli` | The `ftc` command, and `compiler` with it. |

#![forbid(unsafe_code)]
#![warn(missing_docs)]
#![deny(clippy::exit, clippy::print_stderr, clippy::print_stdout)]

#[cfg(feature = "compiler")]
mod carried;
#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "compiler")]
mod compile;
mod doctor;
mod figures;
#[cfg(feature = "compiler")]
mod migrate;
mod plan;
#[cfg(feature = "compiler")]
mod records;
mod results;
#[cfg(feature = "compiler")]
mod retarget;
#[cfg(feature = "compiler")]
mod runs;
#[cfg(feature = "compiler")]
mod setting;
#[cfg(feature = "compiler")]
mod spec;

#[cfg(feature = "compiler")]
pub use compile::CompileOptions;
pub use figures::Figures;
#[doc(inline)]
pub use ftc_ir::Diagnostic as Error;
#[doc(inline)]
pub use ftc_report::Summary;
#[doc(inline)]
pub use ftc_runtime::{
    Checkpoint, Evaluation, Event, Example, ExportOptions, Gguf, MergeOptions, Outcome, Prompt, Reply, RewardFunction,
    RunOptions, Session, Step,
};
pub use plan::Plan;
#[cfg(feature = "compiler")]
pub use setting::Setting;
#[cfg(feature = "compiler")]
pub use spec::Spec;

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What only the `ftc` command and the Python package need. Like all that is hidden from the documentation, it may change in any version.
#[doc(hidden)]
pub mod internal {
    pub use ftc_runtime::Observer;

    pub use ftc_formats::panics::hide_contained as hide_contained_panics;

    #[cfg(feature = "cli")]
    pub use crate::cli::{check_plan_file, command};
    pub use crate::doctor::doctor;
    #[cfg(feature = "compiler")]
    pub use ftc_import::{Import, is_yaml, starter_spec};

    #[cfg(feature = "compiler")]
    pub use crate::{records::Record, runs::compare_runs};
}

#[cfg(all(doctest, feature = "compiler"))]
#[doc = include_str!("../docs/library.md")]
struct Manual;

/// The folder that holds `file`. The current one is empty, so that paths joined to it read as the user wrote them.
fn folder_of(file: &std::path::Path) -> &std::path::Path {
    file.parent().unwrap_or("".as_ref())
}
