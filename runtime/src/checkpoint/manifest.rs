//! The file `manifest`: a line `ftc-checkpoint <version> <BLAKE3 of the rest>`, then JSON.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ftc_formats::card::Provenance;
use ftc_formats::owned::{self, Listing};
use ftc_ir::formula::optimizer::Optimizer;
use ftc_ir::op::MomentFormat;
use ftc_ir::{Diagnostic, Result, units};
use serde::{Deserialize, Serialize};

use super::{Evaluations, Fault, Identity, shard};

pub const FILE: &str = "manifest";
/// A manifest that is about to replace the one beside it.
const AMENDED: &str = "manifest.partial";
/// The folder of the files that a [`Description`] lists.
pub const DESCRIPTION: &str = "description";
const MAGIC: &str = "ftc-checkpoint ";
/// Version 2 adds [`Piece::moments`]. A checkpoint that has none is written as version 1.
const VERSION: u64 = 2;
/// Room for a piece of each layer of the deepest model from each of the most ranks.
const MOST_BYTES: usize = 2 << 30;
const MOST_HEADER_BYTES: u64 = 256;

#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub step: usize,
    /// For the next step; 1 outside f16.
    pub loss_scale: f32,
    pub identity: Identity,
    /// Values for each element, unless its piece says otherwise: its master and its moments.
    pub states: usize,
    /// What each shard's file holds, end to end.
    pub shards: Vec<Vec<Piece>>,
    #[serde(default, skip_serializing_if = "Evaluations::is_empty")]
    pub evaluations: Evaluations,
    /// The first release saved none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub description: Option<Description>,
    /// A GPU's fast variants.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub variants: Option<Vec<String>>,
}

/// All that an export needs beside the weights, as it was when the run started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    pub provenance: Provenance,
    /// The tokenizer, the chat template and the configs.
    pub files: Listing,
}

pub fn is_file(name: &str) -> bool {
    name == FILE || name == AMENDED
}

/// A range of a parameter: its masters, then each of its moments. Floats are little-endian.
#[derive(Debug, Serialize, Deserialize)]
pub struct Piece {
    pub parameter: String,
    pub elements: Range<usize>,
    pub blake3: String,
    /// Unless they are all f32, and as many as the manifest says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub moments: Option<Vec<MomentFormat>>,
}

impl Manifest {
    pub fn write(&self, folder: &Path) -> Result<()> {
        self.write_to(&folder.join(FILE))
    }

    /// Takes the place of the manifest of a published checkpoint.
    pub fn replace(&self, folder: &Path) -> Result<()> {
        let draft = folder.join(AMENDED);
        let replaced = self.write_to(&draft).and_then(|()| owned::rename(&draft, &folder.join(FILE)));
        replaced.inspect_err(|_| _ = owned::remove_file(&draft))
    }

    fn write_to(&self, path: &Path) -> Result<()> {
        let body = serde_json::to_vec(self).map_err(Diagnostic::bug)?;
        let version = if self.shards.iter().flatten().any(|piece| piece.moments.is_some()) { VERSION } else { 1 };
        let write = || {
            let mut file = File::create(path)?;
            file.write_all(format!("{MAGIC}{version} {}\n", blake3::hash(&body)).as_bytes())?;
            file.write_all(&body)?;
            file.sync_all()
        };
        write().map_err(|error| Diagnostic::io("write", path, &error))
    }

    /// `step` is the one that the name of the folder gives, if that counts.
    pub fn read(folder: &Path, step: Option<usize>) -> Result<Self, Fault> {
        let path = folder.join(FILE);
        let damaged = |how: &str| Fault::Damaged(format!("{} {how}", path.display()));
        let unreadable = |error| Fault::unreadable(&path, &error);
        let (mut file, mut header) = (BufReader::new(File::open(&path).map_err(unreadable)?), Vec::new());
        (&mut file).take(MOST_HEADER_BYTES).read_until(b'\n', &mut header).map_err(unreadable)?;
        let (version, checksum) = split(&header).ok_or_else(|| damaged("has no header"))?;
        if version > VERSION {
            let cause = format!("the checkpoint has format version {version}, and this ftc reads up to {VERSION}");
            return Err(Fault::Refused(Diagnostic::new(cause, "upgrade ftc to the version that wrote it")));
        }
        if file.get_ref().metadata().map_err(unreadable)?.len() > MOST_BYTES as u64 {
            return Err(damaged(&format!("is larger than the limit of {}", units::bytes(MOST_BYTES))));
        }
        // Nothing is held in memory before it is known to be a manifest.
        let found = blake3::Hasher::new().update_reader(&mut file).map_err(unreadable)?.finalize();
        if version == 0 || checksum != found.to_hex().as_str() {
            return Err(damaged("does not match its checksum"));
        }
        file.seek(SeekFrom::Start(header.len() as u64)).map_err(unreadable)?;
        let manifest: Self =
            serde_json::from_reader(file).map_err(|error| damaged(&format!("is malformed: {error}")))?;
        if step.is_some_and(|step| manifest.step != step) {
            return Err(damaged(&format!("is that of step {}", manifest.step)));
        }
        if !(1.0..f32::INFINITY).contains(&manifest.loss_scale) {
            return Err(damaged(&format!("has a loss scale of {}", manifest.loss_scale)));
        }
        if manifest.states == 0 || manifest.sizes().is_none() {
            return Err(damaged("lists ranges that do not make whole parameters"));
        }
        Ok(manifest)
    }

    pub fn check_description(&self, folder: &Path) -> Result<(), Fault> {
        let folder = folder.join(DESCRIPTION);
        let changed = self.description.as_ref().and_then(|description| description.files.first_changed(&folder));
        changed.map_or(Ok(()), |name| {
            Err(Fault::Damaged(format!("{} does not match its checksum", folder.join(name).display())))
        })
    }

    /// Whether the checkpoint in `folder` is as it was saved. The manifest is written last, so only shards that are not
    /// older than it need reading.
    pub fn is_untouched(&self, folder: &Path) -> bool {
        let changed = |path: &Path| path.symlink_metadata().ok().map(|stat| (stat.ctime(), stat.ctime_nsec()));
        let is_older = |shard| changed(&shard::path_of(folder, shard)) < changed(&folder.join(FILE));
        match (0..self.shards.len()).all(is_older) {
            true => self.check_description(folder).is_ok(),
            false => shard::verify(folder, self, 0, 1).is_ok(),
        }
    }

    /// Each parameter's elements, if its pieces follow one another from 0 and all their bytes can be counted.
    pub fn sizes(&self) -> Option<BTreeMap<&str, usize>> {
        let (mut sizes, mut total) = (BTreeMap::new(), 0usize);
        for Piece { parameter, elements, moments, .. } in self.shards.iter().flatten() {
            let size = sizes.entry(parameter.as_str()).or_default();
            let fits =
                |moments: &Vec<_>| moments.len() < self.states && elements.start.is_multiple_of(MomentFormat::BLOCK);
            if elements.start != *size || elements.is_empty() || !moments.iter().all(fits) {
                return None;
            }
            *size = elements.end;
            total = total.checked_add(elements.len().checked_next_multiple_of(MomentFormat::BLOCK)?)?;
        }
        (self.states <= 1 + Optimizer::MAX_MOMENTS).then_some(())?;
        total.checked_mul(self.states * size_of::<f32>()).map(|_| sizes)
    }

    /// Of a piece's masters, and of each of its moments.
    pub fn formats<'a>(&self, piece: &'a Piece) -> impl Iterator<Item = MomentFormat> + use<'a> {
        let plain = if piece.moments.is_some() { 1 } else { self.states };
        std::iter::repeat_n(MomentFormat::F32, plain).chain(piece.moments.iter().flatten().copied())
    }

    pub fn bytes(&self, piece: &Piece) -> usize {
        self.formats(piece).map(|format| format.bytes(piece.elements.len())).sum()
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
    fn every_field_is_named_as_its_version_has_it() {
        let piece = json!({"parameter": "w", "elements": {"start": 0, "end": 4}, "blake3": "00"});
        let stored = json!({"step": 3, "loss_scale": 2.0, "identity": {"a": "b"}, "states": 3, "shards": [[piece]]});
        assert_eq!(json!(Manifest::deserialize(&stored).unwrap()), stored);

        let mut stored = stored;
        stored["evaluations"] = json!({"last": [3, 2.5], "best": [2, 1.5], "misses": 1, "pending": false});
        let provenance = json!({
            "base": {"Folder": "m"}, "weights": "00", "all_weights": "11", "start": null, "quantization": null,
            "precision": "f32", "lora": null, "objective": "sft", "steps": null, "eval_loss": null, "spec": "",
            "serving": null,
        });
        stored["description"] = json!({"provenance": provenance, "files": {"config.json": "22"}});
        assert_eq!(json!(Manifest::deserialize(&stored).unwrap()), stored);

        stored["shards"][0][0]["moments"] = json!(["F32", "EightBit"]);
        assert_eq!(json!(Manifest::deserialize(&stored).unwrap()), stored);
    }
}
