//! What one name in a spec stands for: files, a folder, or a data set on the hub.

use std::path::{Path, PathBuf};

use ftc_ir::{Diagnostic, Result};

use super::layout::{self, Layout, TRAIN};
use super::tree::Tree;
use super::{choices, pattern};
use crate::data::container::{Format, Source};
use crate::model::is_hub_id;
use crate::{Progress, files};

pub enum Origin {
    /// A file, or those of a pattern. They have no splits to choose from.
    Files(Vec<Source>),
    Tree(Box<Tree>, Layout),
}

impl Origin {
    pub fn open(root: &Path, name: &str, config: Option<&str>, chosen: &[String]) -> Result<Self> {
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
            found if !chosen.is_empty() && (found.is_ok() || pattern::has_wildcard(name)) => {
                let cause = format!("`{name}` is no folder or hub data set, so it has no `files` to choose from");
                return Err(Diagnostic::new(cause, "remove `files`"));
            }
            Ok(_) => return Ok(Self::Files(vec![Source::new(name.to_owned(), path)?])),
            Err(_) if pattern::has_wildcard(name) => return pattern::matches(root, name).map(Self::Files),
            Err(_) if is_hub_id(id) && Format::of_name(id).is_none() => {
                Tree::on_hub(id, revision).map_err(with_hint)?
            }
            Err(error) => return Err(with_hint(Diagnostic::io("read", &path, &error))),
        };
        let layout = if chosen.is_empty() { layout::of(&tree, config) } else { layout::of_files(&tree, chosen) };
        let layout = layout.map_err(|error| error.within(format!("`{name}`")))?;
        if layout.splits.is_empty() {
            let remedy = if !tree.is_local() && tree.names.iter().any(|name| name.ends_with(".py")) {
                format!("ftc runs no loading script; try the hub's conversion, `{id}@refs/convert/parquet`")
            } else {
                "name one with .json, .jsonl, .csv, .tsv, .txt, .parquet, .arrow or .xlsx files".to_owned()
            };
            return Err(Diagnostic::new(format!("`{name}` has no data files"), remedy));
        }
        Ok(Self::Tree(Box::new(tree), layout))
    }

    /// The split to evaluate on where the spec names none.
    pub fn eval_split(&self) -> &str {
        let Self::Tree(_, Layout { splits, .. }) = self else { return TRAIN };
        let only = splits.keys().next().filter(|_| splits.len() == 1).map(String::as_str);
        only.unwrap_or(if splits.contains_key("validation") { "validation" } else { "test" })
    }

    /// The files of a split, in order, if `name` has it.
    pub fn files(&self, name: &str, split: &str) -> Result<Vec<String>> {
        let remedy = match self {
            Self::Files(files) if split == TRAIN => return Ok(files.iter().map(|file| file.name.clone()).collect()),
            Self::Files(_) => "files are read as the split `train`; name a folder or a hub data set".to_owned(),
            Self::Tree(_, Layout { splits, possible, .. }) => match splits.get(split).or(possible.get(split)) {
                Some(files) => return Ok(files.clone()),
                None if splits.contains_key(&format!("partial-{split}")) => format!(
                    "the hub has converted only its beginning; to use that part, set the split to `partial-{split}`"
                ),
                None => choices("the split", Some(split), splits.keys().map(String::as_str)),
            },
        };
        Err(Diagnostic::new(format!("`{name}` has no split `{split}`"), remedy))
    }

    /// The same for one file, by whichever name a spec reaches it.
    pub fn identity(&self, root: &Path, file: &str) -> PathBuf {
        let path = match self {
            Self::Files(_) => root.join(file),
            Self::Tree(tree, _) if tree.is_local() => tree.path(file),
            // It may not be there yet.
            Self::Tree(tree, _) => return tree.path(file),
        };
        path.canonicalize().unwrap_or(path)
    }

    /// Some of [`Self::files`], fetched if need be.
    pub fn sources(&self, names: &[String], progress: &dyn Fn(Progress)) -> Result<Vec<Source>> {
        match self {
            // Both lists are sorted.
            Self::Files(files) => {
                Ok(files.iter().filter(|file| names.binary_search(&file.name).is_ok()).cloned().collect())
            }
            Self::Tree(tree, _) => tree.sources(names, progress),
        }
    }
}
