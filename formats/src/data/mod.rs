//! Data sets: files of records in, sequences of tokens out.
//!
//! `sources` finds the files, `container` yields their rows, `record` gives each a shape, `encoder` turns those into
//! tokens, `store` keeps the tokens on disk under `cache`, and `dataset` divides them into splits of packed sequences.

mod cache;
mod calls;
mod container;
mod context;
mod dataset;
mod encoder;
mod footprint;
mod format;
mod holdout;
mod keys;
mod lengths;
mod messages;
mod mixture;
mod packing;
mod prefixes;
mod prompts;
mod ranked;
mod record;
mod sources;
mod split;
mod store;
mod tally;
mod values;

use std::path::Path;

pub use cache::default_cache_dir;
pub use dataset::Dataset;
use encoder::Encoder;
use ftc_ir::job::DataRecipe;
use ftc_ir::{Diagnostic, Result};
pub use prefixes::common_prefix;
pub use prompts::{ANSWER, read_prompts};
pub use split::Split;

use crate::Progress;
use crate::model::ModelFiles;
pub use crate::text::{Encoded, IGNORE};

/// One sequence, or for a ranking objective each response behind the prompt. Each has its score.
pub type Example = Vec<(Encoded, f32)>;

/// The tokens that all of an example's responses start with and that predict nothing, so that one copy serves them all.
pub fn shared_tokens(example: &Example) -> usize {
    let [(first, _), _, ..] = &example[..] else { return 0 };
    let shared = |(Encoded { ids, labels }, _): &(Encoded, f32)| {
        prefixes::alike(ids, &first.ids).min(labels.iter().skip(1).take_while(|label| **label == IGNORE).count())
    };
    example.iter().map(shared).min().unwrap_or(0)
}

/// Only a job whose batches come from a program can do without data.
fn check_named(recipe: &DataRecipe) -> Result<()> {
    if !recipe.sources.is_empty() {
        return Ok(());
    }
    let remedy = "name a file of records; a program that brings its own batches compiles with `--no-data`";
    Err(Diagnostic::new("the spec names no data", remedy).in_field("data.source"))
}

/// Calls `each` with every sequence of `recipe.sources` in file order: after splitting or cutting long ones, before
/// packing, and before any are set aside for evaluation. Gives the warnings about those that did not come through whole.
pub fn encode(
    root: &Path,
    recipe: &DataRecipe,
    model: &ModelFiles,
    vocabulary: Option<usize>,
    progress: &dyn Fn(Progress),
    each: &mut dyn FnMut(Example) -> Result<()>,
) -> Result<Vec<Diagnostic>> {
    check_named(recipe)?;
    let sources = sources::Sources::open(root, recipe)?;
    let parts = sources.train(progress)?;
    let encoder = Encoder::new(root, recipe, model, vocabulary)?;
    let (mut tally, total) = (tally::Tally::default(), parts.iter().map(sources::Part::bytes).sum());
    let report = |done| progress(Progress { what: "tokenizing", done, total });
    encoder.run(&parts, &mut |_, row, outcome| {
        report(row.read.min(total - 1));
        tally.add(row.place, &outcome);
        outcome.kept.into_iter().try_for_each(&mut *each)
    })?;
    report(total);
    encoder
        .check_columns()
        .map(|()| sources.warnings().into_iter().chain(tally.warnings("record", recipe.record_limit())).collect())
}
