//! The folder of checkpoints. Each comes and goes by one rename, so a kill at any moment leaves only whole ones
//! under their names.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use ftc_formats::owned::{self, rename, sync};
use ftc_ir::{Diagnostic, Result};

use super::manifest::{self, Manifest};
use super::shard;

const PUBLISHED: &str = "";
/// Being written or being removed.
const PARTIAL: &str = ".partial";
/// Moved aside for a new checkpoint of the same step. It counts until that one is in place.
const REPLACED: &str = ".replaced";
/// The first of a run that overwrites another. From the moment that it has this name, no other checkpoint counts.
const FIRST: &str = ".first";
/// The log of a run that is being overwritten. It goes with that run's checkpoints.
const REPLACED_LOG: &str = ".replaced-metrics";

#[derive(Clone, Debug)]
pub struct Folder(PathBuf);

impl Folder {
    pub const fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn replaced_log(&self) -> PathBuf {
        self.0.join(REPLACED_LOG)
    }

    fn entry(&self, step: usize, suffix: &str) -> PathBuf {
        self.0.join(format!("step-{step}{suffix}"))
    }

    pub fn draft(&self, step: usize) -> PathBuf {
        self.entry(step, PARTIAL)
    }

    pub fn checkpoint(&self, step: usize) -> PathBuf {
        let found = [FIRST, PUBLISHED, REPLACED].map(|suffix| self.entry(step, suffix));
        found.into_iter().find(|path| is_checkpoint(path)).unwrap_or_else(|| self.entry(step, PUBLISHED))
    }

    /// The steps that have an entry with one of `suffixes`, newest first. Only a draft may lack a checkpoint's files.
    fn list(&self, suffixes: &[&str]) -> Result<Vec<usize>> {
        let paths = fs::read_dir(&self.0).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let paths: io::Result<Vec<PathBuf>> = match paths {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            listed => listed,
        };
        let step = |path: &PathBuf, suffix: &str| {
            let digits = path.file_name()?.to_str()?.strip_prefix("step-")?.strip_suffix(suffix)?;
            let step = digits.parse::<usize>().ok().filter(|step| step.to_string() == digits)?;
            (suffix == PARTIAL || is_checkpoint(path)).then_some(step)
        };
        let paths = paths.map_err(|error| Diagnostic::io("list", &self.0, &error))?;
        let mut steps = Vec::from_iter(paths.iter().filter_map(|path| suffixes.iter().find_map(|it| step(path, it))));
        steps.sort_unstable_by(|a, b| b.cmp(a));
        steps.dedup();
        Ok(steps)
    }

    /// The steps that have a checkpoint, newest first.
    pub fn steps(&self) -> Result<Vec<usize>> {
        let first = self.list(&[FIRST])?;
        if first.is_empty() { self.list(&[PUBLISHED, REPLACED]) } else { Ok(first) }
    }

    /// Finishes or clears away what interrupted saves have left.
    pub fn tidy(&self) -> Result<()> {
        self.list(&[PARTIAL])?.into_iter().try_for_each(|step| self.remove_draft(step))?;
        for step in self.list(&[REPLACED])? {
            match is_checkpoint(&self.entry(step, PUBLISHED)) {
                true => self.remove(step, REPLACED)?,
                false => self.put_in_place(step, REPLACED)?,
            }
        }
        self.list(&[FIRST])?.into_iter().try_for_each(|step| self.clear().and_then(|()| self.put_in_place(step, FIRST)))
    }

    /// Removes the published checkpoints, and the log that was kept for them.
    pub fn clear(&self) -> Result<()> {
        self.list(&[PUBLISHED])?.into_iter().rev().try_for_each(|step| self.discard(step))?;
        owned::remove_file(&self.replaced_log())
    }

    /// Makes an empty draft.
    pub fn begin(&self, step: usize) -> Result<()> {
        if !self.0.is_dir() {
            fs::create_dir_all(&self.0).map_err(|error| Diagnostic::io("create", &self.0, &error))?;
            sync(&self.0.join(".."))?;
        }
        self.tidy()?;
        let draft = self.draft(step);
        fs::create_dir(&draft).map_err(|error| Diagnostic::io("create", &draft, &error))
    }

    /// Turns the draft, whose files are on the disk, into the checkpoint of its step; or into the only checkpoint, if
    /// it `overwrites` another run.
    pub fn publish(&self, step: usize, overwrites: bool) -> Result<()> {
        let (draft, published) = (self.draft(step), self.entry(step, PUBLISHED));
        sync(&draft)?;
        if overwrites {
            self.move_to(&draft, step, FIRST)?;
        } else {
            if is_checkpoint(&published) {
                self.move_to(&published, step, REPLACED)?;
            }
            self.put_in_place(step, PARTIAL)?;
        }
        // The checkpoint counts by now. What resists is tried again at the next save.
        _ = self.tidy();
        Ok(())
    }

    pub fn discard(&self, step: usize) -> Result<()> {
        self.remove(step, PUBLISHED)
    }

    fn put_in_place(&self, step: usize, suffix: &str) -> Result<()> {
        self.move_to(&self.entry(step, suffix), step, PUBLISHED)
    }

    /// Whatever has the name already is no checkpoint, and so is the user's.
    fn move_to(&self, from: &Path, step: usize, suffix: &str) -> Result<()> {
        let to = self.entry(step, suffix);
        if to.symlink_metadata().is_ok() {
            owned::set_aside(&to)?;
        }
        rename(from, &to).and_then(|()| sync(&self.0))
    }

    /// A checkpoint that has been changed since it was saved is set aside instead.
    fn remove(&self, step: usize, suffix: &str) -> Result<()> {
        let path = self.entry(step, suffix);
        if path.is_symlink() || !Manifest::read(&path, Some(step)).is_ok_and(|manifest| manifest.is_untouched(&path)) {
            return owned::set_aside(&path).map(drop);
        }
        self.move_to(&path, step, PARTIAL).and_then(|()| self.remove_draft(step))
    }

    /// Files that a user has put beside a checkpoint's own return to the step's folder, if that name is free.
    fn remove_draft(&self, step: usize) -> Result<()> {
        let (draft, published) = (self.draft(step), self.entry(step, PUBLISHED));
        if draft.symlink_metadata().is_ok_and(|stat| stat.is_dir()) {
            owned::remove_draft(&draft.join(manifest::DESCRIPTION))?;
            for entry in fs::read_dir(&draft).into_iter().flatten().flatten() {
                if entry.file_name().to_str().is_some_and(|name| manifest::is_file(name) || shard::is_file(name)) {
                    owned::remove_file(&entry.path())?;
                }
            }
            if fs::remove_dir(&draft).is_ok()
                || published.symlink_metadata().is_err() && rename(&draft, &published).is_ok()
            {
                return Ok(());
            }
        }
        owned::set_aside(&draft).map(drop)
    }
}

/// Whether `path` is a checkpoint, whole or not.
pub fn is_checkpoint(path: &Path) -> bool {
    path.join(manifest::FILE).exists() || shard::path_of(path, 0).exists()
}
