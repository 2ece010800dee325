//! A recipe's records, tokenized once and ready to stream.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ftc_ir::job::{DataFacts, DataRecipe, EvalRecords};
use ftc_ir::{Diagnostic, Result, units};

use super::cache::{self, Entry};
use super::container::Source;
use super::encoder::Encoder;
use super::sources::{Part, Sources};
use super::split::{Split, Stored};
use super::store::{BYTES_PER_TOKEN, Store, StoreWriter, Summary};
use crate::model::ModelFiles;
use crate::{Progress, files, text};

/// Raise it when the store's layout, or the tokens that a record becomes, change within one version of the crate.
const REVISION: u32 = 5;
/// Resident bytes for each record, at the height of splitting and packing.
const RECORD_BYTES: usize = 128;
/// Bytes read between two reports of progress.
const REPORT_EVERY: usize = 1 << 16;

#[derive(Debug)]
pub struct Dataset {
    facts: DataFacts,
    warnings: Vec<Diagnostic>,
    template_tokens: Vec<(u32, String)>,
    train: Split,
    eval: Option<Split>,
}

impl Dataset {
    /// Tokenizes the recipe's files into a store under `cache_dir`, unless one made from the same content is there.
    pub fn prepare(
        root: &Path,
        recipe: &DataRecipe,
        model: &ModelFiles,
        vocabulary: usize,
        cache_dir: &Path,
        progress: &dyn Fn(Progress),
    ) -> Result<Self> {
        super::check_named(recipe)?;
        recipe.chat_template.iter().try_for_each(|setting| text::check_template(root, setting))?;
        let sources = Sources::open(root, recipe)?;
        let (train, eval) = (sources.train(progress)?, sources.eval(progress)?);
        let inputs = Inputs { root, recipe, model, vocabulary, train, eval };
        let key = inputs.key()?;
        let entry = Entry::new(cache_dir, &key);
        if let Some(store) = entry.load()
            && (store.summary.codec.is_none() || store.summary.codec == Some(inputs.codec_fingerprint()?))
        {
            return Self::from_store(store, entry.path, recipe, &sources);
        }
        let draft = entry.draft()?;
        let store = inputs.tokenize(draft.file, cache_dir, progress)?;
        // A file that changed while it was read must not be remembered under its old content.
        if let Some(path) = draft.path
            && inputs.key()? == key
        {
            entry.publish(path);
        }
        Self::from_store(store, entry.path, recipe, &sources)
    }

    fn from_store(store: Store, path: PathBuf, recipe: &DataRecipe, sources: &Sources) -> Result<Self> {
        let Store { file, headers, summary } = store;
        let max_len = recipe.max_len;
        let tallies = [(&summary.train, "record", "train on"), (&summary.eval, "evaluation record", "evaluate")];
        if let Some(error) =
            tallies.iter().find_map(|(tally, noun, purpose)| tally.nothing_trained(noun, purpose, max_len))
        {
            return Err(error);
        }
        let mut warnings: Vec<_> = tallies.iter().flat_map(|(tally, noun, _)| tally.warnings(noun, max_len)).collect();
        if summary.endless_replies {
            let warning = Diagnostic::new(
                "the chat template ends a reply with no special token of this tokenizer, so generation will not stop",
                "use a template that writes `eos_token`, or another special token, after each reply",
            );
            warnings.push(warning.in_field("data.chat_template"));
        }

        let (records, stored) = (summary.train.kept + summary.eval.kept, headers.len());
        let held_out = match recipe.eval {
            EvalRecords::Fraction { share, seed } => draw(records, share, seed)?,
            EvalRecords::None | EvalRecords::Sources(_) => {
                (0..records).map(|record| record >= summary.train.kept).collect()
            }
        };
        let (mut sides, mut offset, mut begun) = ([Vec::new(), Vec::new()], 0, 0);
        for [len, trained, truncated, response, score] in headers {
            begun += usize::from(response == 0);
            let (truncated, score) = (truncated != 0, f32::from_bits(score));
            sides[usize::from(held_out[begun - 1])].push(Stored { offset, len, trained, truncated, response, score });
            offset += u64::from(len) * BYTES_PER_TOKEN;
        }
        let store = Arc::new((path, file));
        let [train, eval] = sides.map(|side| Split::new(store.clone(), side, recipe.packing.then_some(max_len)));
        let eval = (recipe.eval != EvalRecords::None).then_some(eval);

        let mut hasher = blake3::Hasher::new();
        hasher.update(summary.content.as_bytes());
        std::iter::once(&train).chain(&eval).for_each(|split| split.hash_layout(&mut hasher));
        let facts = DataFacts {
            fingerprint: files::fingerprint(hasher.finalize()),
            train: train.facts(summary.train.dropped()),
            eval: eval.as_ref().map(|eval| eval.facts(summary.eval.dropped())),
            reader_bytes: summary.encoding_bytes.saturating_add(RECORD_BYTES * stored),
            pinned: sources.pinned(),
            unread_keys: Vec::new(),
        };
        // The sources have trained tokens, so only a draw can leave a side without.
        if std::iter::once(&facts.train).chain(&facts.eval).any(|side| side.trained_tokens == 0) {
            return Err(Diagnostic::new(
                "the records drawn for evaluation, or those left to train on, have no trained token",
                "change `data.eval_fraction`, or remove the records that have nothing to train",
            )
            .in_field("data.eval_fraction"));
        }
        Ok(Self { facts, warnings, template_tokens: summary.template_tokens, train, eval })
    }

    /// The same on every machine, and whether or not the cache had the tokens.
    pub fn facts(&self) -> &DataFacts {
        &self.facts
    }

    /// On records that were truncated or dropped, or have nothing to train.
    pub fn warnings(&self) -> &[Diagnostic] {
        &self.warnings
    }

    /// The added tokens that the chat template wrote into the data, by id. A base model may never have learned them.
    pub fn template_tokens(&self) -> &[(u32, String)] {
        &self.template_tokens
    }

    pub fn train(&self) -> &Split {
        &self.train
    }

    pub fn eval(&self) -> Option<&Split> {
        self.eval.as_ref()
    }
}

/// All that a store's content depends on.
struct Inputs<'a> {
    root: &'a Path,
    recipe: &'a DataRecipe,
    model: &'a ModelFiles,
    vocabulary: usize,
    train: Vec<Part>,
    eval: Vec<Part>,
}

impl Inputs<'_> {
    /// The tokenizer is not in the key but in the store, as only the records tell whether one is needed.
    fn key(&self) -> Result<String> {
        // The files stand for the sources, so that a hub data set is the same by its branch and by its commit.
        let recipe = DataRecipe { sources: Vec::new(), eval: EvalRecords::None, ..self.recipe.clone() };
        let names = [&self.train, &self.eval].map(|parts| {
            Vec::from_iter(parts.iter().map(|part| Vec::from_iter(part.files.iter().map(|file| &file.name))))
        });
        let config = self.model.config()?.fingerprint;
        let settings = (env!("CARGO_PKG_VERSION"), REVISION, recipe, names, self.vocabulary, config);
        let mut hasher = blake3::Hasher::new();
        serde_json::to_writer(&mut hasher, &settings).map_err(Diagnostic::bug)?;
        for file in self.files() {
            hasher.update(files::hash_file(&file.path)?.as_bytes());
        }
        Ok(files::fingerprint(hasher.finalize()))
    }

    fn files(&self) -> impl Iterator<Item = &Source> {
        self.train.iter().chain(&self.eval).flat_map(|part| &part.files)
    }

    fn codec_fingerprint(&self) -> Result<String> {
        text::fingerprint(self.model, self.root, self.recipe.chat_template.as_deref())
    }

    fn tokenize(&self, file: File, cache_dir: &Path, progress: &dyn Fn(Progress)) -> Result<Store> {
        let unwritable = |error| cache::unwritable(cache_dir, &error);
        let total = self.files().map(|file| file.bytes).sum();
        let report = |done: u64| progress(Progress { what: "tokenizing", done: done.min(total), total });
        let encoder = Encoder::new(self.root, self.recipe, self.model, Some(self.vocabulary))?;
        let mut writer = StoreWriter::new(file);
        let mut summary = Summary::default();
        let mut template_tokens: Option<BTreeMap<_, _>> = None;
        let (mut longest, mut bytes, mut buffered) = (0, 0, 0);
        let eval_start = self.train.iter().map(Part::bytes).sum();
        for (parts, tally, start) in [(&self.train, &mut summary.train, 0), (&self.eval, &mut summary.eval, eval_start)]
        {
            encoder.run(parts, &mut |row, outcome| {
                if bytes % REPORT_EVERY + row.bytes >= REPORT_EVERY {
                    // All of it would say that the work is done.
                    report((start + row.read).min(total - 1));
                }
                (longest, bytes, buffered) = (longest.max(row.bytes), bytes + row.bytes, buffered.max(row.buffered));
                tally.add(row.place, &outcome);
                let Some(record) = outcome.kept else { return Ok(()) };
                if let Some(tokens) = outcome.template_tokens {
                    template_tokens.get_or_insert_default().extend(tokens);
                }
                writer.push(&record, outcome.overlong).map_err(unwritable)
            })?;
        }
        encoder.check_columns()?;
        report(total);
        if let Some(codec) = encoder.loaded_codec() {
            summary.codec = Some(self.codec_fingerprint()?);
            summary.endless_replies = template_tokens.is_some() && codec.end_of_turn().is_none();
        }
        summary.template_tokens = template_tokens.into_iter().flatten().collect();
        summary.encoding_bytes = encoder.memory_bound(longest, bytes).saturating_add(buffered);
        writer.finish(summary).map_err(unwritable)
    }
}

/// Marks `share` of the records, to the nearest whole one: those whose numbers hash lowest with `seed`.
fn draw(records: usize, share: f64, seed: u64) -> Result<Vec<bool>> {
    let count = (records as f64 * share).round() as usize;
    if count == 0 || count >= records {
        let side = if count == 0 { "evaluate" } else { "train on" };
        return Err(Diagnostic::new(
            format!("a share of {share} of {} leaves none to {side}", units::plural(records, "record")),
            "change `data.eval_fraction`, or name a file of evaluation records as `data.eval_source`",
        )
        .in_field("data.eval_fraction"));
    }
    let mut order: Vec<usize> = (0..records).collect();
    order.sort_by_cached_key(|&record| {
        let hash = blake3::hash(bytemuck::cast_slice(&[seed, record as u64]));
        bytemuck::pod_read_unaligned::<u64>(&hash.as_bytes()[..8])
    });
    let mut drawn = vec![false; records];
    order[..count].iter().for_each(|&record| drawn[record] = true);
    Ok(drawn)
}
