//! Joins a config's data sets into the spec's lists of sources.

use std::collections::BTreeMap;

use ftc_compiler::spec::Sources;
use ftc_ir::job::{PromptFormat, Source};
use ftc_ir::{Diagnostic, Result};

use super::Fate;
use super::disk::has_file_ending;
use super::draft::{Draft, list, map, quoted};
use super::node::Node;

/// One entry of a list of data sets.
pub(super) struct DataSet<'a> {
    /// The whole entry.
    pub entry: &'a Node,
    /// The key that names it, and the files or hub id as the spec names them.
    pub named_by: &'a Node,
    pub paths: Vec<String>,
    pub config: Option<&'a Node>,
    pub split: Option<&'a Node>,
    /// The share of its records to train on.
    pub share: Option<&'a Node>,
    /// Its settings that no one key gives.
    pub own: Source,
    /// The keys that `own.columns` comes from.
    pub renamed_by: Vec<&'a Node>,
}

impl<'a> DataSet<'a> {
    pub fn new(entry: &'a Node, named_by: &'a Node, paths: Vec<String>) -> Self {
        let (config, split, share, own, renamed_by) = Default::default();
        Self { entry, named_by, paths, config, split, share, own, renamed_by }
    }

    pub fn split_name(&self) -> &str {
        self.split.and_then(Node::scalar).unwrap_or("train")
    }

    pub fn config_name(&self) -> &str {
        self.config.and_then(Node::scalar).unwrap_or("default")
    }

    /// Whether it is files, which have only the split `train`.
    pub fn is_files(&self) -> bool {
        !self.own.files.is_empty() || self.paths.iter().all(|path| has_file_ending(path))
    }

    /// Each key names the column that holds what ftc looks for under the name beside it.
    pub fn rename(&mut self, columns: impl IntoIterator<Item = (&'a Node, &'static str)>) -> Result<()> {
        for (node, usual) in columns {
            let column = node.text()?;
            if column == usual || (column, usual) == ("conversations", "messages") {
                node.needless("ftc finds this column itself");
            } else if self.own.columns.as_ref().and_then(|known| known.get(column)).is_some_and(|it| it != usual) {
                node.refuse("another key gives this column another meaning");
            } else {
                self.rename_for(node, column, usual);
            }
        }
        Ok(())
    }

    pub fn rename_for(&mut self, key: &'a Node, column: &str, usual: &str) {
        self.own.columns.get_or_insert_default().insert(column.to_owned(), usual.to_owned());
        self.renamed_by.push(key);
    }

    /// With all its settings its own.
    fn source(&self) -> Result<Source> {
        let mut source = self.own.clone();
        source.config = Some(self.config_name()).filter(|name| *name != "default").map(str::to_owned);
        source.split = source.split.or(Some(self.split_name().to_owned()));
        let Some(node) = self.share else { return Ok(source) };
        let (share, split) = (node.number()?, self.split_name());
        let percent = share * 100.0;
        if share == 1.0 {
            node.needless("ftc does so anyway");
        } else if (percent - percent.round()).abs() < 1e-9 && share < 1.0 && !split.contains(['[', '+']) {
            node.replaced("a slice of the split, which takes the first records");
            source.split = Some(format!("{split}[:{}%]", percent.round()));
        } else {
            node.replaced("the source's `weight`, which draws other records");
            source.weight = Some(share);
        }
        Ok(source)
    }
}

/// Takes a setting out of the sources, if they all have it alike.
fn shared<T: PartialEq>(sources: &mut [Source], setting: fn(&mut Source) -> &mut Option<T>) -> Option<T> {
    let settings = Vec::from_iter(sources.iter_mut().map(setting));
    let is_alike = settings.windows(2).all(|pair| pair[0] == pair[1]);
    settings.into_iter().filter(|_| is_alike).map(Option::take).last()?
}

/// Sets the sources of training and of evaluation. What they all have alike is written once, in `data`.
pub(super) fn set_sources(draft: &mut Draft, config: &Node, training: &[DataSet], testing: &[DataSet]) -> Result<()> {
    let Some(first) = training.first() else {
        let remedy = "list some in Axolotl's `datasets`, or in the handbook's `dataset_mixture` or `dataset_name`";
        return Err(Diagnostic::new("the config names no data set to fine-tune on", remedy).at(&config.file));
    };
    let sets = || training.iter().chain(testing);
    let mut sources = sets().map(DataSet::source).collect::<Result<Vec<_>>>()?;
    if let Some(name) = shared(&mut sources, |source| &mut source.config) {
        draft.gather("data.config", quoted(&name), &Vec::from_iter(sets().filter_map(|set| set.config)));
    }
    if let Some(columns) = shared(&mut sources, |source| &mut source.columns) {
        draft.gather("data.columns", map(&columns), &Vec::from_iter(sets().flat_map(|set| set.renamed_by.clone())));
    }
    let origin = &first.entry.path;
    shared::<BTreeMap<_, _>>(&mut sources, |it| &mut it.format)
        .inspect(|it| draft.assume("data.format", map(it), origin));
    if let Some(keys) = shared(&mut sources, |source| &mut source.ignore) {
        draft.assume("data.ignore", list(&keys), &format!("{} does not read these", draft.tool));
    }
    if shared(&mut sources, |source| &mut source.prompt_format) == Some(PromptFormat::Plain) {
        draft.defaults(&[("data.prompt_format", "Plain")]);
    }

    let (trained, tested) = sources.split_at_mut(training.len());
    let splits = [(&mut *trained, training, "data.split"), (&mut *tested, testing, "data.eval_split")];
    for (sources, sets, field) in splits {
        let from = Vec::from_iter(sets.iter().flat_map(|set| set.split.into_iter().chain(set.share)));
        match shared(sources, |source| &mut source.split) {
            // A file has this one split, but a data set's evaluation would be of another.
            Some(split) if split == "train" && (field == "data.split" || sets.iter().all(DataSet::is_files)) => {
                from.iter().for_each(|node| node.needless("ftc does so anyway"));
            }
            Some(split) if from.is_empty() => draft.defaults(&[(field, &quoted(&split))]),
            Some(split) => draft.gather(field, quoted(&split), &from),
            None => {}
        }
    }
    let with_paths = |sources: &[Source], sets: &[DataSet]| {
        let each = |(source, set): (&Source, &DataSet)| {
            Vec::from_iter(set.paths.iter().map(|path| Source { path: path.clone(), ..source.clone() }))
        };
        Sources(sources.iter().zip(sets).flat_map(each).collect())
    };
    let (trained, tested) = (with_paths(trained, training), with_paths(tested, testing));
    let is_implied = draft.value("data.eval_split").is_some() && Source::for_evaluation(&trained.0) == tested.0;
    for (sources, sets, field) in [(trained, training, "data.source"), (tested, testing, "data.eval_source")] {
        let named_by = Vec::from_iter(sets.iter().map(|set| set.named_by));
        match is_implied && field == "data.eval_source" {
            true => named_by.iter().for_each(|node| node.needless("it is as in training")),
            false => draft.gather(field, sources.to_ron(), &named_by),
        }
        for set in sets {
            set.config.filter(|node| node.is("default")).inspect(|node| node.needless("ftc does so anyway"));
            let keys = set.config.into_iter().chain(set.split).chain(set.renamed_by.iter().copied());
            keys.for_each(|node| node.judge(Fate::Translated, field));
        }
    }
    Ok(())
}

/// Holds out a share of the records or, from 1 on, a number of them.
pub(super) fn hold_out(draft: &mut Draft, node: &Node) -> Result<()> {
    let mut share = node.number()?;
    if share >= 1.0 {
        node.replaced("1% of the records, as ftc holds out a share and not a number; adjust `data.eval_fraction`");
        share = 0.01;
    }
    draft.set("data.eval_fraction", format!("{share:?}"), node);
    Ok(())
}
