//! Which files of a folder or a hub repository make up each split.

use std::collections::{BTreeMap, BTreeSet};

use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use super::pattern::has_wildcard;
use super::tree::Tree;
use super::{card, words};
use crate::data::container::Format;
use crate::files;

pub const TRAIN: &str = "train";
const SAVED_SPLITS: &str = "dataset_dict.json";
const SAVED_STATE: &str = "state.json";
/// Files that describe a data set, in lower case.
const DESCRIPTIONS: [&str; 7] =
    ["readme", "readme.md", "license", "license.md", "dataset_info.json", "dataset_infos.json", SAVED_SPLITS];
/// Files with a data file's ending that seldom hold records.
const NOTES: [&str; 4] = ["readme.txt", "license.txt", "requirements.txt", "config.json"];

/// The files of each split, in order.
pub type Splits = BTreeMap<String, Vec<String>>;

#[derive(Default)]
pub struct Layout {
    pub splits: Splits,
    /// Training files whose names may mean another split. They are that split only to a spec that asks for it.
    pub possible: Splits,
    /// Training files that name no split, beside others that are named for training.
    pub unclear: Vec<String>,
    /// Files that may hold records, and are in no split.
    pub unread: Vec<String>,
    /// Whether `data.config` chose among configurations.
    pub is_configured: bool,
}

impl Layout {
    fn of_splits(splits: Splits) -> Self {
        Self { splits, ..Self::default() }
    }
}

/// The files that fit `patterns`, as the split `train`.
pub fn of_files(tree: &Tree, patterns: &[String]) -> Result<Layout> {
    let names: Vec<&str> = tree.names.iter().map(String::as_str).collect();
    let is_idle = |pattern: &&String| card::matching(pattern.trim_start_matches("./"), &names).is_empty();
    if let Some(pattern) = patterns.iter().find(is_idle) {
        let remedy = super::choices("`files`", Some(pattern), names.iter().copied().filter(|name| is_data(name)));
        return Err(Diagnostic::new(format!("no file fits `{pattern}`"), remedy));
    }
    let patterns = Vec::from_iter(patterns.iter().map(|pattern| (TRAIN, pattern.as_str())));
    Ok(Layout::of_splits(by_patterns(&patterns, &names)))
}

pub fn of(tree: &Tree, config: Option<&str>) -> Result<Layout> {
    let names: Vec<&str> = tree.names.iter().map(String::as_str).collect();
    let configs = if names.contains(&card::FILE) { card::read(&tree.metadata(card::FILE)?)? } else { Vec::new() };
    let converted = (configs.is_empty() && !tree.is_local()).then(|| converted_configs(&names)).flatten();
    let configs = converted.unwrap_or(configs);
    let declared = (!configs.is_empty()).then(|| card::choose(&configs, config)).transpose()?;
    // Without a card, a configuration is a folder.
    let is_folder = |folder: &&str| names.iter().any(|name| name.starts_with(&format!("{folder}/")));
    let folder = declared.map_or(config.filter(is_folder), |declared| declared.data_dir.as_deref());
    let prefix = match folder.map(|folder| folder.trim_start_matches("./").trim_end_matches('/')) {
        None | Some("" | ".") => String::new(),
        Some(folder) => format!("{folder}/"),
    };
    let names: Vec<&str> = names.iter().filter_map(|name| name.strip_prefix(&prefix)).collect();
    let saved = BTreeSet::from_iter(names.iter().filter(|name| name.ends_with(".arrow")).map(|name| parent(name).0));
    let is_state = |name: &str| parent(name).1 == SAVED_STATE && saved.contains(parent(name).0);
    let contents = Vec::from_iter(names.iter().copied().filter(|name| may_be_data(name) && !is_state(name)));
    let data: Vec<&str> = contents.iter().copied().filter(|name| is_data(name)).collect();
    let patterns = declared.map(card::Config::patterns).unwrap_or_default();

    let mut layout = if !patterns.is_empty() {
        Layout::of_splits(by_patterns(&patterns, &names))
    } else if names.contains(&SAVED_SPLITS) {
        let mut splits = Splits::new();
        for split in listed(tree, &format!("{prefix}{SAVED_SPLITS}"), "splits", |split| split)? {
            let shards = saved_shards(tree, &format!("{prefix}{split}/"))?;
            splits.insert(split.clone(), shards.iter().map(|shard| format!("{split}/{shard}")).collect());
        }
        Layout::of_splits(splits)
    } else if names.contains(&SAVED_STATE) && data.iter().any(|name| name.ends_with(".arrow")) {
        Layout::of_splits([(TRAIN.to_owned(), saved_shards(tree, &prefix)?)].into())
    } else {
        by_name(&data, tree.is_local())?
    };

    // A card's author has chosen among the files, and those of one configuration are not missing from another.
    if configs.len() <= 1 && (tree.is_local() || patterns.is_empty()) {
        let read = BTreeSet::from_iter(layout.splits.values().flatten().map(String::as_str));
        let candidates = if tree.is_local() { contents } else { data };
        layout.unread = candidates.into_iter().filter(|name| !read.contains(name)).map(str::to_owned).collect();
    }
    let lists = layout.splits.values_mut().chain(layout.possible.values_mut());
    lists.chain([&mut layout.unclear, &mut layout.unread]).flatten().for_each(|name| name.insert_str(0, &prefix));
    Ok(Layout { is_configured: declared.is_some() || folder.is_some(), ..layout })
}

/// A file's folder and its own name.
fn parent(name: &str) -> (&str, &str) {
    name.rsplit_once('/').unwrap_or(("", name))
}

/// The configurations of the hub's conversion to Parquet, whose paths are `CONFIG/SPLIT/0000.parquet`.
///
/// The paths tell it, and not the branch's name, because a plan has only the commit.
fn converted_configs(names: &[&str]) -> Option<Vec<card::Config>> {
    let is_number = |digits: &str| !digits.is_empty() && digits.bytes().all(|digit| digit.is_ascii_digit());
    let mut configs = BTreeMap::<_, BTreeSet<_>>::new();
    for name in names.iter().filter(|name| is_data(name)) {
        let [config, folder, number] = name.strip_suffix(".parquet")?.split('/').collect::<Vec<_>>()[..] else {
            return None;
        };
        (number.len() == 4 && is_number(number)).then_some(())?;
        // A split of very many files goes on in `train-part1`.
        let split = folder.rsplit_once("-part").filter(|(_, part)| is_number(part)).map_or(folder, |(split, _)| split);
        configs.entry(config).or_default().insert((split, folder));
    }
    let has_usual_split = configs.values().flatten().any(|(split, _)| words::splits_in(split).next().is_some());
    let configs = configs.into_iter().map(|(name, folders)| card::Config::of_folders(name, folders));
    (has_usual_split || !names.contains(&card::FILE)).then(|| configs.collect())
}

/// A file that is named with no wildcard is in its split even if it is missing, which reading it will report.
fn by_patterns(patterns: &[(&str, &str)], names: &[&str]) -> Splits {
    let (mut splits, mut seen) = (Splits::new(), BTreeSet::new());
    for (split, pattern) in patterns {
        let pattern = pattern.trim_start_matches("./");
        let mut found = if has_wildcard(pattern) { card::matching(pattern, names) } else { vec![pattern] };
        found.retain(|name| (is_data(name) || *name == pattern) && seen.insert((*split, *name)));
        splits.entry((*split).to_owned()).or_default().extend(found.into_iter().map(str::to_owned));
    }
    splits
}

fn saved_shards(tree: &Tree, prefix: &str) -> Result<Vec<String>> {
    listed(tree, &format!("{prefix}{SAVED_STATE}"), "_data_files", |shard| &shard["filename"])
}

/// The names in a list of a JSON file that `save_to_disk` wrote.
fn listed(tree: &Tree, file: &str, key: &str, name: fn(&Value) -> &Value) -> Result<Vec<String>> {
    let path = tree.metadata(file)?;
    let fault = |cause: String| Diagnostic::new(cause, "save the data set again").at(path.display());
    let object = files::read_object(&path)?;
    let entries =
        object.get(key).and_then(Value::as_array).ok_or_else(|| fault(format!("there is no list `{key}`")))?;
    let checked = |entry| match name(entry).as_str() {
        Some(name) if files::stays_inside(name) => Ok(name.to_owned()),
        _ => Err(fault(format!("`{key}` has {}, which is not a name within the folder", name(entry)))),
    };
    entries.iter().map(checked).collect()
}

/// False for what is hidden, describes the data, or is a spec or a plan.
fn may_be_data(name: &str) -> bool {
    let (folder, own_name) = parent(name);
    !name.split('/').any(|part| part.starts_with('.'))
        && !folder.split('/').any(|part| part.starts_with("__"))
        && !DESCRIPTIONS.contains(&own_name.to_lowercase().as_str())
        && ![".ron", ".plan"].iter().any(|ending| name.ends_with(ending))
}

fn is_data(name: &str) -> bool {
    let own_name = parent(name).1.to_lowercase();
    // Excel keeps `~$NAME.xlsx` beside a workbook that is open.
    let is_note = NOTES.contains(&own_name.as_str()) || own_name.starts_with("~$");
    may_be_data(name) && !is_note && format(&own_name).is_some()
}

fn format(name: &str) -> Option<Format> {
    Format::of_name(name).map(|(format, _)| format)
}

pub fn in_doubt(cause: String) -> Diagnostic {
    Diagnostic::new(cause, "name the files to read, or give a pattern such as `data/*.jsonl`")
}

/// On the hub, where Python leaves out the files that do not fit, so does this. In a user's folder it asks.
fn by_name(names: &[&str], is_local: bool) -> Result<Layout> {
    let pushed = words::pushed(names);
    if !is_local {
        let mut splits = if pushed.is_empty() { words::on_hub(names) } else { pushed };
        splits.values_mut().for_each(keep_commonest_format);
        return Ok(Layout::of_splits(splits));
    }
    let layout = if pushed.is_empty() { words::in_folder(names) } else { Layout::of_splits(pushed) };
    let names = || layout.splits.values().flatten();
    let is_text = |name: &&String| format(name) == Some(Format::Text);
    if let (Some(text), Some(other)) = (names().find(is_text), names().find(|name| !is_text(name))) {
        return Err(in_doubt(format!("`{text}` beside `{other}` may be data or a note")));
    }
    let mut stems = BTreeMap::new();
    for name in names() {
        if let Some(twin) = stems.insert(Format::of_name(name).map(|(_, stem)| stem), name) {
            return Err(in_doubt(format!("`{twin}` and `{name}` may hold the same records")));
        }
    }
    Ok(layout)
}

fn keep_commonest_format(files: &mut Vec<String>) {
    let mut counts = BTreeMap::<_, usize>::new();
    files.iter().for_each(|name| *counts.entry(format(name)).or_default() += 1);
    let commonest = counts.into_iter().map(|(format, count)| (count, format)).max().and_then(|(_, format)| format);
    files.retain(|name| format(name) == commonest);
}
