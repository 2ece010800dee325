//! `metrics.jsonl`: a line for each step and each evaluation.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use ftc_ir::{Diagnostic, Result};
use serde::{Deserialize, Serialize};

pub const FILE: &str = "metrics.jsonl";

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

/// How well the model orders responses, as means over records.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Preference {
    pub reward_margin: f64,
    pub ranking_accuracy: f64,
}

pub struct Metrics {
    path: PathBuf,
    file: File,
    text: Vec<u8>,
}

/// The length of the whole lines up to the end of step `last`.
fn length_through(file: &File, last: usize) -> io::Result<u64> {
    let (mut reader, mut line, mut length) = (BufReader::new(file), Vec::new(), 0);
    while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        if let Ok(Line::Step { step, .. } | Line::Evaluation { step, .. }) = serde_json::from_slice(&line)
            && step > last
        {
            break;
        }
        length += line.len() as u64;
        line.clear();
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
        Ok(Self { path, file, text: Vec::new() })
    }

    /// One write for the whole line, so that a reader does not meet half of it.
    pub fn append(&mut self, line: Line) -> Result<()> {
        self.text.clear();
        serde_json::to_writer(&mut self.text, &line).map_err(Diagnostic::bug)?;
        self.text.push(b'\n');
        self.file.write_all(&self.text).map_err(|error| Diagnostic::io("write", &self.path, &error))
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
