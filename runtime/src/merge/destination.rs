//! The folder that a merge goes to. It appears whole or not at all, and replaces nothing but an earlier merge.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ftc_ir::job::ModelSource;
use ftc_ir::{Diagnostic, Plan, Result};

use crate::checkpoint::FolderLock;
use crate::export::{self, remove_folder};

/// It lists the names that the merge wrote, so that whatever the user has put beside them can be told apart.
const MARK: &str = ".ftc-merge";
const ANOTHER: &str = "merge into another folder";

pub struct Destination {
    /// Absolute, with no link in it.
    path: PathBuf,
    overwrite: bool,
    /// Beside `path`. It holds the new merge until that is whole, and then the old one until that is removed.
    workshop: PathBuf,
    _lock: FolderLock,
}

/// Sorted, and empty if there is no such folder.
fn names_in(folder: &Path) -> Result<Vec<String>> {
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    let mut names = match fs::read_dir(folder).and_then(|entries| entries.map(name).collect()) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        listed => listed.map_err(|error| Diagnostic::io("list", folder, &error))?,
    };
    names.sort();
    Ok(names)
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

/// Checks that taking the place of `path` loses nothing but what the user has given up.
fn check_free(path: &Path, overwrite: bool) -> Result<()> {
    let place = path.display();
    if path.exists() && !path.is_dir() {
        return Err(Diagnostic::new(format!("{place} is a file"), ANOTHER));
    }
    let (names, written) = (names_in(path)?, ftc_formats::read_text(&path.join(MARK)).unwrap_or_default());
    if let Some(other) = names.iter().find(|name| *name != MARK && !written.lines().any(|own| own == *name)) {
        let cause = format!("{place} holds `{other}`, which no merge wrote");
        return Err(Diagnostic::new(cause, "name a new or an empty folder"));
    }
    if !names.is_empty() && !overwrite {
        let remedy = format!("replace it with `--overwrite`, or {ANOTHER}");
        return Err(Diagnostic::new(format!("{place} already holds a merged model"), remedy));
    }
    Ok(())
}

/// Checks that `path` is no part of what the merge reads, and that a folder can be renamed to it.
fn check_place(plan: &Plan, root: &Path, path: &Path) -> Result<()> {
    let (place, real) = (path.display(), |folder: PathBuf| folder.canonicalize().ok());
    if matches!(&plan.model.source, ModelSource::Folder(base) if real(root.join(base)).is_some_and(|base| base == path))
    {
        return Err(Diagnostic::new(format!("{place} is the base model"), ANOTHER));
    }
    if real(export::folder(plan, root)).is_some_and(|export| path.starts_with(export)) {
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
    pub fn claim(plan: &Plan, root: &Path, folder: &Path, overwrite: bool) -> Result<Self> {
        let path = std::path::absolute(folder).and_then(|path| resolve(&path));
        let path = path.map_err(|error| Diagnostic::io("find", folder, &error).with_remedy(ANOTHER))?;
        check_place(plan, root, &path)?;
        check_free(&path, overwrite)?;
        let workshop = path.with_added_extension("ftc-merging");
        let lock = FolderLock::acquire(&workshop).map_err(|error| match error.field {
            Some(_) => Diagnostic::new(format!("another merge is writing to {}", path.display()), "wait for it to end"),
            None => error,
        })?;
        let destination = Self { path, overwrite, workshop, _lock: lock };
        // A merge that was killed has left these.
        [destination.draft(), destination.replaced()].iter().try_for_each(|left| remove_folder(left))?;
        fs::create_dir(destination.draft()).map_err(|error| Diagnostic::io("create", &destination.draft(), &error))?;
        Ok(destination)
    }

    /// Where to write the files.
    pub fn draft(&self) -> PathBuf {
        self.workshop.join("draft")
    }

    fn replaced(&self) -> PathBuf {
        self.workshop.join("replaced")
    }

    pub fn commit(self) -> Result<()> {
        let (draft, failed) = (self.draft(), |error| Diagnostic::io("create", &self.path, &error));
        fs::write(draft.join(MARK), names_in(&draft)?.join("\n") + "\n").map_err(failed)?;
        // A large merge takes long enough for files to have been put there meanwhile.
        check_free(&self.path, self.overwrite)?;
        if self.path.exists() {
            fs::rename(&self.path, self.replaced()).map_err(failed)?;
        }
        fs::rename(draft, &self.path).map_err(failed).inspect_err(|_| _ = fs::rename(self.replaced(), &self.path))
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        // Whatever stays is removed by the next merge to the same place.
        [self.draft(), self.replaced()].iter().for_each(|folder| _ = remove_folder(folder));
        _ = fs::remove_file(self.workshop.join(".lock")).and_then(|()| fs::remove_dir(&self.workshop));
    }
}
