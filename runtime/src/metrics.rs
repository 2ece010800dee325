//! `metrics.jsonl`: a line for each step and each evaluation. TensorBoard gets the same figures.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use ftc_formats::tensorboard::EventFile;
use ftc_ir::{Diagnostic, Result};
use serde::{Deserialize, Serialize};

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
        preference: Option<Preference>,
    },
    Evaluation {
        step: usize,
        eval_loss: f64,
        #[serde(flatten)]
        preference: Option<Preference>,
    },
}

impl Line {
    const fn seconds(self) -> f64 {
        if let Self::Step { seconds, .. } = self { seconds } else { 0.0 }
    }

    /// The tags are those of `transformers`' trainer where it has one, so that runs of both share a chart.
    fn plot(self, events: &mut EventFile, time: f64) -> Result<()> {
        let (step, group, mut scalars, preference) = match self {
            Self::Step { step, loss, grad_norm, lr, tokens, seconds, preference } => {
                let rate = ("tokens_per_second", tokens as f64 / seconds);
                (step, "train", vec![("loss", loss), ("grad_norm", grad_norm), ("learning_rate", lr), rate], preference)
            }
            Self::Evaluation { step, eval_loss, preference } => (step, "eval", vec![("loss", eval_loss)], preference),
        };
        if let Some(Preference { reward_margin, ranking_accuracy }) = preference {
            scalars.extend([("reward_margin", reward_margin), ("ranking_accuracy", ranking_accuracy)]);
        }
        events.append(time, step, scalars.into_iter().map(|(name, value)| (format!("{group}/{name}"), value as f32)))
    }
}

/// How well the model orders responses, as means over records.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Preference {
    pub reward_margin: f64,
    pub ranking_accuracy: f64,
}

/// The losses that a run has logged, each with its step.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Losses {
    /// Of every step.
    pub training: Vec<(usize, f64)>,
    /// Of every evaluation. One before the first step has step 0.
    pub evaluation: Vec<(usize, f64)>,
}

impl Losses {
    /// From the output folder `folder`. They are empty if no run has begun there.
    #[doc(hidden)]
    pub fn read(folder: &Path) -> Result<Self> {
        Self::gather(folder, Vec::push)
    }

    /// Only the last of each kind, which takes no memory however long the run was.
    pub(crate) fn last(folder: &Path) -> Result<Self> {
        Self::gather(folder, |kept, point| *kept = vec![point])
    }

    fn gather(folder: &Path, keep: impl Fn(&mut Vec<(usize, f64)>, (usize, f64))) -> Result<Self> {
        let mut losses = Self::default();
        each_line(&folder.join(FILE), |line| {
            match line {
                Line::Step { step, loss, .. } => keep(&mut losses.training, (step, loss)),
                Line::Evaluation { step, eval_loss, .. } => keep(&mut losses.evaluation, (step, eval_loss)),
            }
            Ok(())
        })?;
        Ok(losses)
    }
}

/// Passes over whatever is not a line of ours, such as the half of one that is being written.
fn each_line(path: &Path, mut visit: impl FnMut(Line) -> Result<()>) -> Result<()> {
    let unreadable = |error| Diagnostic::io("read", path, &error);
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        opened => opened.map_err(unreadable)?,
    };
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

pub struct Metrics {
    path: PathBuf,
    file: File,
    text: Vec<u8>,
    events: EventFile,
}

/// The length of the whole lines up to the end of step `last`.
fn length_through(file: &File, last: usize) -> io::Result<u64> {
    let (mut reader, mut line, mut read, mut length) = (BufReader::new(file), Vec::new(), 0, 0);
    while next_piece(&mut reader, &mut line)? {
        if let Ok(Line::Step { step, .. } | Line::Evaluation { step, .. }) = serde_json::from_slice(&line)
            && step > last
        {
            break;
        }
        read += line.len() as u64;
        if line.ends_with(b"\n") {
            length = read;
        }
    }
    Ok(length)
}

impl Metrics {
    /// Opens the file for the steps after `resumed`, dropping the lines of those that will run again.
    pub fn open(folder: &Path, resumed: Option<usize>) -> Result<Self> {
        let path = folder.join(FILE);
        let open = || {
            let file = OpenOptions::new().read(true).append(true).create(true).open(&path)?;
            file.set_len(resumed.map_or(Ok(0), |last| length_through(&file, last))?)?;
            Ok(file)
        };
        let file = open().map_err(|error| Diagnostic::io("open", &path, &error))?;
        let events = replay(&path, &folder.join(TENSORBOARD))?;
        Ok(Self { path, file, text: Vec::new(), events })
    }

    /// One write for the whole line, so that a reader does not meet half of it.
    pub fn append(&mut self, line: Line) -> Result<()> {
        self.text.clear();
        serde_json::to_writer(&mut self.text, &line).map_err(Diagnostic::bug)?;
        self.text.push(b'\n');
        self.file.write_all(&self.text).map_err(|error| Diagnostic::io("write", &self.path, &error))?;
        line.plot(&mut self.events, now())
    }

    /// Puts the lines on disk, ahead of a checkpoint that counts on them.
    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(|error| Diagnostic::io("write", &self.path, &error))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const fn step(step: usize) -> Line {
        Line::Step { step, loss: 1.5, grad_norm: 2.0, lr: 0.0, tokens: 9, seconds: 0.25, preference: None }
    }

    #[test]
    fn resuming_keeps_the_saved_steps_and_nothing_after_them() {
        let folder = tempfile::tempdir().unwrap();
        let read = || fs::read_to_string(folder.path().join(FILE)).unwrap();
        let mut metrics = Metrics::open(folder.path(), None).unwrap();
        metrics.append(step(1)).unwrap();
        metrics.append(Line::Evaluation { step: 1, eval_loss: 3.0, preference: None }).unwrap();
        let saved = read();
        let lines = [
            r#"{"step":1,"loss":1.5,"grad_norm":2.0,"lr":0.0,"tokens":9,"seconds":0.25}"#,
            r#"{"step":1,"eval_loss":3.0}"#,
        ];
        assert_eq!(saved, lines.join("\n") + "\n");
        metrics.append(step(2)).unwrap();
        let unbroken = read();
        metrics.append(step(3)).unwrap();

        let longer = read();
        for killed_at in saved.len()..=longer.len() {
            fs::write(folder.path().join(FILE), &longer[..killed_at]).unwrap();
            Metrics::open(folder.path(), Some(1)).unwrap().append(step(2)).unwrap();
            assert_eq!(read(), unbroken);
        }

        Metrics::open(folder.path(), None).unwrap();
        assert_eq!(read(), "");
    }
}
