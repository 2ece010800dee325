//! From the names in a spec to the files that are read.

mod card;
mod layout;
mod part;
mod selection;
mod tree;

use std::collections::BTreeMap;
use std::path::Path;

use ftc_ir::job::{DataRecipe, EvalRecords};
use ftc_ir::{Diagnostic, Result};
use layout::{Layout, TRAIN};
pub use part::Part;
use selection::Slice;
use tree::Tree;

use super::container::{Format, Source};
use crate::model::is_hub_id;
use crate::{Progress, files};

/// The most names that a remedy lists.
const MOST_CHOICES: usize = 20;

/// A recipe's sources, opened but not yet fetched.
pub struct Sources<'a> {
    recipe: &'a DataRecipe,
    origins: BTreeMap<&'a str, Origin>,
}

enum Origin {
    /// A file, or those of a pattern. They have no splits to choose from.
    Files(Vec<Source>),
    Tree(Box<Tree>, Layout),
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
        Ok(Self { recipe, origins })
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
        let parts = self.select(&self.recipe.sources, &self.recipe.split, true, progress);
        parts.map_err(|error| or_in_field(error, "data.split"))
    }

    pub fn eval(&self, progress: &dyn Fn(Progress)) -> Result<Vec<Part>> {
        let names = eval_names(self.recipe);
        let parts = match &self.recipe.eval_split {
            // Files that are trained on must not be evaluated too, because a source beside them has the split.
            Some(selection) => self.select(names, selection, names != self.recipe.sources, progress),
            None => (names.iter())
                .map(|name| self.part(name, self.origins[name.as_str()].eval_split(), Slice::default(), progress))
                .collect(),
        };
        parts.map_err(|error| or_in_field(error, "data.eval_split"))
    }

    /// Plain files are the split `train`. With `files_join`, they are also read beside sources that have another.
    fn select(
        &self,
        names: &[String],
        selection: &str,
        files_join: bool,
        progress: &dyn Fn(Progress),
    ) -> Result<Vec<Part>> {
        let terms = selection::parse(selection)?;
        let is_plain = |name: &String| matches!(self.origins[name.as_str()], Origin::Files(_));
        let has_splits = !names.iter().all(is_plain);
        let mut parts = Vec::new();
        for name in names {
            let is_bystander = has_splits && is_plain(name);
            let own: Vec<_> = terms.iter().filter(|(split, _)| !is_bystander || *split == TRAIN).collect();
            if own.is_empty() && files_join {
                parts.push(self.part(name, TRAIN, Slice::default(), progress)?);
            }
            for (split, slice) in own {
                parts.push(self.part(name, split, *slice, progress)?);
            }
        }
        Ok(parts)
    }

    fn part(&self, name: &str, split: &str, slice: Slice, progress: &dyn Fn(Progress)) -> Result<Part> {
        let no_split = |remedy: String| Diagnostic::new(format!("`{name}` has no split `{split}`"), remedy);
        let files = match &self.origins[name] {
            Origin::Files(files) if split == TRAIN => files.clone(),
            Origin::Files(_) => {
                return Err(no_split("files are read as the split `train`; name a folder or a hub data set".into()));
            }
            Origin::Tree(tree, Layout { splits, .. }) => {
                let known = || splits.keys().map(String::as_str);
                let names = splits.get(split).ok_or_else(|| no_split(choices("the split", Some(split), known())))?;
                names.iter().map(|name| tree.source(name, progress)).collect::<Result<_>>()?
            }
        };
        Ok(Part { name: name.to_owned(), files, slice })
    }
}

impl Origin {
    fn open(root: &Path, name: &str, config: Option<&str>) -> Result<Self> {
        let path = root.join(name);
        let (id, revision) = name.split_once('@').unwrap_or((name, "main"));
        let with_hint = |mut error: Diagnostic| {
            if let Some(near) = files::nearest_sibling(&path) {
                let meant = Path::new(name).with_file_name(near);
                error.remedy = format!("did you mean `{}`? If not, {}", meant.display(), error.remedy);
            }
            error
        };
        let tree = match path.metadata() {
            Ok(found) if found.is_dir() => Tree::local(name, &path)?,
            Ok(_) => return Ok(Self::Files(vec![Source::new(name.to_owned(), path)?])),
            Err(_) if name.contains(['*', '?', '[']) => return matches(root, name).map(Self::Files),
            Err(_) if is_hub_id(id) && Format::of_name(id).is_none() => {
                Tree::on_hub(id, revision).map_err(with_hint)?
            }
            Err(error) => return Err(with_hint(Diagnostic::io("read", &path, &error))),
        };
        let layout = layout::of(&tree, config).map_err(|error| error.within(format!("`{name}`")))?;
        if layout.splits.is_empty() {
            let remedy = if !tree.is_local() && tree.names.iter().any(|name| name.ends_with(".py")) {
                format!("ftc runs no loading script; try the hub's conversion, `{id}@refs/convert/parquet`")
            } else {
                "name one with .json, .jsonl, .csv, .tsv, .txt, .parquet or .arrow files".to_owned()
            };
            return Err(Diagnostic::new(format!("`{name}` has no data files"), remedy));
        }
        Ok(Self::Tree(Box::new(tree), layout))
    }

    /// The split to evaluate on where the spec names none.
    fn eval_split(&self) -> &str {
        let Self::Tree(_, Layout { splits, .. }) = self else { return TRAIN };
        let only = splits.keys().next().filter(|_| splits.len() == 1).map(String::as_str);
        only.unwrap_or(if splits.contains_key("validation") { "validation" } else { "test" })
    }
}

/// The files that fit a pattern, in the order of their names.
fn matches(root: &Path, pattern: &str) -> Result<Vec<Source>> {
    let remedy = "`*` stands for any characters within a name, `?` for one, and `**/` for any folders";
    let whole = Path::new(&glob::Pattern::escape(&root.to_string_lossy())).join(pattern);
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let paths = glob::glob_with(&whole.to_string_lossy(), options)
        .map_err(|error| Diagnostic::new(format!("`{pattern}` is not a pattern: {}", error.msg), remedy))?;
    let mut found = Vec::new();
    for path in paths {
        let path = path.map_err(|error| Diagnostic::io("read", error.path(), error.error()))?;
        if !path.is_dir() {
            found.push(Source::new(path.strip_prefix(root).unwrap_or(&path).display().to_string(), path)?);
        }
    }
    if found.is_empty() {
        return Err(Diagnostic::new(format!("no file fits the pattern `{pattern}`"), remedy));
    }
    found.sort_by(|left, right| left.name.cmp(&right.name));
    Ok(found)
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
