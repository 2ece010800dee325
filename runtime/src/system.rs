//! What the standard library does not tell of the process and its disks.

use std::ffi::CString;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The bytes that this user can still write to the file system of `path`. `None` if that does not say.
pub fn free_disk_space(path: &Path) -> Option<usize> {
    let (path, mut stat) = (CString::new(path.as_os_str().as_bytes()).ok()?, MaybeUninit::uninit());
    // SAFETY: the path ends in a NUL, and the call has filled `stat` if it returns 0.
    let stat = unsafe { (libc::statvfs(path.as_ptr(), stat.as_mut_ptr()) == 0).then(|| stat.assume_init()) }?;
    // Some network and FUSE file systems report no blocks at all.
    (stat.f_blocks > 0).then(|| (stat.f_bavail as usize).saturating_mul(stat.f_frsize as usize))
}

/// Whether the process ignores SIGHUP, as it does under `nohup`.
pub fn ignores_hangups() -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only writes the current one to it.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &raw mut current) == 0 && current.sa_sigaction == libc::SIG_IGN
    }
}
