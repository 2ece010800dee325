//! Runs plans: loads the weights, trains, saves, exports and generates. It knows no model family, and never prints.
//!
//! Internal to `ftc`, with no stable API. Wherever a function takes `root`, that is the spec's folder, which a plan's
//! paths start from.

// `ftc` exports some of these types as its own.
#![warn(missing_docs)]
#![cfg_attr(not(test), deny(clippy::exit, clippy::print_stderr, clippy::print_stdout))]

mod batch;
mod checkpoint;
mod collectives;
mod device;
mod event;
mod export;
mod free_memory;
mod generate;
mod halves;
mod load;
mod machine;
mod merge;
mod metrics;
mod norms;
mod options;
mod prefixes;
mod random;
mod system;
mod train;
mod window;

pub use checkpoint::unlearned_in;
pub use event::{Evaluation, Event, Observer, Step};
pub use export::{ExportOptions, export_checkpoint, recorded, unlearned_in_result};
pub use free_memory::free_memory;
pub use ftc_cpu::Isa;
#[cfg(feature = "probe")]
pub use generate::probe;
pub use generate::{Ending, Generator, Progress, Prompt, Replier, Request, check_samples};
pub use load::{check_adapter, check_weights, unlearned_tokens};
pub use machine::machine_memory;
pub use merge::{Gguf, MergeOptions, check_has_original, merge, merge_to_gguf};
pub use metrics::Losses;
pub use options::{Checkpoint, Kernels, RunOptions};
pub use system::ignores_hangups;
pub use train::{
    Example, Outcome, Reply, RewardFunction, Session, check_rewards, evaluate, sequence_room, start, train,
};
