//! The folder that `ftc merge` or `ftc export` writes. It replaces nothing but an earlier result of the same command.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ftc_formats::owned::{self, EXPORT_MARK, MERGE_MARK};
use ftc_ir::job::ModelSource;
use ftc_ir::{Diagnostic, Plan, Result};

use super::Staging;
use crate::event::{Event, Observer};
use crate::export;

const ANOTHER: &str = "choose another folder";

/// The command that writes a folder.
#[derive(Clone, Copy)]
pub struct Kind {
    pub(super) name: &'static str,
    mark: &'static str,
    /// The ending of the folder that it works in.
    pub(super) ending: &'static str,
}

impl Kind {
    pub const MERGE: Self = Self { name: "merge", mark: MERGE_MARK, ending: "ftc-merging" };
    pub const EXPORT: Self = Self { name: "export", mark: EXPORT_MARK, ending: "ftc-exporting" };
}

pub struct Destination {
    /// Absolute, with no link in it.
    path: PathBuf,
    kind: Kind,
    overwrite: bool,
    staging: Staging,
}

/// Follows the links in as much of `path` as exists.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    match (path.canonicalize(), path.parent().zip(path.file_name())) {
        (Err(error), Some((parent, name))) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => {
            Ok(resolve(parent)?.join(name))
        }
        (resolved, _) => resolved,
    }
}

/// Absolute, with no link in it.
pub fn resolved(path: &Path) -> Result<PathBuf> {
    let real = std::path::absolute(path).and_then(|path| resolve(&path));
    real.map_err(|error| Diagnostic::io("find", path, &error).with_remedy(ANOTHER))
}

/// Checks that `path` is new or empty, or holds an earlier result that the user has given up.
fn check_free(path: &Path, Kind { name, mark, .. }: Kind, overwrite: bool) -> Result<()> {
    let place = path.display();
    if path.exists() && !path.is_dir() {
        return Err(Diagnostic::new(format!("{place} is a file"), ANOTHER));
    }
    let first = match fs::read_dir(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        listed => {
            listed.map_err(|error| Diagnostic::io("list", path, &error))?.flatten().map(|it| it.file_name()).min()
        }
    };
    match first {
        Some(other) if ftc_formats::read_text(&path.join(mark)).is_err() => {
            let cause = format!("{place} holds `{}`, which no {name} wrote", other.display());
            Err(Diagnostic::new(cause, "name a new or an empty folder"))
        }
        Some(_) if !overwrite => {
            let remedy = format!("replace it with `--overwrite`, or {ANOTHER}");
            Err(Diagnostic::new(format!("{place} already holds an earlier {name}"), remedy))
        }
        _ => Ok(()),
    }
}

/// Checks that `path` is no part of what the command reads, and that a folder can be renamed to it.
pub fn check_place(plan: &Plan, root: &Path, path: &Path) -> Result<()> {
    let (place, real) = (path.display(), |folder: PathBuf| folder.canonicalize().ok());
    if matches!(&plan.model.source, ModelSource::Folder(base) if real(root.join(base)).is_some_and(|base| base == path))
    {
        return Err(Diagnostic::new(format!("{place} is the base model"), ANOTHER));
    }
    let planned = |name: &&str| resolve(&std::path::absolute(root.join(&plan.output.dir).join(name)).ok()?).ok();
    if export::FOLDERS.iter().filter_map(planned).any(|export| path.starts_with(export)) {
        return Err(Diagnostic::new(
            format!("{place} belongs to the run's result, which the next run replaces"),
            ANOTHER,
        ));
    }
    let disk = |folder: &Path| folder.metadata().ok().map(|folder| folder.dev());
    let is_mounted = disk(path).is_some() && disk(path) != path.parent().and_then(disk);
    if is_mounted || real(".".into()).is_some_and(|current| current == path) {
        let what = if is_mounted { "a mount point" } else { "the current folder" };
        return Err(Diagnostic::new(
            format!("{place} is {what}, and cannot be replaced"),
            "name a new folder inside it",
        ));
    }
    Ok(())
}

impl Destination {
    pub fn claim(plan: &Plan, root: &Path, folder: &Path, kind: Kind, overwrite: bool) -> Result<Self> {
        let path = resolved(folder)?;
        check_place(plan, root, &path)?;
        check_free(&path, kind, overwrite)?;
        Ok(Self { staging: Staging::beside(&path, kind)?, path, kind, overwrite })
    }

    /// Where to write the files, and last the mark.
    pub fn draft(&self) -> PathBuf {
        self.staging.draft()
    }

    pub fn commit(self, observer: Observer) -> Result<()> {
        // A large model takes long enough for files to have been put there meanwhile.
        check_free(&self.path, self.kind, self.overwrite)?;
        let warnings = owned::install(&self.draft(), &self.path, self.kind.mark)?;
        warnings.into_iter().for_each(|warning| observer(Event::Warning(warning)));
        Ok(())
    }
}
