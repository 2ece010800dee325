//! `metrics.jsonl`: a line for each step and each evaluation. TensorBoard gets the same figures.

mod earlier;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use ftc_formats::tensorboard::EventFile;
use ftc_ir::{Diagnostic, Result};
use serde::{Deserialize, Serialize};

use earlier::cut;
pub use earlier::{Resumed, bring_back, put_away};

pub const FILE: &str = "metrics.jsonl";
const TENSORBOARD: &str = "tensorboard";
/// Many times the longest line of ours.
const MOST_LINE_BYTES: u64 = 1 << 16;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Line {
    Step {
        step: usize,
        loss: f64,
        grad_norm: f64,
        lr: f64,
        tokens: usize,
        seconds: f64,
        #[serde(flatten)]
        measures: Measures,
    },
    Evaluation {
        step: usize,
        eval_loss: f64,
        #[serde(flatten)]
        measures: Measures,
    },
}

impl Line {
    const fn seconds(self) -> f64 {
        if let Self::Step { seconds, .. } = self { seconds } else { 0.0 }
    }

    /// The tags are those of `transformers`' trainer where it has one, so that runs of both share a chart.
    fn plot(self, events: &mut EventFile, time: f64) -> Result<()> {
        let (step, group, mut scalars, measures) = match self {
            Self::Step { step, loss, grad_norm, lr, tokens, seconds, measures } => {
                let rate = ("tokens_per_second", tokens as f64 / seconds);
                (step, "train", vec![("loss", loss), ("grad_norm", grad_norm), ("learning_rate", lr), rate], measures)
            }
            Self::Evaluation { step, eval_loss, measures } => (step, "eval", vec![("loss", eval_loss)], measures),
        };
        let Measures { reward_margin, ranking_accuracy, kl, reward, reply_tokens } = measures;
        let names = ["reward_margin", "ranking_accuracy", "kl", "reward", "reply_tokens"];
        let values = [reward_margin, ranking_accuracy, kl, reward, reply_tokens];
        scalars.extend(names.into_iter().zip(values).filter_map(|(name, value)| Some((name, value?))));
        events.append(time, step, scalars.into_iter().map(|(name, value)| (format!("{group}/{name}"), value as f32)))
    }
}

/// The figures that only some objectives have.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Measures {
    /// How well the model orders responses, as means over records.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward_margin: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ranking_accuracy: Option<f64>,
    /// KTO's estimate of the divergence from the reference.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kl: Option<f64>,
    /// Means over GRPO's replies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reply_tokens: Option<f64>,
}

/// The losses that a run has logged, each with its step.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Losses {
    /// Of every step.
    pub training: Vec<(usize, f64)>,
    /// Of every evaluation. One before the first step has step 0.
    pub evaluation: Vec<(usize, f64)>,
    /// Under GRPO, whose loss says nothing of its progress: the rewards of the steps and of the evaluations.
    pub rewards: [Vec<(usize, f64)>; 2],
}

impl Losses {
    /// From the output folder `folder`. They are empty if no run has begun there.
    #[doc(hidden)]
    pub fn read(folder: &Path) -> Result<Self> {
        let mut losses = Self::default();
        each_line(&folder.join(FILE), |line| {
            let [of_steps, of_evaluations] = &mut losses.rewards;
            let (step, loss, measures, all, rewards) = match line {
                Line::Step { step, loss, measures, .. } => (step, loss, measures, &mut losses.training, of_steps),
                Line::Evaluation { step, eval_loss, measures } => {
                    (step, eval_loss, measures, &mut losses.evaluation, of_evaluations)
                }
            };
            all.push((step, loss));
            rewards.extend(measures.reward.map(|reward| (step, reward)));
            Ok(())
        })?;
        Ok(losses)
    }
}

/// Passes over whatever is not a line of ours, such as the half of one that is being written.
fn each_line(path: &Path, mut visit: impl FnMut(Line) -> Result<()>) -> Result<()> {
    let unreadable = |error| Diagnostic::io("read", path, &error);
    // A link to a device may have no end.
    if !path.is_file() {
        return Ok(());
    }
    let file = File::open(path).map_err(unreadable)?;
    let (mut reader, mut text) = (BufReader::new(file), Vec::new());
    while next_piece(&mut reader, &mut text).map_err(unreadable)? {
        serde_json::from_slice(&text).map_or(Ok(()), &mut visit)?;
    }
    Ok(())
}

/// Reads a line, or a piece of one that is too long to be ours. False at the end.
fn next_piece(reader: &mut impl BufRead, text: &mut Vec<u8>) -> io::Result<bool> {
    text.clear();
    Ok(reader.take(MOST_LINE_BYTES).read_until(b'\n', text)? > 0)
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// A new event file with the lines of `path`, so that each step stands once whatever became of the old one.
/// The steps are dated as if they had run up to now without a break.
fn replay(path: &Path, folder: &Path) -> Result<EventFile> {
    let mut time = now();
    let mut events = EventFile::replace(folder, time)?;
    each_line(path, |line| {
        time -= line.seconds();
        Ok(())
    })?;
    each_line(path, |line| {
        time += line.seconds();
        line.plot(&mut events, time)
    })?;
    Ok(events)
}

/// A log that cannot be written never ends a run. Its methods give a warning, and only for the first failure.
pub struct Metrics {
    path: PathBuf,
    file: Option<File>,
    events: Option<EventFile>,
    has_warned: bool,
}

impl Metrics {
    /// Opens the file for the steps after `resumed`, dropping the lines of those that will run again.
    pub fn open(folder: &Path, resumed: Option<Resumed>) -> (Self, Vec<Diagnostic>) {
        let mut metrics = Self { path: folder.join(FILE), file: None, events: None, has_warned: false };
        let mut warnings = Vec::new();
        let opened = cut(&metrics.path, resumed, None).and_then(|set_aside| {
            warnings.extend(set_aside);
            let file = File::options().append(true).create(true).open(&metrics.path);
            metrics.file = Some(file.map_err(|error| Diagnostic::io("open", &metrics.path, &error))?);
            metrics.events = Some(replay(&metrics.path, &folder.join(TENSORBOARD))?);
            Ok(())
        });
        warnings.extend(metrics.warning(opened));
        (metrics, warnings)
    }

    fn warning(&mut self, outcome: Result<()>) -> Option<Diagnostic> {
        let mut error = outcome.err().filter(|_| !std::mem::replace(&mut self.has_warned, true))?;
        error.cause += "; training goes on, and its logs will lack steps";
        Some(error)
    }

    fn with_file(&self, work: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        self.file.as_ref().map_or(Ok(()), work).map_err(|error| Diagnostic::io("write", &self.path, &error))
    }

    /// One write for the whole line, so that a reader does not meet half of it.
    pub fn append(&mut self, line: Line) -> Option<Diagnostic> {
        let written = self.with_file(|mut file| {
            let (length, text) = (file.metadata()?.len(), serde_json::to_string(&line)? + "\n");
            // Half a line would spoil the next, once there is room again.
            file.write_all(text.as_bytes()).inspect_err(|_| _ = file.set_len(length))
        });
        let plotted = self.events.as_mut().map_or(Ok(()), |events| line.plot(events, now()));
        // No reader gets past half a record. The next resume writes a whole file.
        self.events.take_if(|_| plotted.is_err());
        self.warning(written.and(plotted))
    }

    /// Puts the lines on disk, ahead of a checkpoint that counts on them.
    pub fn sync(&mut self) -> Option<Diagnostic> {
        self.warning(self.with_file(File::sync_data))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn step(step: usize) -> Line {
        Line::Step { step, loss: 1.5, grad_norm: 2.0, lr: 0.0, tokens: 9, seconds: 0.25, measures: Measures::default() }
    }

    /// Logs `lines` after `resumed`, and gives the file's text and the number of warnings.
    fn log(folder: &Path, resumed: Option<(usize, bool)>, lines: &[Line]) -> (String, usize) {
        let (mut metrics, mut warnings) =
            Metrics::open(folder, resumed.map(|(step, evaluates)| Resumed { step, evaluates }));
        warnings.extend(lines.iter().filter_map(|line| metrics.append(*line)));
        (fs::read_to_string(folder.join(FILE)).unwrap(), warnings.len())
    }

    #[test]
    fn resuming_keeps_the_saved_steps_and_nothing_after_them() {
        let folder = tempfile::tempdir().unwrap();
        let (folder, evaluation) =
            (folder.path(), Line::Evaluation { step: 1, eval_loss: 3.0, measures: Measures::default() });
        let lines = [
            r#"{"step":1,"loss":1.5,"grad_norm":2.0,"lr":0.0,"tokens":9,"seconds":0.25}"#,
            r#"{"step":1,"eval_loss":3.0}"#,
        ];
        let saved = lines.join("\n") + "\n";
        assert_eq!(log(folder, None, &[step(1), evaluation]), (saved.clone(), 0));
        assert_eq!(log(folder, Some((1, true)), &[evaluation]), (saved.clone(), 0));
        let unbroken = log(folder, Some((1, false)), &[step(2)]);
        let (longer, _) = log(folder, Some((2, false)), &[step(3)]);
        for killed_at in saved.len()..=longer.len() {
            fs::write(folder.join(FILE), &longer[..killed_at]).unwrap();
            assert_eq!(log(folder, Some((1, false)), &[step(2)]), unbroken);
        }
        assert_eq!(log(folder, None, &[]), (String::new(), 0));
    }

    #[test]
    fn what_a_user_wrote_into_the_log_is_never_dropped() {
        for note in ["a note\n", "a note", "{\"step\":2,\"eval_loss\":3.0,\"bleu\":0.5}\n"] {
            let folder = tempfile::tempdir().unwrap();
            let (first, _) = log(folder.path(), None, &[step(1)]);
            let edited = log(folder.path(), Some((1, false)), &[step(2)]).0 + note;
            fs::write(folder.path().join(FILE), &edited).unwrap();
            assert_eq!(log(folder.path(), Some((1, false)), &[]), (first, 1));
            assert_eq!(fs::read_to_string(folder.path().join("metrics.jsonl.kept")).unwrap(), edited);
        }
    }
}
