//! The spec as it is being written, and the tables of rules that fill it.

use std::collections::BTreeMap;

use ftc_ir::Result;

use super::model::Model;
use super::node::{Node, Value};
use super::{Entry, Fate, Files, first_few, printable, yaml};

/// Keys, parted by spaces, and what becomes of them. A key may end in `*`.
pub(super) type Table = &'static [(&'static str, Rule)];

pub(super) enum Rule {
    /// The value goes into this field of the spec.
    Count(&'static str),
    Number(&'static str),
    Flag(&'static str),
    Names(&'static str),
    Choice(&'static str, &'static [(&'static str, Pick)]),
    Needless(&'static str),
    /// These two hold only for a key that is switched on.
    Replaced(&'static str),
    Refused(&'static str),
    /// ftc does as if it were switched on, which replaces a key that is off.
    Usual(&'static str),
    /// ftc does what the first text's words ask for, and refuses any other with the second.
    Only(&'static str, &'static str),
}

/// What one value of a [`Rule::Choice`] becomes.
pub(super) enum Pick {
    Same(&'static str),
    /// The nearest value that ftc has, and how it differs.
    Near(&'static str, &'static str),
    /// A stand-in, and why the value is refused.
    Far(&'static str, &'static str),
}

pub(super) struct Setting {
    pub ron: String,
    /// The key that it comes from, or whose default it is.
    pub origin: String,
    /// The key's file and line.
    pub place: Option<String>,
}

pub(super) struct Draft<'a> {
    pub files: &'a dyn Files,
    pub model: &'a Model,
    /// As in "Axolotl's default".
    pub tool: &'static str,
    pub settings: BTreeMap<&'static str, Setting>,
    pub entries: Vec<Entry>,
}

/// A RON string. Rust's escapes are RON's too.
pub(super) fn quoted(text: &str) -> String {
    format!("{text:?}")
}

pub(super) fn list(texts: &[impl AsRef<str>]) -> String {
    format!("[{}]", Vec::from_iter(texts.iter().map(|text| quoted(text.as_ref()))).join(", "))
}

pub(super) fn map(entries: &BTreeMap<String, String>) -> String {
    let entries = entries.iter().map(|(key, value)| format!("{}: {}", quoted(key), quoted(value)));
    format!("{{{}}}", Vec::from_iter(entries).join(", "))
}

/// A value of any type as RON, with the type that YAML gives it.
pub(super) fn literal(node: &Node) -> String {
    let joined = |each: fn(&Node) -> String| Vec::from_iter(node.children().iter().map(each)).join(", ");
    match &node.value {
        Value::Null => "None".to_owned(),
        Value::List(_) => format!("[{}]", joined(literal)),
        Value::Map(_) => format!("{{{}}}", joined(|entry| format!("{}: {}", quoted(&entry.key), literal(entry)))),
        Value::Scalar(text) if node.is_quoted => quoted(text),
        Value::Scalar(text) => match (text.parse::<i64>(), node.number(), node.flag()) {
            (Ok(whole), ..) => whole.to_string(),
            (_, Ok(number), _) => format!("{number:?}"),
            (.., Ok(flag)) => flag.to_string(),
            _ => quoted(text),
        },
    }
}

impl Draft<'_> {
    pub fn value(&self, field: &str) -> Option<&str> {
        self.settings.get(field).map(|setting| setting.ron.as_str())
    }

    /// Sets a field from a key, unless an earlier key has set it otherwise.
    pub fn set(&mut self, field: &'static str, ron: impl ToString, from: &Node) {
        let (ron, place) = (ron.to_string(), Some(format!("{}:{}", from.file, from.line)));
        let setting = self.settings.entry(field).or_insert_with(|| Setting {
            ron: ron.clone(),
            origin: from.path.clone(),
            place,
        });
        match setting.ron == ron {
            true => from.judge(Fate::Translated, field),
            false => from.refuse(format!("`{}` has set `{field}` otherwise", setting.origin)),
        }
    }

    /// Sets a field that several keys add to.
    pub fn gather(&mut self, field: &'static str, ron: String, from: &[&Node]) {
        from.iter().for_each(|node| self.set(field, &ron, node));
        let mut paths = Vec::from_iter(from.iter().map(|node| node.path.as_str()));
        paths.dedup();
        if let (Some(setting), [_, _, ..]) = (self.settings.get_mut(field), &paths[..]) {
            setting.origin = first_few(&paths);
        }
    }

    /// Sets a field that no key has set, saying why.
    pub fn assume(&mut self, field: &'static str, ron: impl ToString, why: &str) {
        self.settings.entry(field).or_insert_with(|| Setting { ron: ron.to_string(), origin: why.into(), place: None });
    }

    /// Gives fields that no key has set the values that the other tool would have used.
    pub fn defaults(&mut self, defaults: &[(&'static str, &str)]) {
        let why = format!("{}'s default", self.tool);
        defaults.iter().for_each(|(field, ron)| self.assume(field, ron, &why));
    }

    /// Accounts for a key that the config leaves out, and whose default ftc cannot follow.
    pub fn absent(&mut self, config: &Node, key: &str, fate: Fate, note: &str) {
        let (key, file) = (format!("{key} (by default)"), config.file.to_string());
        self.entries.push(Entry { key, file, line: config.line, fate, note: note.to_owned() });
    }

    /// Reads the file that `node` names with `read`, and accounts for its keys.
    pub fn attached(&mut self, node: &Node, read: fn(&mut Self, &Node) -> Result<()>) -> Result<()> {
        let file = node.text()?;
        if !self.files.exists(file) {
            node.refuse("the file that it names is neither in the current folder nor beside the config");
            return Ok(());
        }
        let config = yaml::parse(&self.files.read(file)?, file)?;
        read(self, &config)?;
        node.needless("the keys in its file are imported");
        config.account(None, &mut self.entries);
        Ok(())
    }

    /// Judges the keys of `section` that the table names and that have no verdict yet.
    pub fn apply(&mut self, section: &Node, table: Table) -> Result<()> {
        for (keys, rule) in table {
            section.all(keys).into_iter().try_for_each(|node| self.follow(rule, node))?;
        }
        Ok(())
    }

    fn follow(&mut self, rule: &Rule, node: &Node) -> Result<()> {
        match *rule {
            Rule::Count(field) => self.set(field, node.count()?, node),
            Rule::Number(field) => self.set(field, format!("{:?}", node.number()?), node),
            Rule::Flag(field) => self.set(field, node.flag()?, node),
            Rule::Names(field) => self.set(field, list(&node.texts()?), node),
            Rule::Choice(field, picks) => self.choose(field, picks, node)?,
            Rule::Needless(why) => node.needless(why),
            Rule::Replaced(_) | Rule::Refused(_) if node.is_off() => node.needless("switched off"),
            Rule::Usual(_) if !node.is_off() => node.needless("ftc does so anyway"),
            Rule::Replaced(by) | Rule::Usual(by) => node.replaced(by),
            Rule::Refused(why) => node.refuse(why),
            Rule::Only(words, _) if node.items().iter().all(|item| item.is(words)) => {
                node.needless("ftc does so anyway")
            }
            Rule::Only(_, why) => node.refuse(why),
        }
        Ok(())
    }

    pub fn choose(&mut self, field: &'static str, picks: &[(&str, Pick)], node: &Node) -> Result<()> {
        let value = printable(node.text()?);
        match picks.iter().find(|(words, _)| node.is(words)).map(|(_, pick)| pick) {
            Some(Pick::Same(ron)) => self.set(field, ron, node),
            Some(Pick::Near(ron, by)) => {
                if self.value(field).is_none_or(|set| set == *ron) {
                    node.replaced(*by);
                }
                self.set(field, ron, node);
            }
            Some(Pick::Far(ron, why)) => {
                node.refuse(*why);
                self.set(field, ron, node);
            }
            None => {
                let same = picks.iter().filter(|(_, pick)| matches!(pick, Pick::Same(_)));
                let known = Vec::from_iter(same.filter_map(|(words, _)| words.split(' ').next()));
                node.refuse(format!("ftc has no `{value}`; it has {}", known.join(", ")));
            }
        }
        Ok(())
    }
}
