//! A fingerprint of every byte of every tensor.
//!
//! It is the sum of the tensors' hashes, so it does not depend on how they are cut into files, and each file's share
//! can be cached by itself.

use std::fs::{self, File, Metadata};
use std::io::{self, Seek};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use ftc_ir::{Diagnostic, Result};
use rayon::prelude::*;

use super::TensorFiles;
use crate::tensors::{TensorInfo, header, torch};
use crate::{Progress, files};

/// A smaller file is hashed each time, on one thread.
const LARGE_BYTES: u64 = 64 << 20;
const CHUNK_BYTES: usize = 1 << 16;
/// Some file systems count time in steps of two seconds, so a younger file can change and keep its times.
const SETTLED_SECONDS: i64 = 3;

impl TensorFiles {
    /// Changes with any weight. A large file is read only once, and its hash is kept under `cache_dir`.
    pub fn fingerprint(&self, cache_dir: &Path, progress: &dyn Fn(Progress)) -> Result<String> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as i64;
        self.fingerprint_at(now, LARGE_BYTES, cache_dir, progress)
    }

    fn fingerprint_at(&self, now: i64, large: u64, cache_dir: &Path, progress: &dyn Fn(Progress)) -> Result<String> {
        let (mut sum, mut unknown) = (0u128, Vec::new());
        for ((path, file), stat) in self.files.iter().zip(self.stats()?) {
            let entry = (stat.len() >= large).then(|| cache_dir.join("weights").join(cache_key(path, &stat)));
            let kept = entry.as_ref().and_then(|entry| crate::read_at_most("read", entry, size_of::<u128>()).ok());
            match kept.and_then(|bytes| bytes.try_into().ok()) {
                Some(bytes) => sum = sum.wrapping_add(u128::from_le_bytes(bytes)),
                None => unknown.push((path, file, stat, entry)),
            }
        }
        let (what, total) = ("hashing the weights", unknown.iter().map(|(_, _, stat, _)| stat.len()).sum());
        let mut done = 0;
        for (path, file, stat, entry) in unknown {
            progress(Progress { what, done, total });
            let share = hash_tensors(path, file, entry.is_some())?;
            if let Some(entry) = entry.filter(|_| stat.ctime() + SETTLED_SECONDS <= now) {
                // A cache that cannot be written only costs time.
                _ = files::write(&entry, &share.to_le_bytes());
            }
            (sum, done) = (sum.wrapping_add(share), done + stat.len());
            progress(Progress { what, done, total });
        }
        Ok(format!("{sum:032x}"))
    }

    /// Differs between two calls if a file was written to in between.
    pub fn modified(&self) -> Result<Vec<(u64, i64, i64)>> {
        Ok(self.stats()?.iter().map(|stat| (stat.len(), stat.mtime(), stat.mtime_nsec())).collect())
    }

    fn stats(&self) -> Result<Vec<Metadata>> {
        let stats = self.files.iter().map(|(path, file)| (path, file.metadata()));
        stats.map(|(path, stat)| stat.map_err(|error| Diagnostic::io("read", path, &error))).collect()
    }
}

/// No program can set a file's ctime, as `cp -p` does its mtime. The device is left out, since nodes number a shared
/// one differently. The path stands in for it, and for a blob of the hub's cache it is the content's SHA-256.
fn cache_key(path: &Path, stat: &Metadata) -> String {
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let facts = (path, stat.ino(), stat.len(), stat.mtime(), stat.mtime_nsec(), stat.ctime(), stat.ctime_nsec());
    files::fingerprint(blake3::hash(format!("{facts:?}").as_bytes()))
}

/// Of the tensors as they are stored, so that the scales of 4-bit ones count too.
fn hash_tensors(path: &Path, mut file: &File, in_parallel: bool) -> Result<u128> {
    let unreadable = |error| Diagnostic::io("read", path, &error);
    file.rewind().map_err(unreadable)?;
    let is_torch = path.extension().is_some_and(|ending| ending == "bin");
    let entries = if is_torch { torch::entries(file, path) } else { header::entries(file, path) }?;
    let hash = |entry| hash_tensor(file, entry);
    let hashes: io::Result<Vec<_>> = match in_parallel.then(|| rayon::ThreadPoolBuilder::new().build()) {
        Some(Ok(pool)) => pool.install(|| entries.par_iter().map(hash).collect()),
        _ => entries.iter().map(hash).collect(),
    };
    Ok(hashes.map_err(unreadable)?.into_iter().fold(0, u128::wrapping_add))
}

fn hash_tensor(file: &File, (name, info, bytes): &(String, TensorInfo, Range<u64>)) -> io::Result<u128> {
    let (mut hasher, mut buffer) = (blake3::Hasher::new(), vec![0; CHUNK_BYTES]);
    hasher.update(serde_json::json!([name, info.dtype, info.shape]).to_string().as_bytes());
    for start in bytes.clone().step_by(CHUNK_BYTES) {
        let chunk = &mut buffer[..CHUNK_BYTES.min((bytes.end - start) as usize)];
        file.read_exact_at(chunk, start)?;
        hasher.update(chunk);
    }
    Ok(bytemuck::pod_read_unaligned(&hasher.finalize().as_bytes()[..size_of::<u128>()]))
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use ftc_ir::DType;

    use super::*;
    use crate::tensors::TensorWriter;

    const LEN: usize = CHUNK_BYTES + 1000;

    fn write(path: &Path, names: &[&str]) {
        let table = Vec::from_iter(names.iter().map(|name| (name, [LEN], DType::U8)));
        let mut writer = TensorWriter::create(path, &table).unwrap();
        names.iter().for_each(|name| writer.write(&vec![name.as_bytes()[0]; LEN]).unwrap());
        writer.finish().unwrap();
    }

    #[test]
    fn any_byte_counts_the_cut_into_files_does_not_and_a_settled_file_is_read_once() {
        let folder = tempfile::tempdir().unwrap();
        let [whole, first, second] = ["whole", "first", "second"].map(|name| folder.path().join(name));
        [(&whole, &["a", "b"][..]), (&first, &["a"]), (&second, &["b"])].iter().for_each(|it| write(it.0, it.1));
        let at = |now, paths: &[&Path]| {
            let (files, was_read) = (TensorFiles::open(paths).unwrap(), Cell::new(false));
            (files.fingerprint_at(now, 0, folder.path(), &|_| was_read.set(true)).unwrap(), was_read.get())
        };
        let (written, later) = (whole.metadata().unwrap(), i64::MAX);
        let (original, _) = at(written.ctime(), &[&whole]);
        assert_eq!(at(later, &[&whole]), (original.clone(), true), "a young file is not cached");
        assert_eq!(at(later, &[&whole]), (original.clone(), false));
        assert_eq!(at(later, &[&second, &first]).0, original);

        let sampled = || TensorFiles::open([&whole]).unwrap().sample_fingerprint().unwrap();
        let (before, file) = (sampled(), File::options().write(true).open(&whole).unwrap());
        while cache_key(&whole, &file.metadata().unwrap()) == cache_key(&whole, &written) {
            file.write_all_at(&[0], written.len() - 500).unwrap();
            file.set_modified(written.modified().unwrap()).unwrap();
        }
        assert!(sampled() == before && at(later, &[&whole]).0 != original);
    }
}
