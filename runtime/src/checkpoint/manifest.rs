//! The file `manifest`: a line `ftc-checkpoint <version> <BLAKE3 of the rest>`, then JSON.
//!
//! It holds no file name, so nothing in it can lead outside its folder.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use ftc_ir::{Diagnostic, Result, units};
use serde::{Deserialize, Serialize};

use super::{Fault, Identity};

const FILE: &str = "manifest";
const MAGIC: &str = "ftc-checkpoint ";
const VERSION: u64 = 1;
/// Room for a piece of each layer of the deepest model from each of the most ranks.
const MOST_BYTES: usize = 2 << 30;
const MOST_HEADER_BYTES: u64 = 256;

#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub step: usize,
    /// For the next step; 1 outside f16.
    pub loss_scale: f32,
    pub identity: Identity,
    /// Values for each element: its master and its moments.
    pub states: usize,
    /// What each shard's file holds, end to end.
    pub shards: Vec<Vec<Piece>>,
}

/// A range of a parameter: its masters, then each of its moments, as little-endian f32.
#[derive(Debug, Serialize, Deserialize)]
pub struct Piece {
    pub parameter: String,
    pub elements: Range<usize>,
    pub blake3: String,
}

impl Manifest {
    pub fn write(&self, folder: &Path) -> Result<()> {
        let (path, body) = (folder.join(FILE), serde_json::to_vec(self).map_err(Diagnostic::bug)?);
        let write = || {
            let mut file = File::create(&path)?;
            file.write_all(format!("{MAGIC}{VERSION} {}\n", blake3::hash(&body)).as_bytes())?;
            file.write_all(&body)?;
            file.sync_all()
        };
        write().map_err(|error| Diagnostic::io("write", &path, &error))
    }

    pub fn read(folder: &Path, step: usize) -> Result<Self, Fault> {
        let path = folder.join(FILE);
        let damaged = |how: &str| Fault::Damaged(format!("{} {how}", path.display()));
        let unreadable = |error| Fault::unreadable(&path, &error);
        let (mut file, mut header) = (BufReader::new(File::open(&path).map_err(unreadable)?), Vec::new());
        (&mut file).take(MOST_HEADER_BYTES).read_until(b'\n', &mut header).map_err(unreadable)?;
        let (version, checksum) = split(&header).ok_or_else(|| damaged("has no header"))?;
        if version > VERSION {
            let cause = format!("the checkpoint has format version {version}, and this ftc reads version {VERSION}");
            return Err(Fault::Refused(Diagnostic::new(cause, "upgrade ftc to the version that wrote it")));
        }
        if file.get_ref().metadata().map_err(unreadable)?.len() > MOST_BYTES as u64 {
            return Err(damaged(&format!("is larger than the limit of {}", units::bytes(MOST_BYTES))));
        }
        // Nothing is held in memory before it is known to be a manifest.
        let found = blake3::Hasher::new().update_reader(&mut file).map_err(unreadable)?.finalize();
        if version != VERSION || checksum != found.to_hex().as_str() {
            return Err(damaged("does not match its checksum"));
        }
        file.seek(SeekFrom::Start(header.len() as u64)).map_err(unreadable)?;
        let manifest: Self =
            serde_json::from_reader(file).map_err(|error| damaged(&format!("is malformed: {error}")))?;
        if manifest.step != step {
            return Err(damaged(&format!("is that of step {}", manifest.step)));
        }
        if !(1.0..f32::INFINITY).contains(&manifest.loss_scale) {
            return Err(damaged(&format!("has a loss scale of {}", manifest.loss_scale)));
        }
        if manifest.sizes().is_none() {
            return Err(damaged("lists ranges that do not make whole parameters"));
        }
        Ok(manifest)
    }

    /// Each parameter's elements, if its pieces follow one another from 0 and all their bytes can be counted.
    pub fn sizes(&self) -> Option<BTreeMap<&str, usize>> {
        let (mut sizes, mut total) = (BTreeMap::new(), 0usize);
        for Piece { parameter, elements, .. } in self.shards.iter().flatten() {
            let size = sizes.entry(parameter.as_str()).or_default();
            if elements.start != *size || elements.is_empty() {
                return None;
            }
            *size = elements.end;
            total = total.checked_add(elements.len())?;
        }
        total.checked_mul(self.states)?.checked_mul(size_of::<f32>()).map(|_| sizes)
    }

    pub fn bytes(&self, piece: &Piece) -> usize {
        piece.elements.len() * self.states * size_of::<f32>()
    }

    /// The pieces of a shard, each with its offset in the file.
    pub fn placed(&self, shard: usize) -> impl Iterator<Item = (usize, &Piece)> {
        self.shards[shard]
            .iter()
            .scan(0, |next, piece| Some((std::mem::replace(next, *next + self.bytes(piece)), piece)))
    }
}

/// The version and the checksum.
fn split(header: &[u8]) -> Option<(u64, &str)> {
    let mut words = str::from_utf8(header).ok()?.strip_prefix(MAGIC)?.strip_suffix('\n')?.split_whitespace();
    Some((words.next()?.parse().ok()?, words.next().unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_field_is_named_as_version_1_has_it() {
        let piece = json!({"parameter": "w", "elements": {"start": 0, "end": 4}, "blake3": "00"});
        let stored = json!({"step": 3, "loss_scale": 2.0, "identity": {"a": "b"}, "states": 3, "shards": [[piece]]});
        assert_eq!(json!(Manifest::deserialize(&stored).unwrap()), stored);
    }
}
