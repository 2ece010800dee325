//! DPO's reference scores, which all of a run's checkpoints share.
//!
//! The file is the line `ftc-reference 1 <BLAKE3 of the job's identity and the rest>`, then little-endian f32. One that
//! is missing, damaged or another job's only costs the time to take the scores again.

use std::fs::{self, File};
use std::io::Read;

use ftc_formats::{owned, read_at_most};
use ftc_ir::{Diagnostic, Result};

use super::{Identity, Store};

const FILE: &str = "reference-scores";
const MAGIC: &str = "ftc-reference 1 ";

fn header(identity: &Identity, scores: &[u8]) -> Vec<u8> {
    let identity = serde_json::to_vec(identity).unwrap_or_default();
    format!("{MAGIC}{}\n", blake3::Hasher::new().update(&identity).update(scores).finalize()).into_bytes()
}

impl Store {
    pub fn save_reference(&self, identity: &Identity, scores: &[f32]) -> Result<()> {
        let (path, scores) = (self.folder.path().join(FILE), bytemuck::cast_slice(scores));
        self.clear_reference()?;
        if path.symlink_metadata().is_ok() {
            owned::set_aside(&path)?;
        }
        fs::create_dir_all(self.folder.path())
            .and_then(|()| fs::write(&path, [&header(identity, scores), scores].concat()))
            .map_err(|error| Diagnostic::io("write", &path, &error))
    }

    pub fn reference(&self, identity: &Identity, len: usize) -> Option<Vec<f32>> {
        let (path, start) = (self.folder.path().join(FILE), header(identity, &[]).len());
        let size = start + len * size_of::<f32>();
        let bytes = read_at_most("read", &path, size).ok().filter(|bytes| bytes.len() == size)?;
        let (found, scores) = bytes.split_at(start);
        (found == header(identity, scores))
            .then(|| scores.chunks(size_of::<f32>()).map(bytemuck::pod_read_unaligned).collect())
    }

    /// A file of that name that does not start as this one does is the user's, and stays.
    pub fn clear_reference(&self) -> Result<()> {
        let (path, mut start) = (self.folder.path().join(FILE), Vec::new());
        let read = File::open(&path).and_then(|file| file.take(MAGIC.len() as u64).read_to_end(&mut start));
        if read.is_ok() && MAGIC.as_bytes().starts_with(&start) { owned::remove_file(&path) } else { Ok(()) }
    }
}
