//! Brings files into the cache, over several connections at once.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use ftc_ir::{Diagnostic, Result};

use super::client::{CONNECTIONS, Received, Remote};
use super::partial::Partial;
use super::{Snapshot, replace};
use crate::Progress;

/// Beside the folders that Python knows, the downloads that are under way.
const PARTIALS: &str = ".ftc_partial";
/// Some are hashed while others still come.
const FILES_AT_ONCE: usize = 4;
/// Of a whole file that does not match its hash.
const TRIES: usize = 2;
/// Far more than the hub stores. A size beyond it is not divided, as the list of its ranges might not fit in memory.
const MOST_FILE_BYTES: u64 = 1 << 44;
const REPORT_EVERY: Duration = Duration::from_millis(100);

/// What the threads of one download share.
struct Download<'a> {
    snapshot: &'a Snapshot,
    connections_per_file: usize,
    done: AtomicU64,
    /// The first one, which ends the other files' downloads too.
    error: OnceLock<Diagnostic>,
}

impl Snapshot {
    /// Puts each file into [`Self::folder`].
    pub(super) fn store(&self, files: &[(&str, Remote)], progress: &dyn Fn(Progress)) -> Result<()> {
        let what = &match files {
            [] => return Ok(()),
            [(name, _)] => format!("downloading {name}"),
            _ => format!("downloading {} files", files.len()),
        };
        let total = files.iter().filter_map(|(_, remote)| remote.size).fold(0, u64::saturating_add);
        let connections_per_file = CONNECTIONS / files.len().min(FILES_AT_ONCE);
        let download = &Download { snapshot: self, connections_per_file, done: 0.into(), error: OnceLock::new() };
        thread::scope(|scope| {
            let (running, ended) = mpsc::channel::<()>();
            let work = move || {
                let _running = running;
                let store = |(name, remote): &(&str, Remote)| {
                    download.store(name, remote).map_err(|error| download.error.get_or_init(|| error).clone())
                };
                in_parallel(files, FILES_AT_ONCE, store)
            };
            let worker = thread::Builder::new().spawn_scoped(scope, work).map_err(|error| {
                Diagnostic::new(format!("cannot start a thread: {error}"), "raise this user's limit on threads")
            })?;
            // The caller's `progress` must stay on this thread. All of the total would say that the work is done.
            while ended.recv_timeout(REPORT_EVERY) == Err(mpsc::RecvTimeoutError::Timeout) {
                let done = download.done.load(Ordering::Relaxed).min(total.saturating_sub(1));
                progress(Progress { what, done, total });
            }
            worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })?;
        progress(Progress { what, done: total, total });
        Ok(())
    }
}

impl Download<'_> {
    fn unwritable(&self, error: &io::Error) -> Diagnostic {
        Diagnostic::io("write to", &self.snapshot.repository, error)
            .with_remedy("make room in the hub's cache and allow writing to it, or set HF_HOME to another folder")
    }

    fn store(&self, name: &str, remote: &Remote) -> Result<()> {
        let (Snapshot { repository, locks, .. }, unwritable) = (self.snapshot, |error| self.unwritable(&error));
        let blob = repository.join("blobs").join(&remote.etag);
        fs::create_dir_all(repository.join("blobs")).map_err(unwritable)?;
        // The lock only spares a second download of the same bytes, so a file system with none is no fault.
        let lock = fs::create_dir_all(locks).and_then(|()| File::create(locks.join(format!("{}.lock", remote.etag))));
        let _lock = lock.and_then(|file| file.lock().map(|()| file));
        if blob.is_file() {
            self.done.fetch_add(remote.size.unwrap_or(0), Ordering::Relaxed);
        } else {
            let partials = repository.join(PARTIALS);
            let partial = Partial::open(&partials, &remote.etag).map_err(unwritable)?;
            self.fill_and_check(name, remote, &partial)?;
            partial.publish(&blob).map_err(unwritable)?;
        }
        let target = format!("{}blobs/{}", "../".repeat(1 + Path::new(name).components().count()), remote.etag);
        replace(&self.snapshot.folder().join(name), |staged| {
            std::os::unix::fs::symlink(&target, staged).or_else(|_| fs::copy(&blob, staged).map(drop))
        })
        .map_err(unwritable)
    }

    fn fill_and_check(&self, name: &str, remote: &Remote, partial: &Partial) -> Result<()> {
        for _ in 0..TRIES {
            self.fill(name, remote, partial)?;
            if partial.is_intact().map_err(|error| self.unwritable(&error))? {
                return Ok(());
            }
            partial.clear().map_err(|error| self.unwritable(&error))?;
        }
        Err(Diagnostic::new(
            format!("{name} came {TRIES} times, and never matched the SHA-256 that the hub gives for it"),
            "check HF_ENDPOINT, any proxy, and the disk that holds the hub's cache; nothing of the file was kept",
        ))
    }

    fn fill(&self, name: &str, remote: &Remote, partial: &Partial) -> Result<()> {
        let fetch = |range: &Range<u64>| {
            self.snapshot.client.download(name, remote, range.clone(), &mut |position, bytes| {
                self.error.get().cloned().map_or(Ok(()), Err)?;
                self.done.fetch_add(bytes.len() as u64, Ordering::Relaxed);
                partial.file.write_all_at(bytes, position).map_err(|error| self.unwritable(&error))
            })
        };
        if let Some(size) = remote.size.filter(|size| *size <= MOST_FILE_BYTES) {
            let missing = partial.missing(size);
            let had = size - missing.iter().map(|range| range.end - range.start).sum::<u64>();
            self.done.fetch_add(had, Ordering::Relaxed);
            let received = in_parallel(&missing, self.connections_per_file, |range| {
                let received = fetch(range)?;
                if received == Received::Range {
                    partial.mark(range).map_err(|error| self.unwritable(&error))?;
                }
                Ok(received)
            })?;
            if !received.contains(&Received::Nothing) {
                return Ok(());
            }
        }
        fetch(&(0..remote.size.unwrap_or(u64::MAX))).map(drop)
    }
}

/// The results in the order of `items`. After an error, no further item is begun.
pub fn in_parallel<T: Sync, R: Send + Sync>(
    items: &[T],
    threads: usize,
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let (next, results) = (AtomicUsize::new(0), Vec::from_iter(items.iter().map(|_| OnceLock::new())));
    let take_turns = || {
        while let index = next.fetch_add(1, Ordering::Relaxed)
            && let Some(item) = items.get(index)
        {
            if results[index].get_or_init(|| work(item)).is_err() {
                next.store(items.len(), Ordering::Relaxed);
            }
        }
    };
    thread::scope(|scope| {
        // This thread works too, so the others only add speed.
        (1..threads.min(items.len())).for_each(|_| _ = thread::Builder::new().spawn_scoped(scope, take_turns));
        take_turns();
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}
