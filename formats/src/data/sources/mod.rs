//! From the names in a spec to the files that are read.

mod card;
mod layout;
mod origin;
mod outputs;
mod part;
mod pattern;
mod selection;
mod shards;
mod tree;
mod warnings;
mod words;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use ftc_ir::job::{DataRecipe, EvalRecords};
use ftc_ir::{Diagnostic, Result};
use layout::TRAIN;
use origin::Origin;
pub use part::Part;
use selection::Slice;

use crate::Progress;

/// The most names that a remedy lists.
const MOST_CHOICES: usize = 20;

/// A recipe's sources, opened but not yet fetched.
pub struct Sources<'a> {
    root: PathBuf,
    recipe: &'a DataRecipe,
    origins: BTreeMap<&'a str, Origin>,
}

/// A [`Part`] before its files are fetched.
struct Choice<'a> {
    name: &'a str,
    origin: &'a Origin,
    split: &'a str,
    slice: Slice,
    files: Vec<String>,
}

impl<'a> Sources<'a> {
    pub fn open(root: &Path, recipe: &'a DataRecipe) -> Result<Self> {
        if recipe.sources.is_empty() {
            return Err(Diagnostic::new("the list of data files is empty", "name a file").in_field("data.source"));
        }
        let mut origins = BTreeMap::new();
        for (names, field) in [(recipe.sources.as_slice(), "data.source"), (eval_names(recipe), "data.eval_source")] {
            for name in names {
                if !origins.contains_key(name.as_str()) {
                    let origin = Origin::open(root, name, recipe.config.as_deref());
                    origins.insert(name.as_str(), origin.map_err(|error| or_in_field(error, field))?);
                }
            }
        }
        let is_configured = |origin: &Origin| matches!(origin, Origin::Tree(_, layout) if layout.is_configured);
        if let Some(config) = recipe.config.as_ref().filter(|_| !origins.values().any(is_configured)) {
            let remedy = "remove `data.config`; it picks one that a data set's README.md declares, or a folder in it";
            return Err(
                Diagnostic::new(format!("the data has no configuration `{config}`"), remedy).in_field("data.config")
            );
        }
        Ok(Self { root: root.to_owned(), recipe, origins })
    }

    /// For each source on the hub, `id@commit`.
    pub fn pinned(&self) -> BTreeMap<String, String> {
        let pin = |(name, origin): (&&str, &Origin)| match origin {
            Origin::Tree(tree, _) => Some((name.to_string(), tree.pinned.clone()?)),
            Origin::Files(_) => None,
        };
        self.origins.iter().filter_map(pin).collect()
    }

    pub fn train(&self, progress: &dyn Fn(Progress)) -> Result<Vec<Part>> {
        fetch(self.train_choices()?, progress).map_err(|error| or_in_field(error, "data.source"))
    }

    pub fn eval(&self, progress: &dyn Fn(Progress)) -> Result<Vec<Part>> {
        fetch(self.eval_choices()?, progress).map_err(|error| or_in_field(error, "data.eval_source"))
    }

    fn train_choices(&self) -> Result<Vec<Choice<'_>>> {
        let choices = self.select(&self.recipe.sources, &self.recipe.split, true);
        let mut choices = choices.map_err(|error| or_in_field(error, "data.split"))?;
        // A fault of the evaluation's split is for `eval` to report.
        let evaluated = self.eval_choices().unwrap_or_default();
        let had_files = choices.iter().any(|choice| !choice.files.is_empty());
        for choice in &mut choices {
            self.hold_out(choice, &evaluated);
            choice.check_clear().map_err(|error| error.in_field("data.source"))?;
        }
        if had_files && choices.iter().all(|choice| choice.files.is_empty()) {
            let remedy = "narrow `data.eval_source`, or draw the evaluation records with `data.eval_fraction`";
            let cause = "every training file is an evaluation file too, which leaves none to train on";
            return Err(Diagnostic::new(cause, remedy).in_field("data.eval_source"));
        }
        Ok(choices)
    }

    /// Takes the evaluation's files out of a pattern or a folder. What the spec itself names for both stays.
    fn hold_out(&self, trained: &mut Choice, evaluated: &[Choice]) {
        if evaluated.is_empty() || trained.files == [trained.name] {
            return;
        }
        let identity = |choice: &Choice, file: &String| choice.origin.identity(&self.root, file);
        let identities = |choice: &Choice| BTreeSet::from_iter(choice.files.iter().map(|file| identity(choice, file)));
        let (own, mut held_out) = (identities(trained), BTreeSet::new());
        for other in evaluated {
            let theirs = identities(other);
            let is_divided_by_range = trained.slice != Slice::default() && theirs == own;
            if (other.name, other.split) != (trained.name, trained.split) && !is_divided_by_range {
                held_out.extend(theirs);
            }
        }
        trained.files.retain(|file| !held_out.contains(&trained.origin.identity(&self.root, file)));
    }

    fn eval_choices(&self) -> Result<Vec<Choice<'_>>> {
        let names = eval_names(self.recipe);
        let choices = match &self.recipe.eval_split {
            // Files that are trained on must not be evaluated too, because a source beside them has the split.
            Some(selection) => self.select(names, selection, names != self.recipe.sources),
            None => (names.iter())
                .map(|name| self.choose(name, self.origins[name.as_str()].eval_split(), Slice::default()))
                .collect(),
        };
        choices.map_err(|error| or_in_field(error, "data.eval_split"))
    }

    /// Plain files are the split `train`. With `files_join`, they are also read beside sources that have another.
    fn select<'s>(&'s self, names: &'s [String], selection: &'s str, files_join: bool) -> Result<Vec<Choice<'s>>> {
        let terms = selection::parse(selection)?;
        let is_plain = |name: &String| matches!(self.origins[name.as_str()], Origin::Files(_));
        let has_splits = !names.iter().all(is_plain);
        let mut choices = Vec::new();
        for name in names {
            let is_bystander = has_splits && is_plain(name);
            let own: Vec<_> = terms.iter().filter(|(split, _)| !is_bystander || *split == TRAIN).collect();
            if own.is_empty() && files_join {
                choices.push(self.choose(name, TRAIN, Slice::default())?);
            }
            for (split, slice) in own {
                choices.push(self.choose(name, split, *slice)?);
            }
        }
        Ok(choices)
    }

    fn choose<'s>(&'s self, name: &'s str, split: &'s str, slice: Slice) -> Result<Choice<'s>> {
        let origin = &self.origins[name];
        Ok(Choice { name, origin, split, slice, files: origin.files(name, split)? })
    }
}

impl Choice<'_> {
    /// A file such as `all.jsonl` beside `train.jsonl` may be more to train on, or hold the test records.
    fn check_clear(&self) -> Result<()> {
        let Origin::Tree(_, layout) = self.origin else { return Ok(()) };
        let (unclear, named): (Vec<_>, Vec<_>) = self.files.iter().partition(|file| layout.unclear.contains(file));
        let Some((unclear, named)) = unclear.first().zip(named.first()) else { return Ok(()) };
        let cause = format!("`{named}` is for training, but `{unclear}` names no split");
        Err(layout::in_doubt(cause).within(format!("`{}`", self.name)))
    }
}

fn fetch(choices: Vec<Choice>, progress: &dyn Fn(Progress)) -> Result<Vec<Part>> {
    let has_files = choices.iter().any(|choice| !choice.files.is_empty());
    let fetch = |Choice { name, origin, slice, files, .. }: Choice| {
        Ok(Part { name: name.to_owned(), files: origin.sources(&files, progress)?, slice })
    };
    choices.into_iter().filter(|choice| !has_files || !choice.files.is_empty()).map(fetch).collect()
}

fn eval_names(recipe: &DataRecipe) -> &[String] {
    match &recipe.eval {
        EvalRecords::Sources(names) => names,
        EvalRecords::None | EvalRecords::Fraction { .. } => &[],
    }
}

fn or_in_field(error: Diagnostic, field: &str) -> Diagnostic {
    if error.field.is_some() { error } else { error.in_field(field) }
}

/// A remedy that lists what `setting` can be.
fn choices<'a>(setting: &str, given: Option<&str>, names: impl Iterator<Item = &'a str> + Clone) -> String {
    let near = given.and_then(|given| ftc_ir::nearest(given, names.clone()));
    let hint = near.map(|near| format!("did you mean `{near}`? Otherwise ")).unwrap_or_default();
    let more = if names.clone().count() > MOST_CHOICES { ", …" } else { "" };
    format!("{hint}set {setting} to one of {}{more}", names.take(MOST_CHOICES).collect::<Vec<_>>().join(", "))
}
