//! The choices that a plan leaves to its run. None of them but `kernels` and `reward` can change a bit of a step's result.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ftc_cpu::Isa;
use ftc_ir::Diagnostic;

use crate::RewardFunction;

/// Which kernels run a plan.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kernels {
    /// The fastest that this machine has.
    #[default]
    Best,
    /// Those of one instruction set.
    Isa(Isa),
    /// The plain, slow ones that the others are tested against.
    Reference,
    /// A GPU's, with none of its fast variants.
    Plain,
    /// A GPU's, with all the variants that are right, whatever their time.
    Fast,
}

impl Kernels {
    pub(crate) fn isa(self) -> Isa {
        match self {
            Self::Isa(isa) => isa,
            Self::Best | Self::Reference | Self::Plain | Self::Fast => Isa::best(),
        }
    }
}

impl fmt::Display for Kernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Best | Self::Isa(_) => self.isa().fmt(f),
            Self::Reference => f.write_str("reference"),
            Self::Plain => f.write_str("plain"),
            Self::Fast => f.write_str("fast"),
        }
    }
}

/// One of a run's checkpoints. It parses from `best`, `last` or a step's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Checkpoint {
    /// That of this step.
    Step(usize),
    /// The one with the least evaluation loss.
    Best,
    /// The newest that is whole.
    Last,
}

impl FromStr for Checkpoint {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        let unknown =
            |_| Diagnostic::new(format!("`{text}` is no checkpoint"), "give a step's number, `best` or `last`");
        match text {
            "best" => Ok(Self::Best),
            "last" => Ok(Self::Last),
            step => step.parse().map(Self::Step).map_err(unknown),
        }
    }
}

/// The choices that a plan leaves to its run. None of them but `reward` changes a bit of a step's result.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunOptions {
    /// Go on from the last whole checkpoint in the output folder.
    pub resume: bool,
    /// Replace the run in the output folder. Its checkpoints and its export stay until there are new ones.
    pub overwrite: bool,
    /// What to evaluate or ask. The default is the run's export, or its last checkpoint if that is newer. Training
    /// refuses it.
    pub checkpoint: Option<Checkpoint>,
    /// The least time between two saves, where the spec sets no cadence.
    #[doc(hidden)]
    pub save_period: Duration,
    /// Save and stop once this step is done.
    pub stop_after: Option<usize>,
    /// Compute threads for this process, divided among its ranks with at least one each. The default is its cores.
    pub threads: Option<usize>,
    /// Set it, on any node, to save and stop at the end of the step. It also ends a reply and a run's evaluation.
    pub stop: Arc<AtomicBool>,
    /// How long a rank waits for the others before it gives up.
    pub stall_timeout: Duration,
    /// Gets the error when the job has failed but a rank is stuck, which keeps the run from returning it.
    /// A program should report it and exit.
    pub on_stuck: fn(&Diagnostic),
    #[doc(hidden)]
    pub kernels: Kernels,
    /// Fill dead memory with NaNs, to expose any read of it.
    #[doc(hidden)]
    pub poison: bool,
    /// Time each op of the training steps, and leave the totals and a trace in the output folder: at the end of a run,
    /// and whenever a session saves. A GPU then replays no graphs, and is slower.
    #[doc(hidden)]
    pub profile: bool,
    /// Where tokenized data, compiled kernels and the hashes of large weight files are kept, if not in `FTC_CACHE` or
    /// the user's cache folder.
    pub cache_dir: Option<PathBuf>,
    /// The `ftc` command of this version, for trying a GPU's fast kernels in a process of their own. Without it they are
    /// tried in this one, and one that faults or hangs does so here, once.
    pub prober: Option<PathBuf>,
    /// For GRPO, a reward that is added to those of the spec.
    pub reward: Option<RewardFunction>,
}

/// What one rank's executor takes of the options.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// This rank's compute threads.
    pub threads: usize,
    pub kernels: Kernels,
    pub poison: bool,
    pub profile: bool,
}

impl Default for RunOptions {
    fn default() -> Self {
        Self {
            resume: false,
            overwrite: false,
            checkpoint: None,
            save_period: Duration::from_mins(5),
            stop_after: None,
            threads: None,
            stop: Arc::default(),
            stall_timeout: Duration::from_mins(30),
            on_stuck: |_| (),
            kernels: Kernels::Best,
            poison: false,
            profile: false,
            cache_dir: None,
            prober: None,
            reward: None,
        }
    }
}

impl RunOptions {
    pub(crate) fn cache(&self) -> PathBuf {
        self.cache_dir.clone().unwrap_or_else(ftc_formats::data::default_cache_dir)
    }

    pub(crate) fn stops_after(&self, step: usize) -> bool {
        self.stop.load(Ordering::Relaxed) || self.stop_after.is_some_and(|last| step >= last)
    }

    /// For a rank, given the compute threads of each rank in its process.
    pub(crate) fn settings(&self, threads: &[usize], rank: usize) -> Settings {
        let Self { kernels, poison, profile, .. } = *self;
        Settings { threads: threads[rank % threads.len()], kernels, poison, profile }
    }
}
