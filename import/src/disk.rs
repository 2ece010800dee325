//! The files that a config names: the reading that the compiler needs done for it, and their paths from the spec.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::Files;
use ftc_formats::model::ModelFiles;

use ftc_ir::{Diagnostic, Result};

const MAX_CONFIG_BYTES: u64 = 1 << 20;
/// The endings that mark a name such as `data/train.jsonl` as a file's, though it has a hub id's form.
const FILE_ENDINGS: [&str; 11] =
    ["zst", "json", "jsonl", "csv", "tsv", "txt", "xlsx", "parquet", "arrow", "gz", "jinja"];

/// One byte more than a config may have.
pub fn start_of(file: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(file)?.take(MAX_CONFIG_BYTES + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// UTF-8, or UTF-16 with a byte-order mark.
fn decode(bytes: &[u8]) -> Option<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    (!is_malformed && !text.contains('\0')).then(|| text.into_owned())
}

pub fn has_file_ending(name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(_, end)| FILE_ENDINGS.contains(&end.to_lowercase().as_str()))
}

pub fn is_hub_id(name: &str) -> bool {
    let name = name.split_once('@').map_or(name, |(id, _revision)| id);
    let is_part = |part: &str| {
        part.starts_with(char::is_alphanumeric) && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    !has_file_ending(name) && name.matches('/').count() <= 1 && name.split('/').all(is_part)
}

pub struct Disk<'a> {
    /// The config's folder.
    pub beside: &'a Path,
    /// The spec's folder.
    pub spec: &'a Path,
    /// Whether the model's config may be downloaded.
    pub is_online: bool,
}

impl Disk<'_> {
    fn find(&self, name: &str) -> Option<PathBuf> {
        [PathBuf::from(name), self.beside.join(name)].into_iter().find(|path| path.exists())
    }

    /// A path from the current folder, as a path from the spec's.
    fn rebased(&self, path: &Path) -> String {
        // `..` leaves the folder that a link leads to, not the one that holds the link.
        let real = |folder: &Path| Path::new(".").join(folder).canonicalize().ok();
        let relative = || pathdiff::diff_paths(real("".as_ref())?.join(path), real(self.spec)?);
        let path = if path.is_absolute() { path.to_owned() } else { relative().unwrap_or_else(|| path.to_owned()) };
        if path.as_os_str().is_empty() { ".".to_owned() } else { path.to_string_lossy().into_owned() }
    }
}

impl Files for Disk<'_> {
    fn read(&self, path: &str) -> Result<String> {
        let file = self.find(path).unwrap_or_else(|| path.into());
        let bytes =
            start_of(&file).map_err(|error| Diagnostic::io("read", &file, &error).with_remedy("check the path"))?;
        if bytes.len() as u64 > MAX_CONFIG_BYTES {
            return Err(Diagnostic::new("the file is too large for a config", "name the job's YAML file").at(path));
        }
        decode(&bytes).ok_or_else(|| Diagnostic::new("the config is not UTF-8 text", "save it as UTF-8").at(path))
    }

    fn exists(&self, path: &str) -> bool {
        self.find(path).is_some()
    }

    fn input(&self, name: &str) -> String {
        match self.find(name) {
            Some(path) => self.rebased(&path),
            None if is_hub_id(name) || name.contains("://") => name.to_owned(),
            None => self.rebased(name.as_ref()),
        }
    }

    fn output(&self, path: &str) -> String {
        self.rebased(path.as_ref())
    }

    fn model_config(&self, source: &str, revision: Option<&str>) -> Option<String> {
        let model = match self.find(source) {
            Some(folder) => ModelFiles::locate("".as_ref(), folder.to_str()?, None).ok(),
            None => on_hub(source, revision, self.is_online),
        };
        model?.config().ok().map(|config| config.text)
    }
}

#[cfg(feature = "hub")]
fn on_hub(id: &str, revision: Option<&str>, is_online: bool) -> Option<ModelFiles> {
    let mut hub = ftc_formats::hub::HubSettings::from_env();
    hub.offline |= !is_online;
    ModelFiles::locate_with("".as_ref(), id, revision, &hub).ok()
}

#[cfg(not(feature = "hub"))]
fn on_hub(_: &str, _: Option<&str>, _: bool) -> Option<ModelFiles> {
    None
}
