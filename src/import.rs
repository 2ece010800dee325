//! Other tools' configs as specs, and a first spec for a new job: the reading that these need.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use ftc_compiler::import::{Fate, Files, Translation, starter, translate};
use ftc_formats::model::ModelFiles;
use ftc_ir::Result;
use ftc_ir::units::plural;

use crate::{Error, folder_of};

const MAX_CONFIG_BYTES: u64 = 1 << 20;
/// The endings that mark a name such as `data/train.jsonl` as a file's, though it has a hub id's form.
const FILE_ENDINGS: [&str; 9] = ["json", "jsonl", "csv", "tsv", "txt", "parquet", "arrow", "gz", "jinja"];

/// An Axolotl or alignment-handbook config, translated. It displays as a summary of what became of its keys.
#[derive(Clone, Debug)]
pub struct Import(pub(crate) Translation);

impl Import {
    /// Translates `config`, with the accelerate config that launches it, for a spec in `folder`. Needs no network.
    ///
    /// The config's paths start in the current folder, as they do for those tools, or failing that beside the config.
    pub fn read(config: &Path, accelerate: Option<&Path>, folder: &Path) -> Result<Self> {
        let disk = Disk { beside: folder_of(config), spec: folder };
        let (config, accelerate) = (config.to_string_lossy(), accelerate.map(Path::to_string_lossy));
        translate(&config, accelerate.as_deref(), &disk).map(Self)
    }

    /// The spec, with an account of every key in its comments. It does without the refused ones.
    pub fn spec(&self) -> &str {
        &self.0.text
    }

    /// Names the keys that ftc cannot honour, if there are any.
    pub fn refusal(&self) -> Option<Error> {
        let remedy = "remove such keys; or `ftc import` the config, and use the spec, which does without them";
        self.about(Fate::Refused, "ftc refuses", remedy)
    }

    pub(crate) fn replacements(&self) -> Option<Error> {
        self.about(Fate::Replaced, "ftc replaces", "`ftc import` writes the spec that this config stands for")
    }

    fn count(&self, fate: Fate) -> usize {
        self.0.account.iter().filter(|entry| entry.fate == fate).count()
    }

    fn about(&self, fate: Fate, verb: &str, remedy: &str) -> Option<Error> {
        let cause =
            || format!("{verb} {}:\n    {}", plural(self.count(fate), "key"), self.0.notes(fate).join("\n    "));
        (self.count(fate) > 0).then(|| Error::new(cause(), remedy))
    }

    /// The translation of `file`, if it is a YAML config that ftc can honour whole.
    pub(crate) fn of_yaml(file: &Path) -> Result<Option<Self>> {
        if !is_yaml(file) {
            return Ok(None);
        }
        let import = Self::read(file, None, folder_of(file))?;
        import.refusal().map_or(Ok(Some(import)), Err)
    }
}

/// Whether `file` is named as a YAML config.
pub fn is_yaml(file: &Path) -> bool {
    file.extension().is_some_and(|ending| ["yml", "yaml"].iter().any(|yaml| ending.eq_ignore_ascii_case(yaml)))
}

impl fmt::Display for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fates = [
            ("translated", Fate::Translated),
            ("not needed", Fate::NotNeeded),
            ("replaced", Fate::Replaced),
            ("refused", Fate::Refused),
        ];
        for (name, fate) in fates {
            writeln!(f, "{name:<12}{}", plural(self.count(fate), "key"))?;
            if matches!(fate, Fate::Replaced | Fate::Refused) {
                self.0.notes(fate).iter().try_for_each(|note| writeln!(f, "    {note}"))?;
            }
        }
        Ok(())
    }
}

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
    let text = decode(&bytes).unwrap_or_else(|| String::from_utf8_lossy(&bytes).into_owned());
    let text = text.trim_start_matches(|c: char| c.is_whitespace() || "\u{feff}[".contains(c));
    match serde_json::Deserializer::from_str(text).into_iter::<serde_json::Map<_, _>>().next()? {
        Ok(record) => Some(record.keys().cloned().collect()),
        Err(_) => {
            Some(text.lines().next()?.split([',', ';', '\t']).map(|name| name.trim_matches('"').into()).collect())
        }
    }
}

/// One byte more than a config may have.
fn start_of(file: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(file)?.take(MAX_CONFIG_BYTES + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// UTF-8, or UTF-16 with a byte-order mark.
fn decode(bytes: &[u8]) -> Option<String> {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes.to_vec()).ok().filter(|text| !text.contains('\0')),
    };
    char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
}

fn is_hub_id(name: &str) -> bool {
    let name = name.split_once('@').map_or(name, |(id, _revision)| id);
    let is_file = name.rsplit_once('.').is_some_and(|(_, end)| FILE_ENDINGS.contains(&end.to_lowercase().as_str()));
    let is_part = |part: &str| {
        part.starts_with(char::is_alphanumeric) && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    !is_file && name.matches('/').count() <= 1 && name.split('/').all(is_part)
}

struct Disk<'a> {
    /// The config's folder.
    beside: &'a Path,
    /// The spec's folder.
    spec: &'a Path,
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
        let bytes = start_of(&file).map_err(|error| Error::io("read", &file, &error).with_remedy("check the path"))?;
        if bytes.len() as u64 > MAX_CONFIG_BYTES {
            return Err(Error::new("the file is too large for a config", "name the job's YAML file").at(path));
        }
        decode(&bytes).ok_or_else(|| Error::new("the config is not UTF-8 text", "save it as UTF-8").at(path))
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
            None => cached(source, revision),
        };
        model?.config().ok().map(|config| config.text)
    }
}

#[cfg(feature = "hub")]
fn cached(id: &str, revision: Option<&str>) -> Option<ModelFiles> {
    let mut hub = ftc_formats::hub::HubSettings::from_env();
    hub.offline = true;
    ModelFiles::locate_with("".as_ref(), id, revision, &hub).ok()
}

#[cfg(not(feature = "hub"))]
fn cached(_: &str, _: Option<&str>) -> Option<ModelFiles> {
    None
}
