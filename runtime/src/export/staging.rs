//! The folder beside a result in which a command builds it.

use std::fs;
use std::path::{Path, PathBuf};

use ftc_formats::owned;
use ftc_ir::{Diagnostic, Result};

use super::Kind;
use crate::checkpoint::FolderLock;

pub struct Staging {
    folder: PathBuf,
    _lock: FolderLock,
}

impl Staging {
    pub fn beside(path: &Path, kind: Kind) -> Result<Self> {
        let folder = path.with_added_extension(kind.ending);
        let lock = FolderLock::acquire(&folder).map_err(|error| match error.field {
            Some(_) => {
                Diagnostic::new(format!("another {} is writing to {}", kind.name, path.display()), "wait for it to end")
            }
            None => error,
        })?;
        let staging = Self { folder, _lock: lock };
        owned::new_draft(&staging.draft()).map(|()| staging)
    }

    /// For a result that is a folder.
    pub fn draft(&self) -> PathBuf {
        self.folder.join("draft")
    }

    /// For one that is a file.
    pub fn file(&self) -> PathBuf {
        self.folder.join("draft.part")
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // A draft that stays is removed by the next command for the same place.
        _ = (owned::remove_draft(&self.draft()), fs::remove_file(self.file()));
        _ = fs::remove_file(self.folder.join(".lock")).and_then(|()| fs::remove_dir(&self.folder));
    }
}
