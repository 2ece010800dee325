//! What a run tells its observer.

use ftc_formats::Progress;
use ftc_ir::Diagnostic;

use crate::metrics::Measures;

/// What a compilation or a run tells its observer. Of several nodes, only the first gets events.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// A download, tokenizing or loading has come further.
    #[non_exhaustive]
    Progress {
        /// The task, for a person to read.
        what: String,
        /// In bytes.
        done: u64,
        /// In bytes.
        total: u64,
    },
    /// All is loaded.
    #[non_exhaustive]
    Started {
        /// Those that a checkpoint stands for.
        done_steps: usize,
        /// Of the whole run.
        steps: usize,
        /// This process's compute threads.
        threads: usize,
        /// Which kernels run, for a person to read.
        kernels: String,
    },
    /// A step is done. One whose records have no trained token changes nothing, and gives a [`Self::Note`] instead.
    Step(Step),
    /// An evaluation is done.
    Evaluated(Evaluation),
    /// A checkpoint is whole on disk.
    #[non_exhaustive]
    Saved {
        /// The last step that it stands for.
        step: usize,
    },
    /// The reply to one of `output.samples`, before or after training.
    #[non_exhaustive]
    Sample {
        /// As the spec has it.
        prompt: String,
        /// The model's likeliest.
        reply: String,
        /// Whether this is after training.
        trained: bool,
    },
    /// A remark for a person. Its words may change between versions.
    Note(String),
    /// A problem that does not end the work.
    Warning(Diagnostic),
}

/// The figures of one optimizer step, over all ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// It counts from 1.
    pub step: usize,
    /// Before the update: a mean over the trained tokens, or over the ranked records.
    pub loss: f64,
    /// Before clipping.
    pub grad_norm: f64,
    /// The learning rate.
    pub lr: f64,
    /// Trained or not.
    pub tokens: usize,
    /// The time that it took. On a CPU, most of a step's update is made inside whatever comes next.
    pub seconds: f64,
    /// For a ranking objective, the mean lead of the better response of a pair.
    pub reward_margin: Option<f64>,
    /// For a ranking objective, the share of pairs in which the better response leads.
    pub ranking_accuracy: Option<f64>,
    /// For GRPO, the mean over the step's replies.
    pub reward: Option<f64>,
}

/// The figures of one evaluation, which runs without dropout. Each objective has its own measures.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// The steps that its run had done, or 0 outside a run.
    pub step: usize,
    /// A mean over the trained tokens, or over the ranked records.
    pub loss: f64,
    /// For SFT: `exp(loss)`.
    pub perplexity: Option<f64>,
    /// For SFT: the share of the trained tokens that the model holds likelier than any other.
    pub token_accuracy: Option<f64>,
    /// As in a [`Step`].
    pub reward_margin: Option<f64>,
    /// As in a [`Step`].
    pub ranking_accuracy: Option<f64>,
    /// For GRPO, the mean over a group of replies to each record. The loss is its negative.
    pub reward: Option<f64>,
    /// For KTO, its estimate of the KL divergence from the reference.
    pub kl: Option<f64>,
    /// The records that were scored. A ranked one counts once.
    pub records: usize,
    /// Their tokens that count in the loss.
    pub trained_tokens: usize,
}

impl Evaluation {
    pub(crate) const fn of(step: usize, loss: f64, measures: Measures, [records, trained_tokens]: [usize; 2]) -> Self {
        let Measures { reward_margin, ranking_accuracy, reward, kl, .. } = measures;
        let (perplexity, token_accuracy) = (None, None);
        Self {
            step,
            loss,
            perplexity,
            token_accuracy,
            reward_margin,
            ranking_accuracy,
            reward,
            kl,
            records,
            trained_tokens,
        }
    }
}

/// Receives events, from any thread.
pub type Observer<'a> = &'a (dyn Fn(Event) + Sync);

/// The observer of one of several ranks or nodes: all but the first are silent.
pub fn first_only(index: usize, observer: Observer) -> Observer {
    if index == 0 { observer } else { &|_| () }
}

#[doc(hidden)]
impl From<Progress<'_>> for Event {
    fn from(Progress { what, done, total }: Progress) -> Self {
        Self::Progress { what: what.to_owned(), done, total }
    }
}
