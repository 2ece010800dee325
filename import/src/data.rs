//! Joins a config's data sets into the spec's one list of sources.

use ftc_ir::{Diagnostic, Result};

use super::Fate;
use super::draft::{Draft, list, quoted};
use super::node::Node;

/// One entry of a list of data sets.
pub(super) struct DataSet<'a> {
    /// The whole entry.
    pub entry: &'a Node,
    /// The key that names it, and the files or hub id as the spec names them.
    pub named_by: &'a Node,
    pub sources: Vec<String>,
    pub config: Option<&'a Node>,
    pub split: Option<&'a Node>,
    /// The share of its records to train on.
    pub share: Option<&'a Node>,
}

impl DataSet<'_> {
    pub fn split_name(&self) -> &str {
        self.split.and_then(Node::scalar).unwrap_or("train")
    }

    pub fn config_name(&self) -> &str {
        self.config.and_then(Node::scalar).unwrap_or("default")
    }

    /// The share as a slice of the split, if it is less than all and can be written as one.
    fn slice(&self) -> Option<String> {
        let percent = self.share?.number().ok()? * 100.0;
        let is_whole = (percent - percent.round()).abs() < 1e-9 && (0.0..99.5).contains(&percent);
        (is_whole && !self.split_name().contains(['[', '+'])).then(|| format!("[:{}%]", percent.round()))
    }

    fn selection(&self) -> String {
        format!("{}{}", self.split_name(), self.slice().unwrap_or_default())
    }

    /// Sets `data.eval_split` to the split.
    pub fn evaluate(&self, draft: &mut Draft) {
        self.split.inspect(|node| draft.set("data.eval_split", quoted(self.split_name()), node));
    }
}

/// Sets `field` to the sources of all these data sets.
pub(super) fn set_sources(draft: &mut Draft, field: &'static str, sets: &[&DataSet]) {
    let sources = Vec::from_iter(sets.iter().flat_map(|set| &set.sources));
    let ron = if let [only] = sources[..] { quoted(only) } else { list(&sources) };
    draft.gather(field, ron, &Vec::from_iter(sets.iter().map(|set| set.named_by)));
}

/// Trains on the data sets that one configuration and one split can describe, as the first one's, and returns those.
pub(super) fn train_on<'a, 'b>(
    draft: &mut Draft,
    config: &Node,
    sets: &'a [DataSet<'b>],
) -> Result<Vec<&'a DataSet<'b>>> {
    let Some(first) = sets.first() else {
        let remedy = "list some in Axolotl's `datasets`, or in the handbook's `dataset_mixture` or `dataset_name`";
        return Err(Diagnostic::new("the config names no data set to fine-tune on", remedy).at(&config.file));
    };
    let alike = || sets.iter().filter(|set| set.config_name() == first.config_name());
    let uniform = |sets: &[&DataSet]| sets.iter().all(|set| set.selection() == first.selection());
    // Several splits of one source join with `+`.
    let joined = alike().all(|set| set.sources == first.sources) && !uniform(&Vec::from_iter(alike()));
    let fits =
        |set: &&DataSet| set.config_name() == first.config_name() && (joined || set.split_name() == first.split_name());
    let (kept, others): (Vec<_>, Vec<_>) = sets.iter().partition(fits);
    for set in others {
        set.entry.refuse("a spec's sources share one configuration and split; save the others as files to add them");
    }
    let sliced = joined || uniform(&kept);
    let mut selectors = Vec::from_iter(kept.iter().filter_map(|set| set.split));
    for (set, share) in kept.iter().filter_map(|set| Some((set, set.share?))) {
        if sliced && set.slice().is_some() {
            share.replaced("a slice in `data.split`, which takes the first records");
            selectors.push(share);
        } else if share.number()? != 1.0 {
            share.refuse("ftc takes a whole percentage of the records, and the same one of every source");
        }
    }
    let split = match (joined, sliced) {
        (true, _) => Vec::from_iter(kept.iter().map(|set| set.selection())).join("+"),
        (_, true) => first.selection(),
        _ => first.split_name().to_owned(),
    };
    draft.gather("data.split", quoted(&split), &selectors);
    set_sources(draft, "data.source", if joined { &kept[..1] } else { &kept });
    for set in &kept {
        set.named_by.judge(Fate::Translated, "data.source");
        set.share.inspect(|share| share.needless("ftc does so anyway"));
        match set.config {
            Some(node) if node.text()? == "default" => node.needless("ftc does so anyway"),
            Some(node) => draft.set("data.config", quoted(node.text()?), node),
            None => {}
        }
    }
    Ok(kept)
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

/// Each key names the column that holds what ftc looks for under the name beside it. `only_text` is the key
/// that says that all records are text, whatever other columns they have.
pub(super) fn rename_columns(draft: &mut Draft, columns: &[(&Node, &str)], only_text: Option<&Node>) -> Result<()> {
    let (mut renames, mut from) = (Vec::<(&str, &str)>::new(), Vec::new());
    for &(node, usual) in columns {
        let column = node.text()?;
        if column == usual || (column, usual) == ("conversations", "messages") {
            node.needless("ftc finds this column itself");
        } else if renames.iter().any(|(other, meaning)| *other == column && *meaning != usual) {
            node.refuse("another key gives this column another meaning");
        } else {
            renames.retain(|(other, _)| *other != column);
            renames.push((column, usual));
            from.push(node);
        }
    }
    if let Some(node) = only_text.filter(|_| renames.iter().all(|(_, usual)| *usual != "text")) {
        renames.push(("text", "text"));
        from.push(node);
    }
    let pairs = Vec::from_iter(renames.iter().map(|(column, usual)| format!("{}: {}", quoted(column), quoted(usual))));
    draft.gather("data.columns", format!("{{{}}}", pairs.join(", ")), &from);
    Ok(())
}
