//! What the words in files' paths say of their splits.

use std::collections::{BTreeMap, BTreeSet};

use super::layout::{Layout, Splits, TRAIN};
use super::shards;
use crate::data::container::Format;

/// Each usual split, and the words that stand for it.
const SPLIT_WORDS: [(&str, &[&str]); 3] = [
    (TRAIN, &["train", "training"]),
    ("validation", &["validation", "valid", "dev", "val"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];
/// Words that name no subject, so that `test_data` says no more than `test`.
const FILLERS: [&str; 11] =
    ["data", "dataset", "set", "split", "part", "shard", "chunk", "of", "records", "examples", "v"];

fn words(text: &str) -> impl Iterator<Item = String> {
    text.split(|letter: char| !letter.is_alphabetic()).filter(|word| !word.is_empty()).map(str::to_lowercase)
}

fn split_of(word: &str) -> Option<&'static str> {
    SPLIT_WORDS.iter().find(|(_, words)| words.contains(&word)).map(|(split, _)| *split)
}

/// The usual splits that `text` has a word for, in its order.
pub fn splits_in(text: &str) -> impl Iterator<Item = &'static str> {
    words(text).filter_map(|word| split_of(&word))
}

fn folder_and_stem(name: &str) -> (&str, &str) {
    let stem = Format::of_name(name).map_or(name, |(_, stem)| stem);
    stem.rsplit_once('/').unwrap_or(("", stem))
}

fn group<'a, 'b, S: IntoIterator<Item = &'b str>>(names: &[&'a str], splits_of: impl Fn(&'a str) -> S) -> Splits {
    let mut splits = Splits::new();
    for name in names {
        for split in BTreeSet::from_iter(splits_of(name)) {
            splits.entry(split.to_owned()).or_default().push((*name).to_owned());
        }
    }
    splits
}

/// The splits of shards that lie in `data/`, as `push_to_hub` writes them.
pub fn pushed(names: &[&str]) -> Splits {
    group(names, |name| shards::split_of(name).filter(|(folder, _)| *folder == "data").map(|(_, split)| split))
}

/// As in Python: by the folders' names, or else by the files' own, or else all for training.
pub fn on_hub(names: &[&str]) -> Splits {
    let mut splits = group(names, |name| splits_in(folder_and_stem(name).0));
    let by_stem = || group(names, |name| splits_in(folder_and_stem(name).1));
    if splits.is_empty() {
        splits = by_stem();
    }
    if !splits.contains_key(TRAIN) {
        // Where Python would have nothing to train on, the files that no other split can claim.
        let is_free = |name: &&str| splits_in(name).all(|split| split == TRAIN);
        let free = Vec::from_iter(names.iter().copied().filter(is_free));
        let named = group(&free, splits_in);
        splits.extend(if named.is_empty() { group(&free, |_| [TRAIN]) } else { named });
    }
    splits
}

/// One part of a path, as the split that its last such word names, and the rest that it says.
fn split_and_subject(part: &str) -> (Option<&'static str>, Vec<String>) {
    let mut subject = Vec::from_iter(words(part).filter(|word| !FILLERS.contains(&word.as_str())));
    let position = subject.iter().rposition(|word| split_of(word).is_some());
    (position.and_then(|position| split_of(&subject.remove(position))), subject)
}

/// The folders and the stem in a file's path, from the innermost, each with the folder that it lies in.
fn parts(name: &str) -> impl Iterator<Item = (&str, &str)> {
    std::iter::successors(Some(folder_and_stem(name)), |(folder, _)| {
        (!folder.is_empty()).then(|| folder.rsplit_once('/').unwrap_or(("", folder)))
    })
}

/// In a user's folder, `web_dev.jsonl` is likelier a subject than a split. So a word counts only where it is the whole
/// name, or sets a name apart from its neighbour's, or where every file has one.
pub fn in_folder(names: &[&str]) -> Layout {
    let mut neighbours = BTreeMap::<_, BTreeSet<_>>::new();
    for (folder, part) in names.iter().flat_map(|name| parts(name)) {
        let (split, subject) = split_and_subject(part);
        neighbours.entry((folder, subject)).or_default().insert(split);
    }
    let certain = |name| {
        let is_variant = |split: &&str| words(split).next().is_some_and(|first| split_of(&first).is_some());
        // Such as `train_sft-00000-of-00003.parquet`.
        let variant = shards::split_of(name).map(|(_, split)| split).filter(is_variant);
        variant.map(|split| split_of(split).unwrap_or(split)).or_else(|| {
            parts(name).find_map(|(folder, part)| {
                let (split, subject) = split_and_subject(part);
                split.filter(|_| subject.is_empty() || neighbours[&(folder, subject)].len() > 1)
            })
        })
    };
    let likely = |name| certain(name).or_else(|| splits_in(name).last());
    let by_any_word = group(names, likely);
    if by_any_word.contains_key(TRAIN) && names.iter().all(|name| likely(name).is_some()) {
        return Layout { splits: by_any_word, ..Layout::default() };
    }
    let rest = Vec::from_iter(names.iter().copied().filter(|name| certain(name).is_none()));
    let has_train = names.iter().any(|name| certain(name) == Some(TRAIN));
    Layout {
        splits: group(names, |name| [certain(name).unwrap_or(TRAIN)]),
        possible: group(&rest, |name| likely(name).filter(|split| *split != TRAIN)),
        unclear: rest
            .iter()
            .filter(|name| has_train && likely(name).is_none())
            .map(|name| (*name).to_owned())
            .collect(),
        ..Layout::default()
    }
}
