//! One writer for an output folder.

use std::fs::{self, File, TryLockError};
use std::path::Path;

use ftc_ir::{Diagnostic, Result};

/// The right to write to a folder. The system takes it back when the process ends, however it ends.
#[derive(Debug)]
pub struct FolderLock(File);

impl FolderLock {
    /// Makes the folder if need be. The file `.lock` in it must stay: a new one would be a second lock.
    pub fn acquire(dir: &Path) -> Result<Self> {
        fs::create_dir_all(dir).map_err(|error| Diagnostic::io("create", dir, &error))?;
        let path = dir.join(".lock");
        let file = File::options().append(true).create(true).open(&path);
        let file = file.map_err(|error| Diagnostic::io("create", &path, &error))?;
        match file.try_lock() {
            Ok(()) => Ok(Self(file)),
            Err(TryLockError::WouldBlock) => Err(Diagnostic::new(
                format!("another run is writing to {}", dir.display()),
                "wait for that run to end, or give this one an `output.dir` of its own",
            )
            .in_field("output.dir")),
            Err(TryLockError::Error(error)) => Err(Diagnostic::io("lock", &path, &error)),
        }
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        // Closing is not enough: a child process that another thread is starting holds a copy of the file.
        _ = self.0.unlock();
    }
}
