//! Tells the files that ftc wrote from those that a user has added or edited, and removes only the former.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use ftc_ir::{Diagnostic, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::file_names::TOOL_TEMPLATE_FILE;
use crate::{card, description, files, peft};

/// The file that marks a folder as an export. It holds the provenance and a [`Listing`].
pub const EXPORT_MARK: &str = ".ftc-export";
pub const MERGE_MARK: &str = ".ftc-merge";
const LISTING_KEY: &str = "files";
const INDEX: &str = "model.safetensors.index.json";

/// Files as ftc wrote them: each name within its folder, with the BLAKE3 of the content.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing(BTreeMap<String, String>);

impl Listing {
    /// Of the files of a result or a description that ftc has just written.
    pub fn of(folder: &Path) -> Result<Self> {
        Self::of_names(folder, result_files(folder))
    }

    fn of_names(folder: &Path, names: impl IntoIterator<Item = String>) -> Result<Self> {
        let entry = |name: String| Ok((name.clone(), files::hash_file(&folder.join(name))?.to_string()));
        names.into_iter().map(entry).collect::<Result<_>>().map(Self)
    }

    /// What the file `mark` in `folder` lists. The first release's marks list nothing.
    pub fn marked(folder: &Path, mark: &str) -> Self {
        let listed = files::read_object(&folder.join(mark)).ok().and_then(|mut mark| mark.shift_remove(LISTING_KEY));
        listed.and_then(|listed| serde_json::from_value(listed).ok()).unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `name` is listed, and is in `folder` with that content.
    pub fn holds(&self, folder: &Path, name: &str) -> bool {
        self.0.get(name).is_some_and(|hash| hash_of(folder, name).as_ref() == Some(hash))
    }

    /// The first listed file that `folder` lacks or has with other content.
    pub fn first_changed(&self, folder: &Path) -> Option<&str> {
        self.0.keys().map(String::as_str).find(|name| !self.holds(folder, name))
    }
}

/// `None` for anything but a regular file within `folder`: ftc makes no links.
fn hash_of(folder: &Path, name: &str) -> Option<String> {
    let path = folder.join(name);
    let is_plain = files::stays_inside(name) && path.symlink_metadata().is_ok_and(|stat| stat.is_file());
    is_plain.then(|| files::hash_file(&path).ok()).flatten().map(|hash| hash.to_string())
}

fn is_weights(name: &str) -> bool {
    let is_number = |text: &str| text.len() == 5 && text.bytes().all(|digit| digit.is_ascii_digit());
    let shard = name.strip_prefix("model-").and_then(|rest| rest.strip_suffix(".safetensors")?.split_once("-of-"));
    [peft::WEIGHTS_FILE, "model.safetensors", INDEX].contains(&name)
        || shard.is_some_and(|(number, count)| is_number(number) && is_number(count))
}

/// The names in `folder` that a result may have. The index comes last, after the shards that it names.
fn result_files(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let weights = entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(|name| is_weights(name));
    let small = description::names().chain([card::FILE]).filter(|name| folder.join(name).symlink_metadata().is_ok());
    let mut names = Vec::from_iter(small.map(str::to_owned).chain(weights));
    names.sort_by_key(|name| name == INDEX);
    names
}

/// Writes the file `mark`, with the fields of `record` and a listing of the result in `folder`.
pub fn write_mark(folder: &Path, mark: &str, mut record: Value) -> Result<()> {
    record[LISTING_KEY] = serde_json::json!(Listing::of(folder)?);
    files::write_json(&folder.join(mark), &record)
}

/// Writes the file `mark`, with a listing of `names` in `folder`.
pub fn write_listing(folder: &Path, mark: &str, names: &[&str]) -> Result<()> {
    let listing = Listing::of_names(folder, names.iter().map(|name| (*name).to_owned()))?;
    files::write_json(&folder.join(mark), &serde_json::json!({LISTING_KEY: listing}))
}

/// Moves what is not ftc's out of its way, to `NAME.kept` or the first free `NAME.kept-N`. Gives the warning.
pub fn set_aside(path: &Path) -> Result<Diagnostic> {
    let name = |number| path.with_added_extension(if number == 1 { "kept".into() } else { format!("kept-{number}") });
    let free: PathBuf = (1..u64::MAX).map(name).find(|name| name.symlink_metadata().is_err()).unwrap_or_default();
    rename(path, &free)?;
    let cause = format!("{} may not be as ftc wrote it, and is kept as {}", path.display(), free.display());
    Ok(Diagnostic::new(cause, "delete that if you do not need it"))
}

pub fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).map_err(|error| Diagnostic::io("rename", from, &error))
}

/// A file that is not there is no error.
pub fn remove_file(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Diagnostic::io("remove", path, &error)),
        _ => Ok(()),
    }
}

/// Waits for the disk to hold a folder's entries.
pub fn sync(folder: &Path) -> Result<()> {
    File::open(folder).and_then(|folder| folder.sync_all()).map_err(|error| Diagnostic::io("flush", folder, &error))
}

/// Removes `names`, and then `folder` if that leaves it empty. Gives whether it is gone.
fn remove_all<'a>(folder: &Path, names: impl IntoIterator<Item = &'a str>) -> Result<bool> {
    names.into_iter().try_for_each(|name| remove_file(&folder.join(name)))?;
    _ = folder.join(TOOL_TEMPLATE_FILE).parent().map(fs::remove_dir);
    Ok(fs::remove_dir(folder).is_ok())
}

/// Removes a folder that ftc was still writing, and so has no listing. Files with names of their own stay in it.
/// Gives whether it is gone.
pub fn remove_draft(folder: &Path) -> Result<bool> {
    if !folder.symlink_metadata().is_ok_and(|stat| stat.is_dir()) {
        return Ok(!folder.is_symlink() && !folder.exists());
    }
    remove_all(folder, result_files(folder).iter().map(String::as_str).chain([EXPORT_MARK, MERGE_MARK]))
}

/// Makes an empty folder, in place of a draft that a killed process has left.
pub fn new_draft(folder: &Path) -> Result<()> {
    if !remove_draft(folder)? && folder.is_dir() {
        set_aside(folder)?;
    }
    fs::create_dir(folder).map_err(|error| Diagnostic::io("create", folder, &error))
}

/// Removes the files that `mark` lists and that are unchanged, the mark first. All else stays where it is.
pub fn remove_listed(folder: &Path, mark: &str) -> Result<()> {
    let listing = Listing::marked(folder, mark);
    if listing.is_empty() {
        return Ok(());
    }
    let own = Vec::from_iter(listing.0.keys().map(String::as_str).filter(|name| listing.holds(folder, name)));
    remove_all(folder, [mark].into_iter().chain(own)).map(drop)
}

/// Whether `folder` was written with the very files of `draft`, still has them all, and has the weights unchanged.
pub fn is_installed(draft: &Path, folder: &Path, mark: &str) -> bool {
    let listing = Listing::marked(draft, mark);
    let is_there =
        |name: &String| if is_weights(name) { listing.holds(folder, name) } else { folder.join(name).exists() };
    listing == Listing::marked(folder, mark) && listing.0.keys().all(is_there)
}

/// Moves the marked result in `draft` to `folder`, in place of an earlier one. Gives a warning for each file that it
/// has set aside: one with a name that results use, but not known to be as ftc wrote it. Other files are not touched.
pub fn install(draft: &Path, folder: &Path, mark: &str) -> Result<Vec<Diagnostic>> {
    sync(draft)?;
    // A new or an empty folder takes one rename.
    if fs::rename(draft, folder).is_ok() {
        return sync(&folder.join("..")).map(|()| Vec::new());
    }
    // All hashing comes first, so that the folder is between two results for only a few renames.
    let listings = [folder, draft].map(|place| Listing::marked(place, mark));
    // A file of the new result is left by a process that was killed in here.
    let is_own = |name: &String| {
        hash_of(folder, name).is_some_and(|hash| listings.iter().any(|listing| listing.0.get(name) == Some(&hash)))
    };
    let (own, others): (Vec<_>, Vec<_>) = result_files(folder).into_iter().partition(is_own);
    let warnings = others.iter().map(|name| set_aside(&folder.join(name))).collect::<Result<_>>()?;
    let names = result_files(draft);
    // Without an index, no reader takes a mix of old and new shards for a model.
    if names.iter().any(|name| name == INDEX) {
        remove_file(&folder.join(INDEX))?;
    }
    for name in &names {
        let path = folder.join(name);
        path.parent().map_or(Ok(()), files::create_folder)?;
        rename(&draft.join(name), &path)?;
    }
    remove_all(folder, own.iter().filter(|name| !names.contains(name)).map(String::as_str))?;
    rename(&draft.join(mark), &folder.join(mark))?;
    remove_draft(draft)?;
    sync(folder).map(|()| warnings)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn result(folder: &Path, entries: &[(&str, &str)]) {
        entries.iter().for_each(|(name, text)| files::write(&folder.join(name), text.as_bytes()).unwrap());
        write_mark(folder, MERGE_MARK, Value::Null).unwrap();
    }

    fn contents(folder: &Path) -> Vec<String> {
        let entry = |name: String| format!("{name}={}", files::read_text(&folder.join(&name)).unwrap());
        files::names_below(folder).unwrap().into_iter().map(entry).collect()
    }

    #[test]
    fn a_new_result_replaces_unchanged_files_and_keeps_all_others() {
        let root = tempfile::tempdir().unwrap();
        let [folder, draft] = ["folder", "draft"].map(|name| root.path().join(name));
        let shard = "model-00001-of-00002.safetensors";
        result(&folder, &[(shard, "old"), (INDEX, "old"), ("README.md", "old"), (TOOL_TEMPLATE_FILE, "old")]);
        for name in ["README.md", "README.md.kept", "chat_template.jinja", "notes/a"] {
            files::write(&folder.join(name), b"mine").unwrap();
        }
        result(&draft, &[("model.safetensors", "new"), ("README.md", "new")]);
        assert_eq!(install(&draft, &folder, MERGE_MARK).unwrap().len(), 2);
        let mine = ["README.md.kept=mine", "README.md.kept-2=mine", "chat_template.jinja.kept=mine", "notes/a=mine"];
        assert_eq!(
            contents(&folder),
            [&["README.md=new"], &mine[..3], &["model.safetensors=new"], &mine[3..]].concat()
        );
        assert!(!draft.exists() && !folder.join("additional_chat_templates").exists());

        files::write(&folder.join("README.md"), b"mine").unwrap();
        remove_listed(&folder, MERGE_MARK).unwrap();
        assert_eq!(contents(&folder), [&["README.md=mine"], &mine[..]].concat());
    }

    #[test]
    fn a_listing_leads_nowhere_outside_its_folder() {
        let root = tempfile::tempdir().unwrap();
        files::write(&root.path().join("outside"), b"mine").unwrap();
        files::create_folder(&root.path().join("folder")).unwrap();
        write_listing(&root.path().join("folder"), MERGE_MARK, &["../outside"]).unwrap();
        remove_listed(&root.path().join("folder"), MERGE_MARK).unwrap();
        assert_eq!(contents(root.path()), ["outside=mine"]);
    }
}
