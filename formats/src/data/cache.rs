//! The folder of token stores. Entries appear whole or not at all, and one that is open outlives its removal.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ftc_ir::{Diagnostic, Result};
use tempfile::TempPath;

use super::store::Store;
use crate::files;

const MOST_ENTRIES: usize = 32;
const MOST_BYTES: u64 = 8 << 30;
/// An unfinished entry that nothing has written to for this long belongs to a process that died.
const ABANDONED: Duration = Duration::from_secs(3600);
const FINISHED: &str = "tokens";
const UNFINISHED: &str = "partial";

/// `FTC_CACHE`, else `ftc` in `XDG_CACHE_HOME`, else `~/.cache/ftc`.
pub fn default_cache_dir() -> PathBuf {
    files::variable("FTC_CACHE").unwrap_or_else(|| files::user_cache().join("ftc"))
}

pub struct Entry {
    folder: PathBuf,
    pub path: PathBuf,
}

/// A file to build an entry in.
pub struct Draft {
    pub file: File,
    /// `None` for a file outside the cache, which goes when it is closed.
    pub path: Option<TempPath>,
}

impl Entry {
    pub fn new(cache_dir: &Path, key: &str) -> Self {
        let folder = cache_dir.join("tokens");
        Self { path: folder.join(format!("{key}.{FINISHED}")), folder }
    }

    pub fn load(&self) -> Option<Store> {
        let store = Store::open(File::open(&self.path).ok()?)?;
        // The time only orders pruning, so a read-only cache serves without it.
        let _ = store.file.set_modified(SystemTime::now());
        Some(store)
    }

    pub fn draft(&self) -> Result<Draft> {
        let suffix = format!(".{UNFINISHED}");
        match fs::create_dir_all(&self.folder)
            .and_then(|()| tempfile::Builder::new().suffix(&suffix).tempfile_in(&self.folder))
        {
            Ok(named) => {
                let (file, path) = named.into_parts();
                Ok(Draft { file, path: Some(path) })
            }
            Err(error) => tempfile::tempfile()
                .map(|file| Draft { file, path: None })
                .map_err(|_| unwritable(&self.folder, &error)),
        }
    }

    /// Moves a finished draft into place. If that fails, the caller still holds the open file.
    pub fn publish(&self, draft: TempPath) {
        if draft.persist(&self.path).is_ok() {
            self.prune();
        }
    }

    /// Removes the least recently used of the other entries, until the cache is within its limits.
    fn prune(&self) {
        let mut entries: Vec<_> = (fs::read_dir(&self.folder).into_iter().flatten().flatten())
            .filter_map(|entry| {
                let metadata = entry.metadata().ok()?;
                Some((entry.path() != self.path, Reverse(metadata.modified().ok()?), metadata.len(), entry.path()))
            })
            .collect();
        entries.sort();
        let (mut count, mut bytes) = (0, 0);
        for (is_other, Reverse(used), size, path) in entries {
            let is_surplus = match path.extension().and_then(|ending| ending.to_str()) {
                Some(FINISHED) => {
                    (count, bytes) = (count + 1, bytes + size);
                    is_other && (count > MOST_ENTRIES || bytes > MOST_BYTES)
                }
                Some(UNFINISHED) => used.elapsed().is_ok_and(|idle| idle > ABANDONED),
                _ => false,
            };
            if is_surplus {
                // Another process may have been first.
                let _ = fs::remove_file(path);
            }
        }
    }
}

pub fn unwritable(folder: &Path, error: &std::io::Error) -> Diagnostic {
    Diagnostic::io("write the tokenized data to", folder, error)
        .with_remedy("set FTC_CACHE to a writable folder with room for 8 bytes a token")
}
