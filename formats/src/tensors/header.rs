//! Finds the tensors in a safetensors file.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use ftc_ir::{Diagnostic, Result, units};
use safetensors::tensor::Metadata;

use super::{AGAIN, Entry, TensorInfo};

/// The format's own limit.
const LARGEST_HEADER: u64 = 100_000_000;

/// In alphabetical order.
pub(super) fn entries(file: &File, path: &Path) -> Result<Vec<Entry>> {
    let (metadata, data_start) = read_header(file, path)?;
    let entry = |(name, stored): (String, &safetensors::tensor::TensorInfo)| {
        let [start, end] = <[usize; 2]>::from(stored.data_offsets).map(|offset| data_start + offset as u64);
        (name, TensorInfo::new(stored.shape.clone(), stored.dtype), start..end)
    };
    Ok(BTreeMap::from_iter(metadata.tensors()).into_iter().map(entry).collect())
}

/// The header, and the offset at which the data starts.
fn read_header(file: &File, path: &Path) -> Result<(Metadata, u64)> {
    let unreadable = |error| Diagnostic::io("read", path, &error);
    let broken = |fault: String| Diagnostic::new(format!("{} {fault}", path.display()), AGAIN);
    let length = file.metadata().map_err(unreadable)?.len();
    let cut_short = |needed: u64| {
        let (length, needed) = (units::count(length as usize), units::count(needed as usize));
        broken(format!("is cut short: it has {length} bytes, and its header calls for {needed}"))
    };

    let mut prefix = [0; 8];
    if length < 8 {
        return Err(cut_short(8));
    }
    file.read_exact_at(&mut prefix, 0).map_err(unreadable)?;
    let header_bytes = u64::from_le_bytes(prefix);
    if header_bytes > LARGEST_HEADER {
        return Err(broken("is not a safetensors file".into()));
    }
    let data_start = 8 + header_bytes;
    if data_start > length {
        return Err(cut_short(data_start));
    }
    let mut header = vec![0; header_bytes as usize];
    file.read_exact_at(&mut header, 8).map_err(unreadable)?;
    let metadata: Metadata =
        serde_json::from_slice(&header).map_err(|error| broken(format!("has a damaged header: {error}")))?;
    let needed = data_start.saturating_add(metadata.data_len() as u64);
    match length.checked_sub(needed) {
        None => Err(cut_short(needed)),
        Some(0) => Ok((metadata, data_start)),
        Some(extra) => Err(broken(format!("has {} past its last tensor", units::plural(extra as usize, "byte")))),
    }
}
