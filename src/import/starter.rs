//! A first spec for a new job.

use std::path::Path;

use ftc_compiler::import::{Files, starter};

use super::disk::{Disk, is_hub_id, start_of};
use crate::{Error, Result};

/// A first spec, to be saved in `folder`, for a model and data: each a path or a hub id. Needs no network.
pub fn starter_spec(model: &str, data: &str, folder: &Path) -> Result<String> {
    for name in [model, data] {
        if let (false, Err(error)) = (is_hub_id(name) || name.contains(['*', '?']), Path::new(name).metadata()) {
            return Err(
                Error::io("find", name.as_ref(), &error).with_remedy("give a path, or a hub id like `org/name`")
            );
        }
    }
    let disk = Disk { beside: "".as_ref(), spec: folder };
    Ok(starter(&disk.input(model), &disk.input(data), &first_keys(data.as_ref()).unwrap_or_default()))
}

/// The keys of the first record of a JSON file, or the names in the first line of a table.
fn first_keys(file: &Path) -> Option<Vec<String>> {
    let bytes = start_of(file).ok()?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let text = text.trim_start_matches(|c: char| c.is_whitespace() || "\u{feff}[".contains(c));
    match serde_json::Deserializer::from_str(text).into_iter::<serde_json::Map<_, _>>().next()? {
        Ok(record) => Some(record.keys().cloned().collect()),
        Err(_) => {
            Some(text.lines().next()?.split([',', ';', '\t']).map(|name| name.trim_matches('"').into()).collect())
        }
    }
}
