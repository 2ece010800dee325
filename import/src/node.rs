//! A config as a tree. Each key is given a verdict as it is read, so those that nothing read stand out at the end.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use ftc_ir::{Diagnostic, Result, nearest};

use super::{Entry, Fate, printable};

const UNKNOWN: &str = "ftc does not know this key";
/// A suggestion costs a comparison with every known key.
const MOST_SUGGESTIONS: usize = 300;
const LONGEST_NAME: usize = 48;

#[derive(Clone)]
pub(super) enum Value {
    Null,
    /// As written. The key that it belongs to decides its type, as in Python, where `2e-4` is text to YAML.
    Scalar(String),
    List(Vec<Node>),
    Map(Vec<Node>),
}

#[derive(Clone)]
pub(super) struct Node {
    pub key: String,
    /// From the root, as in `datasets[0].path`.
    pub path: String,
    pub file: Rc<str>,
    pub line: usize,
    pub value: Value,
    /// Whether YAML makes it text, whatever it spells.
    pub is_quoted: bool,
    /// The first that is given stands. It holds for every key within that has none of its own.
    verdict: OnceCell<(Fate, String)>,
    /// The names that were looked for in this map, to suggest for a misspelt one.
    sought: RefCell<Vec<&'static str>>,
    /// What this map's keys may start with, to no effect.
    prefix: Cell<&'static str>,
}

impl Node {
    pub fn new(value: Value, file: Rc<str>, line: usize) -> Self {
        let (key, path, verdict, sought, prefix) = Default::default();
        Self { key, path, file, line, value, is_quoted: false, verdict, sought, prefix }
    }

    /// Gives every node within its path, and sets aside keys that a later one repeats.
    pub fn name_children(&mut self) {
        let is_map = self.is_map();
        let (Value::List(children) | Value::Map(children)) = &mut self.value else { return };
        let mut later = HashMap::new();
        for (index, child) in children.iter_mut().enumerate().rev() {
            child.path = match (is_map, self.path.as_str()) {
                (false, path) => format!("{path}[{index}]"),
                (true, "") => printable(&child.key),
                (true, path) => format!("{path}.{}", printable(&child.key)),
            };
            if let Some(line) = later.insert(child.key.clone(), child.line).filter(|_| is_map) {
                child.needless(format!("line {line} sets it again"));
            }
            child.name_children();
        }
    }

    pub fn is_map(&self) -> bool {
        matches!(self.value, Value::Map(_))
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    pub fn scalar(&self) -> Option<&str> {
        if let Value::Scalar(text) = &self.value { Some(text) } else { None }
    }

    pub fn children(&self) -> &[Node] {
        if let Value::List(children) | Value::Map(children) = &self.value { children } else { &[] }
    }

    /// Whether it is one of these words, in any letter case. A whole number may end in `.0`.
    pub fn is(&self, words: &str) -> bool {
        let same = |text: &str, word: &str| word.eq_ignore_ascii_case(text) || text.strip_suffix(".0") == Some(word);
        self.scalar().is_some_and(|text| words.split(' ').any(|word| same(text.trim(), word)))
    }

    /// Whether the value asks for nothing.
    pub fn is_off(&self) -> bool {
        match self.scalar() {
            Some(text) => text.is_empty() || self.is("false no off none") || self.number() == Ok(0.0),
            None => self.children().iter().all(Self::is_null),
        }
    }

    pub fn allow_prefix(&self, prefix: &'static str) {
        self.prefix.set(prefix);
    }

    /// The keys of these names that have a value and no verdict yet. A name may end in `*`.
    pub fn all(&self, names: &'static str) -> Vec<&Node> {
        self.sought.borrow_mut().extend(names.split_whitespace().filter(|name| !name.ends_with('*')));
        let named = |name: &'static str| {
            let fits = move |key: &str| name.strip_suffix('*').map_or(key == name, |start| key.starts_with(start));
            let is_named = move |key: &str| fits(key) || key.strip_prefix(self.prefix.get()).is_some_and(fits);
            self.pending().filter(move |child| is_named(&child.key))
        };
        names.split_whitespace().flat_map(named).collect()
    }

    pub fn pending(&self) -> impl Iterator<Item = &Node> {
        self.children().iter().filter(|child| !child.is_null() && child.verdict.get().is_none())
    }

    /// The first of [`Self::all`], which overrules the others.
    pub fn get(&self, names: &'static str) -> Option<&Node> {
        let found = self.all(names);
        let (first, others) = found.split_first()?;
        others.iter().for_each(|other| other.needless(format!("`{}` overrules it", first.path)));
        Some(first)
    }

    /// Like [`Self::get`], for a key that counts only if it is switched on.
    pub fn enabled(&self, names: &'static str) -> Option<&Node> {
        self.all(names).into_iter().filter(|node| node.is_off()).for_each(|node| node.needless("switched off"));
        self.get(names)
    }

    /// Like [`Self::get`], for a key that holds keys.
    pub fn section(&self, names: &'static str) -> Result<Option<&Node>> {
        self.enabled(names).map(Self::map).transpose()
    }

    /// The value of a key, with or without a verdict.
    pub fn peek(&self, key: &str) -> Option<&Node> {
        self.children().iter().rfind(|child| child.key == key).filter(|child| !child.is_null())
    }

    pub fn fault(&self, cause: &str, remedy: &str) -> Diagnostic {
        Diagnostic::new(format!("`{}` {cause}", self.path), remedy).at(format!("{}:{}", self.file, self.line))
    }

    fn is_not(&self, what: &str, example: &str) -> Diagnostic {
        let found = self.scalar().map(|text| format!("`{}`, which is ", printable(text))).unwrap_or_default();
        self.fault(&format!("is {found}not {what}"), &format!("write it like {example}"))
    }

    pub fn map(&self) -> Result<&Self> {
        self.is_map().then_some(self).ok_or_else(|| self.is_not("a map", "`key: value`, indented below it"))
    }

    pub fn text(&self) -> Result<&str> {
        self.scalar().ok_or_else(|| self.is_not("text", "`\"text\"`, in quotes"))
    }

    pub fn flag(&self) -> Result<bool> {
        let on = self.is("true yes on 1");
        (on || self.is("false no off 0")).then_some(on).ok_or_else(|| self.is_not("a switch", "`true` or `false`"))
    }

    pub fn number(&self) -> Result<f64> {
        let number = self.scalar().and_then(|text| text.trim().replace('_', "").parse::<f64>().ok());
        number.filter(|number| number.is_finite()).ok_or_else(|| self.is_not("a number", "`0.05` or `2e-4`"))
    }

    pub fn count(&self) -> Result<u64> {
        let whole = self.number().ok().filter(|number| number.fract() == 0.0 && (0.0..9e15).contains(number));
        whole.map(|number| number as u64).ok_or_else(|| self.is_not("a whole number of 0 or more", "`8`"))
    }

    /// A list's items, or a lone value as a list of one.
    pub fn items(&self) -> &[Node] {
        if let Value::List(items) = &self.value { items } else { std::slice::from_ref(self) }
    }

    pub fn texts(&self) -> Result<Vec<&str>> {
        self.items().iter().map(Self::text).collect()
    }

    pub fn judge(&self, fate: Fate, note: impl Into<String>) {
        self.verdict.get_or_init(|| (fate, note.into()));
    }

    pub fn needless(&self, why: impl Into<String>) {
        self.judge(Fate::NotNeeded, why);
    }

    pub fn replaced(&self, by: impl Into<String>) {
        self.judge(Fate::Replaced, by);
    }

    pub fn refuse(&self, why: impl Into<String>) {
        self.judge(Fate::Refused, why);
    }

    /// Adds an entry for every key within that holds no further keys.
    pub fn account(&self, outer: Option<&(Fate, String)>, entries: &mut Vec<Entry>) {
        for child in self.children() {
            let verdict = child.verdict.get().or(outer);
            if child.children().iter().any(|inner| child.is_map() || inner.is_map() || inner.verdict.get().is_some()) {
                child.account(verdict, entries);
                continue;
            }
            let (fate, note) = match verdict {
                _ if child.is_null() => (Fate::NotNeeded, "empty".to_owned()),
                Some(verdict) => verdict.clone(),
                None if entries.len() > MOST_SUGGESTIONS || child.key.len() > LONGEST_NAME => {
                    (Fate::Refused, UNKNOWN.to_owned())
                }
                None => (Fate::Refused, self.unknown(&child.key)),
            };
            entries.push(Entry { key: child.path.clone(), file: child.file.to_string(), line: child.line, fate, note });
        }
    }

    fn unknown(&self, key: &str) -> String {
        let bare = key.strip_prefix(self.prefix.get()).unwrap_or(key);
        match nearest(bare, self.sought.borrow().iter().copied()) {
            Some(name) if name == bare => "it does not go with the config's other keys".to_owned(),
            Some(name) => format!("{UNKNOWN}; the nearest that it knows is `{name}`"),
            None => UNKNOWN.to_owned(),
        }
    }
}
