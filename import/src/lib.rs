//! Translates Axolotl and alignment-handbook configs to specs, and accounts for every key. See `docs/import.md`.
//!
//! Most keys are rows of a table. Code reads those that depend on each other, before the tables are applied, and the
//! other tool's defaults fill what is left. A key that nothing has judged by then is refused as unknown.
//!
//! Internal to `ftc`, with no stable API.

#![forbid(unsafe_code)]

mod adapter;
mod axolotl;
mod data;
mod deepspeed;
mod disk;
mod draft;
mod handbook;
mod model;
mod node;
mod outcome;
mod render;
mod sharding;
mod starter;
mod trainer;
mod yaml;

use std::collections::BTreeMap;

use ftc_ir::{Diagnostic, Result};

use draft::Draft;
use ftc_compiler::Spec;
pub use outcome::{Import, is_yaml};
pub use starter::starter_spec;

/// What a translation needs to know of the disk.
pub trait Files {
    /// The text of a file that a config names.
    fn read(&self, path: &str) -> Result<String>;

    fn exists(&self, path: &str) -> bool;

    /// How the spec names this file, folder or hub id.
    fn input(&self, name: &str) -> String;

    /// How the spec names this folder, which is yet to be made.
    fn output(&self, path: &str) -> String;

    /// A model's `config.json`, if it is at hand.
    fn model_config(&self, source: &str, revision: Option<&str>) -> Option<String>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Translated,
    /// It would change nothing in ftc.
    NotNeeded,
    /// ftc reaches the same end another way.
    Replaced,
    /// ftc cannot do it, or does not know it.
    Refused,
}

/// What became of one key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// From the root of its file, as in `datasets[0].path`.
    pub key: String,
    pub file: String,
    pub line: usize,
    pub fate: Fate,
    /// The spec's field, the reason, or the replacement.
    pub note: String,
}

#[derive(Clone, Debug)]
pub struct Translation {
    /// The commented spec.
    pub text: String,
    pub spec: Spec,
    pub account: Vec<Entry>,
    /// For each field that a key has set, the key's file, line and name.
    places: BTreeMap<&'static str, String>,
}

/// Translates the config in `file`, with the accelerate config that launches it.
pub fn translate(file: &str, accelerate: Option<&str>, files: &dyn Files) -> Result<Translation> {
    let config = yaml::parse(&files.read(file)?, file)?;
    let is_axolotl = config.peek("base_model").is_some();
    if !is_axolotl && config.peek("model_name_or_path").is_none() {
        let (cause, remedy) = match ["distributed_type", "zero_optimization"].map(|key| config.peek(key)) {
            [Some(_), _] => ("this is an accelerate config", "run `ftc import RECIPE --accelerate` with this file"),
            [_, Some(_)] => ("this is a DeepSpeed config", "import the training config whose `deepspeed` names it"),
            _ => ("the config names no model", "set Axolotl's `base_model`, or the handbook's `model_name_or_path`"),
        };
        return Err(Diagnostic::new(cause, remedy).at(file));
    }
    let tool = if is_axolotl { "Axolotl" } else { "the alignment handbook" };
    let model = &model::Model::find(files, &config);
    let mut draft = Draft { files, model, tool, settings: BTreeMap::new(), entries: Vec::new() };
    if is_axolotl {
        axolotl::translate(&mut draft, &config, accelerate)?;
    } else {
        handbook::translate(&mut draft, &config, accelerate)?;
    }
    // The config's own keys come before those of the files that it names.
    let others = std::mem::take(&mut draft.entries);
    config.account(None, &mut draft.entries);
    draft.entries.extend(others);

    let text = render::spec(&draft, file);
    let spec =
        Spec::parse(&text, file).map_err(|error| Diagnostic::bug(format!("in the new spec, {}", error.cause)))?;
    let place =
        |(field, setting): (_, draft::Setting)| Some((field, format!("{}, {}", setting.place?, setting.origin)));
    let places = draft.settings.into_iter().filter_map(place).collect();
    Ok(Translation { text, spec, account: draft.entries, places })
}

impl Translation {
    /// The key that set `field`, with its file and line.
    pub fn place(&self, field: &str) -> Option<&str> {
        self.places.get(field).map(String::as_str)
    }

    /// A line for each note of this fate, behind the first few keys that it is about.
    pub fn notes(&self, fate: Fate) -> Vec<String> {
        let line = |group: &Vec<&Entry>| {
            let keys = first_few(&Vec::from_iter(group.iter().map(|entry| entry.key.as_str())));
            let by = if fate == Fate::Replaced { "by " } else { "" };
            format!("{}:{}: {keys}: {by}{}", group[0].file, group[0].line, group[0].note)
        };
        render::groups(&self.account, fate).iter().map(line).collect()
    }
}

fn first_few(keys: &[&str]) -> String {
    match keys.split_at(keys.len().min(3)) {
        (few, []) => few.join(", "),
        (few, more) => format!("{} and {} more", few.join(", "), more.len()),
    }
}

/// Users' text, safe to show in a comment or on a terminal.
fn printable(text: &str) -> String {
    let shown = |c: char| if "\"'\\".contains(c) { c.to_string() } else { c.escape_debug().to_string() };
    text.chars().take(200).map(shown).collect()
}
