//! Which files of a folder or a hub repository make up each split.

use std::collections::BTreeMap;

use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use super::card;
use super::tree::Tree;
use crate::data::container::Format;
use crate::files;

pub const TRAIN: &str = "train";
const SAVED_SPLITS: &str = "dataset_dict.json";
const SAVED_STATE: &str = "state.json";
/// Each usual split, and the words in a path that stand for it.
const SPLIT_WORDS: [(&str, &[&str]); 3] = [
    (TRAIN, &["train", "training"]),
    ("validation", &["validation", "valid", "dev", "val"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];
/// Files that have a data file's ending and lie beside data, without their endings.
const NOT_DATA: [&str; 7] = ["readme", "license", "requirements", "config", "dataset_info", "dataset_infos", "state"];

pub struct Layout {
    /// The files of each split, in order.
    pub splits: BTreeMap<String, Vec<String>>,
    /// Whether `data.config` chose among configurations.
    pub is_configured: bool,
}

pub fn of(tree: &Tree, config: Option<&str>) -> Result<Layout> {
    let names: Vec<&str> = tree.names.iter().map(String::as_str).collect();
    let configs = if names.contains(&card::FILE) { card::read(&tree.metadata(card::FILE)?)? } else { Vec::new() };
    let declared = (!configs.is_empty()).then(|| card::choose(&configs, config)).transpose()?;
    // Without a card, a configuration is a folder.
    let is_folder = |folder: &&str| names.iter().any(|name| name.starts_with(&format!("{folder}/")));
    let folder = declared.map_or(config.filter(is_folder), |declared| declared.data_dir.as_deref());
    let prefix = match folder.map(|folder| folder.trim_start_matches("./").trim_end_matches('/')) {
        None | Some("" | ".") => String::new(),
        Some(folder) => format!("{folder}/"),
    };
    let names: Vec<&str> = names.iter().filter_map(|name| name.strip_prefix(&prefix)).collect();
    let data: Vec<&str> = names.iter().copied().filter(|name| is_data(name)).collect();
    let patterns = declared.map(card::Config::patterns).unwrap_or_default();

    let mut splits = BTreeMap::<String, Vec<String>>::new();
    if !patterns.is_empty() {
        for (split, pattern) in patterns {
            let mut found = card::matching(pattern, &names);
            found.retain(|name| is_data(name) || *name == pattern);
            let files = splits.entry(split.to_owned()).or_default();
            let known = files.clone();
            files.extend(found.iter().map(|name| name.to_string()).filter(|name| !known.contains(name)));
        }
    } else if names.contains(&SAVED_SPLITS) {
        for split in listed(tree, &format!("{prefix}{SAVED_SPLITS}"), "splits", |split| split)? {
            let shards = saved_shards(tree, &format!("{prefix}{split}/"))?;
            splits.insert(split.clone(), shards.iter().map(|shard| format!("{split}/{shard}")).collect());
        }
    } else if names.contains(&SAVED_STATE) && data.iter().any(|name| name.ends_with(".arrow")) {
        splits.insert(TRAIN.to_owned(), saved_shards(tree, &prefix)?);
    } else {
        splits = by_name(data, tree.is_local())?;
    }
    splits.values_mut().flatten().for_each(|name| name.insert_str(0, &prefix));
    Ok(Layout { splits, is_configured: declared.is_some() || folder.is_some() })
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

fn is_data(name: &str) -> bool {
    let own_name = name.rsplit('/').next().unwrap_or(name);
    !name.split('/').any(|part| part.starts_with('.') || part.starts_with("__"))
        && Format::of_name(own_name).is_some_and(|(_, stem)| !NOT_DATA.contains(&stem.to_lowercase().as_str()))
}

/// The split in a name such as `data/train_sft-00000-of-00003.parquet`.
fn sharded_split(name: &str) -> Option<&str> {
    let (start, _) = name.rsplit('/').next()?.split_once("-of-")?;
    let (split, number) = start.rsplit_once('-')?;
    let is_numbered = number.len() == 5 && number.bytes().all(|digit| digit.is_ascii_digit());
    (is_numbered && (name.starts_with("data/") || usual_split(split).is_some())).then_some(split)
}

/// The usual split that a path names: in its first folder that names one, else in the file's own name.
fn usual_split(name: &str) -> Option<&'static str> {
    let name = name.to_lowercase();
    let mut words = name.split(|letter: char| !letter.is_alphabetic());
    words.find_map(|word| SPLIT_WORDS.iter().find(|(_, words)| words.contains(&word))).map(|(split, _)| *split)
}

/// On the hub, where Python leaves out the files that do not fit, so does this. In a user's folder it asks.
fn by_name(mut names: Vec<&str>, is_local: bool) -> Result<BTreeMap<String, Vec<String>>> {
    let unclear =
        |cause: String| Diagnostic::new(cause, "name the files to read, or give a pattern such as `data/*.jsonl`");
    let format = |name: &str| Format::of_name(name).map(|(format, _)| format);
    if is_local {
        let is_text = |name: &&&str| format(name) == Some(Format::Text);
        if let (Some(text), Some(other)) = (names.iter().find(is_text), names.iter().find(|name| !is_text(name))) {
            return Err(unclear(format!("`{text}` beside `{other}` may be data or a note")));
        }
        let mut stems = BTreeMap::new();
        for name in &names {
            if let Some(twin) = stems.insert(Format::of_name(name).map(|(_, stem)| stem), name) {
                return Err(unclear(format!("`{twin}` and `{name}` may hold the same records")));
            }
        }
    } else if names.iter().any(|name| sharded_split(name).is_some()) {
        names.retain(|name| sharded_split(name).is_some());
    }
    let mut splits = BTreeMap::<Option<&str>, Vec<&str>>::new();
    for name in names {
        splits.entry(sharded_split(name).or(usual_split(name))).or_default().push(name);
    }
    match (splits.remove(&None), splits.get(&Some(TRAIN))) {
        (Some(rest), None) => drop(splits.insert(Some(TRAIN), rest)),
        (Some(rest), Some(train)) if is_local => {
            return Err(unclear(format!("`{}` is for training, but `{}` names no split", train[0], rest[0])));
        }
        _ => {}
    }
    let of_one_format = |mut files: Vec<&str>| {
        let mut counts = BTreeMap::<_, usize>::new();
        files.iter().for_each(|name| *counts.entry(format(name)).or_default() += 1);
        let commonest = counts.into_iter().map(|(format, count)| (count, format)).max().and_then(|(_, format)| format);
        files.retain(|name| is_local || format(name) == commonest);
        files.into_iter().map(str::to_owned).collect()
    };
    Ok(splits.into_iter().filter_map(|(split, files)| Some((split?.to_owned(), of_one_format(files)))).collect())
}
