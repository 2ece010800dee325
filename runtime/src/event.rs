//! What a run tells its observer.

use ftc_formats::Progress;
use ftc_ir::Diagnostic;

/// Only the process that holds rank 0 sends events.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// Of a download, tokenizing or loading, in bytes.
    Progress {
        what: String,
        done: u64,
        total: u64,
    },
    /// All is loaded. `threads` counts this process's compute threads.
    Started {
        done_steps: usize,
        steps: usize,
        threads: usize,
        kernels: String,
    },
    /// `grad_norm` is before clipping, and `tokens` counts all ranks'.
    Step {
        step: usize,
        loss: f64,
        grad_norm: f64,
        lr: f64,
        tokens: usize,
        seconds: f64,
    },
    Evaluated {
        step: usize,
        loss: f64,
    },
    /// A checkpoint is whole on disk.
    Saved {
        step: usize,
    },
    /// The reply to one of `output.samples`, before or after training.
    Sample {
        prompt: String,
        reply: String,
        trained: bool,
    },
    Note(String),
    Warning(Diagnostic),
}

pub type Observer<'a> = &'a (dyn Fn(Event) + Sync);

/// The observer of one of several ranks or nodes: all but the first are silent.
pub fn first_only(index: usize, observer: Observer) -> Observer {
    if index == 0 { observer } else { &|_| () }
}

impl From<Progress<'_>> for Event {
    fn from(Progress { what, done, total }: Progress) -> Self {
        Self::Progress { what: what.to_owned(), done, total }
    }
}
