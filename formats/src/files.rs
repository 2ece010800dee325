//! File operations whose failures are diagnostics.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use ftc_ir::{Diagnostic, Result, python_json};
use serde_json::Value;

pub type Object = serde_json::Map<String, Value>;

pub fn read_text(path: &Path) -> Result<String> {
    read_text_within(path, crate::bounded::MOST_TEXT_BYTES)
}

pub fn read_text_within(path: &Path, most: usize) -> Result<String> {
    let not_text = |_| Diagnostic::new(format!("{} is not UTF-8 text", path.display()), "save it as UTF-8");
    let text = String::from_utf8(crate::read_at_most("read", path, most)?).map_err(not_text)?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Reads as Python does. [`write_json`] writes its `NaN` and `Infinity` back as they were.
pub fn read_object(path: &Path) -> Result<Object> {
    serde_json::from_str(&python_json::to_standard(&read_text(path)?)).map_err(|error| {
        Diagnostic::new(
            format!("{} is not a JSON object: {error}", path.display()),
            "correct the file, or copy or download it again",
        )
        .at(format!("{}:{}", path.display(), error.line()))
    })
}

pub fn create_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).map_err(|error| Diagnostic::io("create", path, &error))
}

/// Writes a file and waits for the disk to hold it.
pub fn write(path: &Path, content: &[u8]) -> Result<()> {
    fill(path, content)
}

/// As `write`, with another file's content.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    fill(to, File::open(from).map_err(|error| Diagnostic::io("read", from, &error))?)
}

fn fill(path: &Path, mut content: impl Read) -> Result<()> {
    path.parent().map_or(Ok(()), create_folder)?;
    File::create(path)
        .and_then(|mut file| io::copy(&mut content, &mut file).and_then(|_| file.sync_all()))
        .map_err(|error| Diagnostic::io("write", path, &error))
}

pub fn write_json(path: &Path, value: &Value) -> Result<()> {
    write(path, python_json::from_standard(format!("{value:#}\n")).as_bytes())
}

/// Whether `name`, joined to a folder, is sure to lie below it.
pub fn stays_inside(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

/// The sorted paths of the files below a folder, relative to it. Hidden ones are left out.
pub fn names_below(folder: &Path) -> Result<Vec<String>> {
    let (mut names, mut pending, mut seen) = (Vec::new(), vec![String::new()], std::collections::BTreeSet::new());
    while let Some(prefix) = pending.pop() {
        let path = folder.join(&prefix);
        let unreadable = |error| Diagnostic::io("read", &path, &error);
        // A link may lead back up.
        if !seen.insert(path.canonicalize().map_err(unreadable)?) {
            continue;
        }
        let entries = fs::read_dir(&path).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
        let entries: std::collections::BTreeSet<_> = entries.map_err(unreadable)?;
        for name in entries.iter().map(|name| name.to_string_lossy()).filter(|name| !name.starts_with('.')) {
            if path.join(&*name).is_dir() {
                pending.push(format!("{prefix}{name}/"));
            } else {
                names.push(format!("{prefix}{name}"));
            }
        }
    }
    names.sort();
    Ok(names)
}

pub fn hash_file(path: &Path) -> Result<blake3::Hash> {
    File::open(path)
        .and_then(|file| Ok(blake3::Hasher::new().update_reader(file)?.finalize()))
        .map_err(|error| Diagnostic::io("read", path, &error))
}

/// The 128 bits of a hash that plans and file names carry.
pub fn fingerprint(hash: blake3::Hash) -> String {
    hash.to_hex()[..32].to_owned()
}

/// An environment variable, unless it is empty.
pub fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The folder in which this user's programs keep their caches.
pub fn user_cache() -> PathBuf {
    variable("XDG_CACHE_HOME").unwrap_or_else(|| std::env::home_dir().unwrap_or_else(std::env::temp_dir).join(".cache"))
}

/// The name beside `path` that its last part is most likely a misspelling of.
pub fn nearest_sibling(path: &Path) -> Option<String> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut names: Vec<String> =
        fs::read_dir(folder).ok()?.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
    names.sort();
    ftc_ir::nearest(path.file_name()?.to_str()?, names.iter().map(String::as_str)).map(str::to_owned)
}
