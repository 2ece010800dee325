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

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use ftc_ir::job::{DataRecipe, EvalRecords, Source};
use ftc_ir::{Diagnostic, Result};
use layout::TRAIN;
use origin::Origin;
pub use part::Part;
use selection::Slice;

use super::format::Format;
use crate::Progress;

/// The most names that a remedy lists.
const MOST_CHOICES: usize = 20;

/// A recipe's sources, opened but not yet fetched.
pub struct Sources<'a> {
    root: PathBuf,
    recipe: &'a DataRecipe,
    origins: BTreeMap<Location<'a>, Origin>,
}

/// What decides a source's files: its path, its configuration and its `files`.
type Location<'a> = (&'a str, Option<&'a str>, &'a [String]);

fn location<'a>(source: &'a Source, recipe: &'a DataRecipe) -> Location<'a> {
    (&source.path, source.config.as_deref().or(recipe.config.as_deref()), &source.files)
}

/// A [`Part`] before its files are fetched.
struct Choice<'a> {
    source: &'a Source,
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
        let is_configured = |origin: &Origin| matches!(origin, Origin::Tree(_, layout) if layout.is_configured);
        let mut is_config_used = false;
        for (sources, field) in [(&recipe.sources[..], "data.source"), (eval_sources(recipe), "data.eval_source")] {
            for source in sources {
                let key @ (name, config, files) = location(source, recipe);
                let origin = match origins.entry(key) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => {
                        new.insert(Origin::open(root, name, config, files).map_err(|error| or_in_field(error, field))?)
                    }
                };
                if let Some(own) = source.config.as_ref().filter(|_| !is_configured(origin)) {
                    let cause = format!("`{name}` has no configuration `{own}`");
                    return Err(Diagnostic::new(cause, "remove the source's `config`").in_field(field));
                }
                is_config_used |= source.config.is_none() && is_configured(origin);
            }
        }
        if let Some(config) = recipe.config.as_ref().filter(|_| !is_config_used) {
            let remedy = "remove `data.config`; it picks one that a data set's README.md declares, or a folder in it";
            return Err(
                Diagnostic::new(format!("the data has no configuration `{config}`"), remedy).in_field("data.config")
            );
        }
        Ok(Self { root: root.to_owned(), recipe, origins })
    }

    /// For each source on the hub, `id@commit`.
    pub fn pinned(&self) -> BTreeMap<String, String> {
        let pin = |((name, ..), origin): (&Location, &Origin)| match origin {
            Origin::Tree(tree, _) => Some((name.to_string(), tree.pinned.clone()?)),
            Origin::Files(_) => None,
        };
        self.origins.iter().filter_map(pin).collect()
    }

    pub fn train(&self, progress: &dyn Fn(Progress)) -> Result<Vec<Part>> {
        self.fetch(self.train_choices()?, progress).map_err(|error| or_in_field(error, "data.source"))
    }

    pub fn eval(&self, progress: &dyn Fn(Progress)) -> Result<Vec<Part>> {
        self.fetch(self.eval_choices()?, progress).map_err(|error| or_in_field(error, "data.eval_source"))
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
        if evaluated.is_empty() || trained.files == [trained.source.path.as_str()] {
            return;
        }
        let identity = |choice: &Choice, file: &String| choice.origin.identity(&self.root, file);
        let identities = |choice: &Choice| BTreeSet::from_iter(choice.files.iter().map(|file| identity(choice, file)));
        let (own, mut held_out) = (identities(trained), BTreeSet::new());
        for other in evaluated {
            let theirs = identities(other);
            let is_divided_by_range = trained.slice != Slice::default() && theirs == own;
            if (location(other.source, self.recipe), other.split)
                != (location(trained.source, self.recipe), trained.split)
                && !is_divided_by_range
            {
                held_out.extend(theirs);
            }
        }
        trained.files.retain(|file| !held_out.contains(&trained.origin.identity(&self.root, file)));
    }

    fn eval_choices(&self) -> Result<Vec<Choice<'_>>> {
        let sources = eval_sources(self.recipe);
        let choices = match &self.recipe.eval_split {
            // Files that are trained on must not be evaluated too, because a source beside them has the split.
            Some(selection) => self.select(sources, selection, sources != Source::for_evaluation(&self.recipe.sources)),
            None => {
                let own = |source| self.select(std::slice::from_ref(source), self.origin(source).eval_split(), true);
                sources.iter().map(own).collect::<Result<Vec<_>>>().map(|all| all.into_iter().flatten().collect())
            }
        };
        choices.map_err(|error| or_in_field(error, "data.eval_split"))
    }

    fn origin<'s>(&'s self, source: &'s Source) -> &'s Origin {
        let origins: &BTreeMap<Location<'s>, Origin> = &self.origins;
        &origins[&location(source, self.recipe)]
    }

    /// `selection` is for the sources that have no split of their own. Plain files are the split `train`. With
    /// `files_join`, they are also read beside sources that have another.
    fn select<'s>(&'s self, sources: &'s [Source], selection: &'s str, files_join: bool) -> Result<Vec<Choice<'s>>> {
        let shared = selection::parse(selection)?;
        let is_plain = |source: &Source| !source.files.is_empty() || matches!(self.origin(source), Origin::Files(_));
        let has_splits = sources.iter().any(|source| source.split.is_none() && !is_plain(source));
        let mut choices = Vec::new();
        for source in sources {
            let is_bystander = has_splits && is_plain(source);
            let mut terms = match &source.split {
                Some(own) => selection::parse(own)?,
                None => shared.iter().copied().filter(|(split, _)| !is_bystander || *split == TRAIN).collect(),
            };
            if terms.is_empty() && files_join {
                terms.push((TRAIN, Slice::default()));
            }
            for (split, slice) in terms {
                let origin = self.origin(source);
                choices.push(Choice { source, origin, split, slice, files: origin.files(&source.path, split)? });
            }
        }
        Ok(choices)
    }

    fn fetch(&self, choices: Vec<Choice>, progress: &dyn Fn(Progress)) -> Result<Vec<Part>> {
        let has_files = choices.iter().any(|choice| !choice.files.is_empty());
        let fetch = |Choice { source, origin, slice, files, .. }: Choice| {
            let recipe = DataRecipe {
                sources: Vec::new(),
                eval: EvalRecords::None,
                columns: source.columns.as_ref().unwrap_or(&self.recipe.columns).clone(),
                format: source.format.as_ref().unwrap_or(&self.recipe.format).clone(),
                ignore: source.ignore.as_ref().unwrap_or(&self.recipe.ignore).clone(),
                prompt_format: source.prompt_format.unwrap_or(self.recipe.prompt_format),
                ..self.recipe.clone()
            };
            let (name, weight, format) = (source.path.clone(), source.weight.unwrap_or(1.0), Format::compile(&recipe)?);
            let mut part = Part { name, files: Vec::new(), slice, recipe, format, weight };
            if let Origin::Tree(tree, _) = origin {
                tree.check(&files, source.files.is_empty())?;
            }
            if matches!(origin, Origin::Tree(tree, _) if !tree.is_local()) && slice.end().is_some() {
                part.add_files(files.chunks(1).map(|name| Ok(origin.sources(name, progress)?.remove(0))))?;
            } else {
                part.files = origin.sources(&files, progress)?;
            }
            Ok(part)
        };
        choices.into_iter().filter(|choice| !has_files || !choice.files.is_empty()).map(fetch).collect()
    }
}

impl Choice<'_> {
    /// A file such as `all.jsonl` beside `train.jsonl` may be more to train on, or hold the test records.
    fn check_clear(&self) -> Result<()> {
        let Origin::Tree(_, layout) = self.origin else { return Ok(()) };
        let (unclear, named): (Vec<_>, Vec<_>) = self.files.iter().partition(|file| layout.unclear.contains(file));
        let Some((unclear, named)) = unclear.first().zip(named.first()) else { return Ok(()) };
        let cause = format!("`{named}` is for training, but `{unclear}` names no split");
        Err(layout::in_doubt(cause).within(format!("`{}`", self.source.path)))
    }
}

fn eval_sources(recipe: &DataRecipe) -> &[Source] {
    match &recipe.eval {
        EvalRecords::Sources(sources) => sources,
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
