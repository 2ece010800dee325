//! The lines of one section of a diff.

use std::collections::HashMap;

use ftc_ir::units::{bytes, count};

use crate::numbered::{Alike, gather};

/// A list of more entries than this is cut, and says how many it leaves out.
const MOST_ENTRIES: usize = 6;
/// A longer value, such as a template, is shown from a little before its first difference.
const MOST_CHARACTERS: usize = 120;
const CONTEXT: usize = 20;

#[derive(Clone, Debug, Default)]
pub(super) struct Changes(Vec<(String, String)>);

/// Joins two lists by name: the first's names in order, then those that only the second has.
pub(super) fn paired<T>(lists: [Vec<(&str, T)>; 2]) -> Vec<(&str, [Option<T>; 2])> {
    let (mut places, mut pairs) = (HashMap::new(), Vec::new());
    for (side, list) in lists.into_iter().enumerate() {
        for (name, item) in list {
            let place = *places.entry(name).or_insert_with(|| {
                pairs.push((name, [None, None]));
                pairs.len() - 1
            });
            pairs[place].1[side] = Some(item);
        }
    }
    pairs
}

pub(super) fn or_absent(texts: [Option<String>; 2]) -> [String; 2] {
    texts.map(|text| text.unwrap_or_else(|| "(absent)".to_owned()))
}

fn excerpts(texts: &[String; 2]) -> [String; 2] {
    let shared = texts[0].chars().zip(texts[1].chars()).take_while(|(a, b)| a == b).count();
    texts.each_ref().map(|text| {
        let length = text.chars().count();
        let start = if length > MOST_CHARACTERS { shared.saturating_sub(CONTEXT) } else { 0 };
        let [before, after] = [start > 0, length > start + MOST_CHARACTERS].map(|cut| if cut { "…" } else { "" });
        format!("{before}{}{after}", String::from_iter(text.chars().skip(start).take(MOST_CHARACTERS)))
    })
}

/// A plan's text must not drive the terminal, or break a line.
fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.to_string() }).collect()
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        let width = self.0.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
        self.0.iter().map(move |(name, text)| printable(&format!("{name:<width$}  {text}")))
    }

    /// Adds a line if the texts differ.
    pub fn change(&mut self, name: &str, texts: [String; 2]) {
        if texts[0] != texts[1] {
            self.0.push((name.to_owned(), excerpts(&texts).join(" → ")));
        }
    }

    /// The difference stands beside the sizes, as rounding can hide it.
    pub fn size(&mut self, name: &str, [before, after]: [usize; 2]) {
        if before != after {
            let sign = if after > before { '+' } else { '-' };
            self.change(name, [bytes(before), format!("{} ({sign}{})", bytes(after), bytes(after.abs_diff(before)))]);
        }
    }

    /// Compares named descriptions. Layers that change alike share a line.
    pub fn list(&mut self, lists: [Vec<(&str, String)>; 2]) {
        let mut changed = gather(paired(lists).into_iter().filter(|(_, [before, after])| before != after)).into_iter();
        for Alike { name, detail, .. } in changed.by_ref().take(MOST_ENTRIES) {
            self.change(&name, or_absent(detail));
        }
        match changed.map(|alike| alike.count).sum() {
            0 => {}
            rest => self.0.push(("…".to_owned(), format!("{} more", count(rest)))),
        }
    }

    pub fn names(&mut self, title: &str, names: &[&str]) {
        let (shown, rest) = names.split_at(names.len().min(MOST_ENTRIES));
        let more = if rest.is_empty() { String::new() } else { format!(" and {} more", count(rest.len())) };
        self.0.extend((!names.is_empty()).then(|| (title.to_owned(), shown.join(", ") + &more)));
    }

    /// Lists what only one of two sets has.
    pub fn members(&mut self, kind: &str, [before, after]: [Vec<&str>; 2]) {
        for (verb, own, other) in [("gone", &before, &after), ("new", &after, &before)] {
            let only: Vec<_> = own.iter().copied().filter(|name| !other.contains(name)).collect();
            self.names(&format!("{kind} {verb}"), &only);
        }
    }

    /// Keeps a section whose parts differ from coming out empty, when none of its lines had the words for it.
    pub fn failing_all(mut self, differs: bool, name: &str, text: &str) -> Self {
        if differs && self.is_empty() {
            self.0.push((name.to_owned(), text.to_owned()));
        }
        self
    }
}
