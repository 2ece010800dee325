//! The files `shard-K.bin`, streamed to and from a rank's buffers.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use ftc_ir::op::MomentFormat;
use ftc_ir::plan::host;
use ftc_ir::{Diagnostic, Result};

use super::Fault;
use super::layout::Layout;
use super::manifest::{Manifest, Piece};
use crate::device::BufferAccess;

/// The rest of the staging is left for the manifest.
const CHUNK_BYTES: usize = host::STAGING / 8;

const _: () = assert!(cfg!(target_endian = "little"), "buffers go to the files as they are");

pub fn path_of(folder: &Path, shard: usize) -> PathBuf {
    folder.join(format!("shard-{shard}.bin"))
}

pub fn is_file(name: &str) -> bool {
    name.strip_prefix("shard-").and_then(|rest| rest.strip_suffix(".bin")).is_some_and(|it| it.parse::<u32>().is_ok())
}

/// Calls `visit` with consecutive chunks of `bytes`: where each starts, and room for it.
fn stream<E>(
    bytes: Range<usize>,
    staging: &mut [u8],
    mut visit: impl FnMut(usize, &mut [u8]) -> Result<(), E>,
) -> Result<(), E> {
    let end = bytes.end;
    bytes.step_by(CHUNK_BYTES).try_for_each(|start| visit(start, &mut staging[..CHUNK_BYTES.min(end - start)]))
}

/// Writes this rank's shard through to the disk.
pub fn write(folder: &Path, layout: &Layout, buffers: &dyn BufferAccess) -> Result<Vec<Piece>> {
    let path = path_of(folder, layout.shard);
    let failed = |error: io::Error| match Diagnostic::io("write", &path, &error) {
        // Rank 0 has just made the folder.
        unseen if error.kind() == io::ErrorKind::NotFound => {
            Diagnostic::new(unseen.cause, "put `output.dir` on a file system that all nodes share")
        }
        other => other,
    };
    let mut file = File::create(&path).map_err(failed)?;
    let (mut staging, mut pieces, usual) = (vec![0; CHUNK_BYTES], Vec::new(), vec![MomentFormat::F32; layout.states()]);
    for (name, holding) in layout.holdings.iter().filter(|(_, holding)| !holding.window.held.is_empty()) {
        let mut hasher = blake3::Hasher::new();
        for (buffer, format) in &holding.arrays {
            stream(holding.bytes(*format, &holding.window.held), &mut staging, |offset, chunk| {
                buffers.read(*buffer, offset, chunk)?;
                if *format == MomentFormat::F32 && !all_finite(chunk) {
                    let cause = format!("{name} or its optimizer state is not finite");
                    return Err(Diagnostic::new(cause, "lower the learning rate; earlier checkpoints are untouched"));
                }
                hasher.update(chunk);
                file.write_all(chunk).map_err(failed)
            })?;
        }
        let (blake3, formats) = (hasher.finalize().to_string(), holding.formats());
        let moments = (formats != usual).then(|| formats[1..].to_vec());
        pieces.push(Piece { parameter: (*name).to_owned(), elements: holding.window.held.clone(), blake3, moments });
    }
    file.sync_all().map_err(failed)?;
    Ok(pieces)
}

fn all_finite(bytes: &[u8]) -> bool {
    // With no early exit, the loop is vectorized.
    bytes.as_chunks().0.iter().fold(true, |finite, value| finite & f32::from_le_bytes(*value).is_finite())
}

/// Checks the pieces that begin in the share of `rank`, one of `ranks`, of all the checkpoint's bytes. The first
/// rank also checks the description.
pub fn verify(folder: &Path, manifest: &Manifest, rank: usize, ranks: usize) -> Result<(), Fault> {
    let file_bytes = |pieces: &Vec<Piece>| pieces.iter().map(|piece| manifest.bytes(piece)).sum::<usize>();
    let share = manifest.shards.iter().map(file_bytes).sum::<usize>().div_ceil(ranks).max(1);
    let (mut staging, mut before) = (vec![0; CHUNK_BYTES], 0);
    for (shard, expected) in manifest.shards.iter().map(file_bytes).enumerate() {
        let mine: Vec<_> = manifest.placed(shard).filter(|(offset, _)| (before + offset) / share == rank).collect();
        before += expected;
        if mine.is_empty() {
            continue;
        }
        let path = path_of(folder, shard);
        let failed = |error| Fault::unreadable(&path, &error);
        let file = File::open(&path).map_err(failed)?;
        let found = file.metadata().map_err(failed)?.len();
        if found != expected as u64 {
            return Err(Fault::Damaged(format!("{} has {found} bytes, not {expected}", path.display())));
        }
        for (offset, piece) in mine {
            let mut hasher = blake3::Hasher::new();
            stream(offset..offset + manifest.bytes(piece), &mut staging, |offset, chunk| {
                file.read_exact_at(chunk, offset as u64).map_err(failed)?;
                hasher.update(chunk);
                Ok(())
            })?;
            if hasher.finalize().to_hex().as_str() != piece.blake3 {
                let (path, name) = (path.display(), &piece.parameter);
                return Err(Fault::Damaged(format!("{name} in {path} does not match its checksum")));
            }
        }
    }
    if rank == 0 { manifest.check_description(folder) } else { Ok(()) }
}

/// Reads what this rank holds, from whichever files have it. The layout has admitted the manifest.
pub fn read(folder: &Path, manifest: &Manifest, layout: &Layout, buffers: &mut dyn BufferAccess) -> Result<()> {
    let mut staging = vec![0; CHUNK_BYTES];
    for shard in 0..manifest.shards.len() {
        let overlaps = manifest.placed(shard).filter_map(|(offset, piece)| {
            let holding = layout.holdings.get(piece.parameter.as_str())?;
            Some((offset, piece, holding, holding.window.clip(&piece.elements)?))
        });
        let mut overlaps = overlaps.peekable();
        if overlaps.peek().is_none() {
            continue;
        }
        let path = path_of(folder, shard);
        let failed = |error| Diagnostic::io("read", &path, &error);
        let file = File::open(&path).map_err(failed)?;
        for (mut offset, piece, holding, both) in overlaps {
            for (buffer, format) in &holding.arrays {
                let (from, to) =
                    (offset + format.bytes(both.start - piece.elements.start), holding.bytes(*format, &both));
                offset += format.bytes(piece.elements.len());
                stream(0..to.len(), &mut staging, |done, chunk| {
                    file.read_exact_at(chunk, (from + done) as u64).map_err(failed)?;
                    buffers.write(*buffer, to.start + done, chunk)
                })?;
            }
        }
    }
    Ok(())
}
