//! A file that is being downloaded.
//!
//! Locks cannot be trusted on a cluster's file system, so no two processes write to one. Each has a folder
//! `ETAG.PROCESS.RANDOM.HOST`, which holds the bytes and a mark for each range that has come. A later download takes over
//! the folder of a process that has ended by renaming it, which only one can do.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ring::digest::{Context, SHA256};

const RANGE_BYTES: u64 = 32 << 20;
const BYTES: &str = "bytes";
const MARKS: &str = "ranges";
/// No process has this number, so it stands for one that has given up.
const NO_PROCESS: u32 = 0;
/// After this long with no new byte, another machine's download counts as ended.
const STALE: Duration = Duration::from_secs(1800);

pub struct Partial<'a> {
    parent: &'a Path,
    folder: PathBuf,
    etag: &'a str,
    pub file: File,
    marks: File,
}

impl<'a> Partial<'a> {
    pub fn open(parent: &'a Path, etag: &'a str) -> io::Result<Self> {
        let folder = parent.join(name(etag, std::process::id()));
        // Only a hash can vouch for bytes that another process left.
        let mut abandoned = folders(parent, etag).filter(|other| is_sha256(etag) && is_abandoned(other));
        if !abandoned.any(|other| fs::rename(other, &folder).is_ok()) {
            fs::create_dir_all(&folder)?;
        }
        let open = |name| File::options().read(true).write(true).create(true).truncate(false).open(folder.join(name));
        Ok(Self { file: open(BYTES)?, marks: open(MARKS)?, parent, folder, etag })
    }

    /// The ranges of a file of this size that have yet to come.
    pub fn missing(&self, size: u64) -> Vec<Range<u64>> {
        let is_marked = |start: u64| {
            let mut mark = [0];
            self.marks.read_exact_at(&mut mark, start / RANGE_BYTES).is_ok() && mark == [1]
        };
        let starts = (0..size).step_by(RANGE_BYTES as usize).filter(|start| !is_marked(*start));
        starts.map(|start| start..size.min(start + RANGE_BYTES)).collect()
    }

    pub fn mark(&self, range: &Range<u64>) -> io::Result<()> {
        self.marks.write_all_at(&[1], range.start / RANGE_BYTES)
    }

    pub fn clear(&self) -> io::Result<()> {
        self.marks.set_len(0).and_then(|()| self.file.set_len(0))
    }

    /// False if the tag is a SHA-256, as a large file's is, and not that of the bytes.
    pub fn is_intact(&self) -> io::Result<bool> {
        let is_hash_after = |header: &str| {
            let (mut file, mut buffer) = (File::open(self.folder.join(BYTES))?, vec![0; 1 << 20]);
            let mut hash = Context::new(&SHA256);
            hash.update(header.as_bytes());
            while let count @ 1.. = file.read(&mut buffer)? {
                hash.update(&buffer[..count]);
            }
            let digits: Vec<_> = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
            io::Result::Ok(digits.concat().eq_ignore_ascii_case(self.etag))
        };
        // Where git itself uses SHA-256, a small file's tag has as many digits, and is the hash of git's object.
        Ok(!is_sha256(self.etag)
            || is_hash_after("")?
            || is_hash_after(&format!("blob {}\0", self.file.metadata()?.len()))?)
    }

    /// Moves the bytes to `blob`, and removes what ended downloads of them have left.
    pub fn publish(self, blob: &Path) -> io::Result<()> {
        self.file.sync_all().and_then(|()| fs::rename(self.folder.join(BYTES), blob))?;
        let abandoned = folders(self.parent, self.etag).filter(|other| is_abandoned(other));
        abandoned.for_each(|other| _ = fs::remove_dir_all(other));
        Ok(())
    }
}

impl Drop for Partial<'_> {
    fn drop(&mut self) {
        let has_ranges = self.marks.metadata().is_ok_and(|marks| marks.len() > 0);
        _ = if has_ranges && is_sha256(self.etag) && self.folder.join(BYTES).exists() {
            fs::rename(&self.folder, self.parent.join(name(self.etag, NO_PROCESS)))
        } else {
            fs::remove_dir_all(&self.folder)
        };
    }
}

fn is_sha256(etag: &str) -> bool {
    etag.len() == 64 && etag.bytes().all(|digit| digit.is_ascii_hexdigit())
}

fn host() -> Option<String> {
    fs::read_to_string("/proc/sys/kernel/hostname").ok().map(|name| name.trim().replace('/', "-"))
}

fn name(etag: &str, process: u32) -> String {
    format!("{etag}.{process}.{:016x}.{}", RandomState::new().hash_one(process), host().unwrap_or_default())
}

fn folders(parent: &Path, etag: &str) -> impl Iterator<Item = PathBuf> {
    let (entries, prefix) = (fs::read_dir(parent).into_iter().flatten().flatten(), format!("{etag}."));
    entries.filter(move |entry| entry.file_name().to_string_lossy().starts_with(&prefix)).map(|entry| entry.path())
}

fn is_abandoned(folder: &Path) -> bool {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let [_, process, _, its_host] = name.splitn(4, '.').collect::<Vec<_>>()[..] else { return false };
    let has_ended = host().is_some_and(|host| host == its_host) && !Path::new("/proc").join(process).exists();
    let idle = folder.join(BYTES).metadata().and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
    process.parse() == Ok(NO_PROCESS) || has_ended || idle.is_some_and(|idle| idle > STALE)
}
