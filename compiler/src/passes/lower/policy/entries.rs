//! One of the spec's lists of modules. An entry matches a whole name, or its tail after a dot.

use std::collections::{BTreeMap, BTreeSet};

use super::experts::is_expert;
use crate::passes::lower::{Module, lineage};

/// A list may name every layer in full, so a module looks its few tails up instead of trying each entry.
pub(super) struct Entries<'a>(BTreeSet<&'a str>);

impl<'a> Entries<'a> {
    pub fn new(list: &'a [String]) -> Self {
        Self(list.iter().map(String::as_str).filter(|entry| !entry.is_empty() && !is_expert(entry)).collect())
    }

    pub fn has(&self, entry: &str) -> bool {
        self.0.contains(entry)
    }

    fn matching(&self, module: &str) -> impl Iterator<Item = &'a str> {
        let tails = std::iter::successors(Some(module), |name| name.split_once('.').map(|(_, tail)| tail));
        tails.filter_map(|tail| self.0.get(tail).copied())
    }

    pub fn matches(&self, module: &str) -> bool {
        self.matching(module).next().is_some()
    }

    /// Whether an entry matches the module or one around it.
    pub fn covers(&self, module: &str) -> bool {
        !self.0.is_empty() && lineage(module).any(|name| self.matches(name))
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
