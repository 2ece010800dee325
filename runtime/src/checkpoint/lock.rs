//! One writer for an output folder.

use std::fs::{self, File, TryLockError};
use std::path::Path;

use ftc_ir::{Diagnostic, Result};

const FILE: &str = ".lock";
const NO_LOCKS: [i32; 3] = [libc::ENOSYS, libc::EOPNOTSUPP, libc::ENOLCK];

/// The right to write to a folder. The system takes it back when the process ends, however it ends.
#[derive(Debug)]
pub struct FolderLock(File);

impl FolderLock {
    /// Makes the folder if need be. The file `.lock` in it must stay: a new one would be a second lock.
    pub fn acquire(dir: &Path) -> Result<Self> {
        fs::create_dir_all(dir).map_err(|error| Diagnostic::io("create", dir, &error))?;
        let path = dir.join(FILE);
        let file = File::options().append(true).create(true).open(&path);
        let file = file.map_err(|error| Diagnostic::io("create", &path, &error))?;
        Self::after(file.try_lock(), file, dir)
    }

    fn after(attempt: Result<(), TryLockError>, file: File, dir: &Path) -> Result<Self> {
        match attempt {
            Ok(()) => Ok(Self(file)),
            // Some clusters' file systems have no locks. A run is then unguarded, which is better than none.
            Err(TryLockError::Error(error)) if error.raw_os_error().is_some_and(|code| NO_LOCKS.contains(&code)) => {
                Ok(Self(file))
            }
            Err(TryLockError::WouldBlock) => Err(Diagnostic::new(
                format!("another run is writing to {}", dir.display()),
                "wait for that run to end, or give this one an `output.dir` of its own",
            )
            .in_field("output.dir")),
            Err(TryLockError::Error(error)) => Err(Diagnostic::io("lock", &dir.join(FILE), &error)),
        }
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        // Closing is not enough: a child process that another thread is starting holds a copy of the file.
        _ = self.0.unlock();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_system_with_no_locks_is_used_but_a_failing_one_is_not() {
        for (code, goes_on) in
            [(libc::ENOSYS, true), (libc::EOPNOTSUPP, true), (libc::ENOLCK, true), (libc::EIO, false)]
        {
            let attempt = Err(TryLockError::Error(std::io::Error::from_raw_os_error(code)));
            assert_eq!(FolderLock::after(attempt, tempfile::tempfile().unwrap(), Path::new("out")).is_ok(), goes_on);
        }
    }
}
