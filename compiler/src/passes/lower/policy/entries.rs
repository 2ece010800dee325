//! One of the spec's lists of modules. A name matches a whole name, or its tail after a dot. A pattern matches a whole
//! name.

use std::collections::{BTreeMap, BTreeSet};

use regex::Regex;

use super::experts::is_expert;
use crate::passes::lower::{Module, lineage};
use crate::spec::pattern;

pub(super) struct Entries<'a> {
    /// A list may name every layer in full, so a module looks its few tails up instead of trying each entry.
    names: BTreeSet<&'a str>,
    patterns: Vec<(&'a str, Regex)>,
}

impl<'a> Entries<'a> {
    pub fn new(list: &'a [String]) -> Self {
        let names = list.iter().map(String::as_str).filter(|entry| !entry.is_empty() && !is_expert(entry)).collect();
        Self { names, patterns: Vec::new() }
    }

    pub fn with_patterns(list: &'a [String]) -> Self {
        let patterns = list.iter().filter_map(|entry| Some((entry.as_str(), pattern(entry)?.ok()?))).collect();
        Self { patterns, ..Self::new(list) }
    }

    pub fn is_pattern(&self, entry: &str) -> bool {
        self.patterns.iter().any(|(text, _)| *text == entry)
    }

    pub fn is_empty(&self) -> bool {
        self.names.is_empty() && self.patterns.is_empty()
    }

    pub fn has(&self, entry: &str) -> bool {
        self.names.contains(entry)
    }

    fn matching(&self, module: &str) -> impl Iterator<Item = &'a str> {
        let tails = std::iter::successors(Some(module), |name| name.split_once('.').map(|(_, tail)| tail));
        // To PEFT the experts are tensors and not modules, so no pattern reaches into them.
        let patterns = self.patterns.iter().filter(move |(_, regex)| !is_expert(module) && regex.is_match(module));
        tails.filter_map(|tail| self.names.get(tail).copied()).chain(patterns.map(|(entry, _)| *entry))
    }

    pub fn matches(&self, module: &str) -> bool {
        self.matching(module).next().is_some()
    }

    /// Whether an entry matches the module or one around it.
    pub fn covers(&self, module: &str) -> bool {
        !self.is_empty() && lineage(module).any(|name| self.matches(name))
    }

    /// The entries that match one of `modules` or a module around it.
    pub fn covering(&self, modules: &[Module]) -> BTreeSet<&'a str> {
        modules.iter().flat_map(|module| lineage(&module.name)).flat_map(|name| self.matching(name)).collect()
    }

    /// The modules of each entry that matches any.
    pub fn matched<'m>(&self, modules: &'m [Module]) -> BTreeMap<&'a str, Vec<&'m Module>> {
        let mut matched = BTreeMap::<_, Vec<_>>::new();
        for module in modules {
            self.matching(&module.name).for_each(|entry| matched.entry(entry).or_default().push(module));
        }
        matched
    }
}
