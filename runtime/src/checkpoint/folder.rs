//! The folder of checkpoints. Each comes and goes by one rename, so a kill at any moment leaves only whole ones
//! under their names.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use ftc_ir::{Diagnostic, Result};

const PUBLISHED: &str = "";
/// Being written or being removed.
const PARTIAL: &str = ".partial";
/// Moved aside for a new checkpoint of the same step. It counts until that one is in place.
const REPLACED: &str = ".replaced";

#[derive(Clone, Debug)]
pub struct Folder(PathBuf);

impl Folder {
    pub const fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    fn entry(&self, step: usize, suffix: &str) -> PathBuf {
        self.0.join(format!("step-{step}{suffix}"))
    }

    pub fn draft(&self, step: usize) -> PathBuf {
        self.entry(step, PARTIAL)
    }

    pub fn checkpoint(&self, step: usize) -> PathBuf {
        let [published, replaced] = [PUBLISHED, REPLACED].map(|suffix| self.entry(step, suffix));
        if !published.exists() && replaced.exists() { replaced } else { published }
    }

    /// The steps that have an entry with one of `suffixes`, newest first.
    fn list(&self, suffixes: &[&str]) -> io::Result<Vec<usize>> {
        let mut steps = Vec::new();
        for entry in fs::read_dir(&self.0)? {
            let name = entry?.file_name();
            steps.extend(suffixes.iter().find_map(|suffix| {
                let digits = name.to_str()?.strip_prefix("step-")?.strip_suffix(suffix)?;
                digits.parse::<usize>().ok().filter(|step| step.to_string() == digits)
            }));
        }
        steps.sort_unstable_by(|a, b| b.cmp(a));
        steps.dedup();
        Ok(steps)
    }

    /// The steps that have a checkpoint, newest first.
    pub fn steps(&self) -> Result<Vec<usize>> {
        match self.list(&[PUBLISHED, REPLACED]) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            listed => listed.map_err(|error| Diagnostic::io("list", &self.0, &error)),
        }
    }

    /// Clears away what unfinished saves have left. What resists is harmless, and is tried again at the next save.
    pub fn tidy(&self) {
        for step in self.list(&[PARTIAL, REPLACED]).unwrap_or_default() {
            let [published, partial, replaced] = [PUBLISHED, PARTIAL, REPLACED].map(|suffix| self.entry(step, suffix));
            remove(&partial);
            if published.exists() {
                remove(&replaced);
            } else {
                _ = fs::rename(replaced, published);
            }
        }
    }

    /// Makes an empty draft.
    pub fn begin(&self, step: usize) -> Result<()> {
        if !self.0.is_dir() {
            fs::create_dir_all(&self.0).map_err(|error| Diagnostic::io("create", &self.0, &error))?;
            sync(&self.0.join(".."))?;
        }
        self.tidy();
        let draft = self.draft(step);
        fs::create_dir(&draft).map_err(|error| Diagnostic::io("create", &draft, &error))
    }

    /// Turns the draft, whose files are on the disk, into the checkpoint of its step.
    pub fn publish(&self, step: usize) -> Result<()> {
        let [published, draft, replaced] = [PUBLISHED, PARTIAL, REPLACED].map(|suffix| self.entry(step, suffix));
        sync(&draft)?;
        if published.symlink_metadata().is_ok() {
            rename(&published, &replaced)?;
        }
        rename(&draft, &published)?;
        sync(&self.0)?;
        remove(&replaced);
        Ok(())
    }

    pub fn discard(&self, step: usize) -> Result<()> {
        let partial = self.entry(step, PARTIAL);
        rename(&self.checkpoint(step), &partial)?;
        remove(&partial);
        Ok(())
    }
}

fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).map_err(|error| Diagnostic::io("rename", from, &error))
}

fn remove(path: &Path) {
    _ = fs::remove_dir_all(path).or_else(|_| fs::remove_file(path));
}

fn sync(folder: &Path) -> Result<()> {
    File::open(folder).and_then(|folder| folder.sync_all()).map_err(|error| Diagnostic::io("flush", folder, &error))
}
