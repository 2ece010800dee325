//! A recipe's records, tokenized once and ready to stream.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ftc_ir::job::{DataFacts, DataRecipe, EvalRecords};
use ftc_ir::{Diagnostic, Result};

use super::cache::{self, Entry};
use super::container::Source;
use super::encoder::Encoder;
use super::footprint::Footprint;
use super::sources::{Part, Sources};
use super::split::{Split, Stored};
use super::store::{Store, StoreWriter, Summary};
use super::{holdout, mixture};
use crate::model::ModelFiles;
use crate::{Progress, files, text};

/// Raise it when the store's layout, or the tokens that a record becomes, change within one version of the crate.
const REVISION: u32 = 9;
/// Resident bytes for each record, at the height of splitting and packing.
const RECORD_BYTES: usize = 256;
/// Bytes read between two reports of progress.
const REPORT_EVERY: usize = 1 << 16;

#[derive(Debug)]
pub struct Dataset {
    facts: DataFacts,
    warnings: Vec<Diagnostic>,
    special_tokens: Vec<(u32, String)>,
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
            return Self::from_store(store, entry.path, &inputs, &sources);
        }
        let draft = entry.draft()?;
        let store = inputs.tokenize(draft.file, cache_dir, progress)?;
        // A file that changed while it was read must not be remembered under its old content.
        if let Some(path) = draft.path
            && inputs.key()? == key
        {
            entry.publish(path);
        }
        Self::from_store(store, entry.path, &inputs, &sources)
    }

    fn from_store(store: Store, path: PathBuf, inputs: &Inputs, sources: &Sources) -> Result<Self> {
        let (Store { file, headers, summary }, recipe) = (store, inputs.recipe);
        let max_len = recipe.record_limit();
        let tallies = [(&summary.train, "record", "train on"), (&summary.eval, "evaluation record", "evaluate")];
        if let Some(error) =
            tallies.iter().find_map(|(tally, noun, purpose)| tally.nothing_trained(noun, purpose, max_len))
        {
            return Err(error);
        }
        let mut warnings = sources.warnings();
        warnings.extend(tallies.iter().flat_map(|(tally, noun, _)| tally.warnings(noun, max_len)));
        if summary.endless_replies {
            let warning = Diagnostic::new(
                "the chat template ends a reply with no special token of this tokenizer, so generation will not stop",
                "use a template that writes `eos_token`, or another special token, after each reply",
            );
            warnings.push(warning.in_field("data.chat_template"));
        }

        let (of_sources, of_eval) = headers.split_at(summary.train.stored);
        warnings.extend(holdout::leak(of_sources, of_eval));
        let drawn = match recipe.eval {
            EvalRecords::Fraction { share, seed } => holdout::draw(&headers, share, seed)?,
            EvalRecords::None | EvalRecords::Sources(_) => HashSet::new(),
        };
        let mut trained = Vec::from_iter(inputs.train.iter().map(|part| (Vec::new(), part.weight)));
        let mut parts = summary.parts.iter().enumerate().flat_map(|(part, count)| std::iter::repeat_n(part, *count));
        let (mut held_out, mut offset, stored) = (Vec::new(), 0, headers.len());
        for header in headers {
            let side = parts.next().filter(|_| !drawn.contains(&header.content)).and_then(|part| trained.get_mut(part));
            side.map_or(&mut held_out, |(records, _)| records).push(Stored { offset, header });
            offset += header.bytes();
        }
        let (store, sides) = (Arc::new((path, file)), [mixture::weighted(&trained)?, held_out]);
        drop(trained);
        let stored = stored.max(sides[0].len() + sides[1].len());
        let [train, eval] = sides.map(|side| Split::new(store.clone(), side, recipe.packing.then_some(recipe.max_len)));
        let eval = (recipe.eval != EvalRecords::None).then_some(eval);

        let mut hasher = blake3::Hasher::new();
        hasher.update(summary.content.as_bytes());
        std::iter::once(&train).chain(&eval).for_each(|split| split.hash_layout(&mut hasher));
        let facts = DataFacts {
            fingerprint: files::fingerprint(hasher.finalize()),
            train: train.facts(&summary.train),
            eval: eval.as_ref().map(|eval| eval.facts(&summary.eval)),
            reader_bytes: summary.encoding_bytes.saturating_add(RECORD_BYTES * stored),
            pinned: sources.pinned(),
            chats: summary.chats,
            unread_keys: summary.train.unread_keys.union(&summary.eval.unread_keys).cloned().collect(),
        };
        // The sources have trained tokens, so only a draw can leave a side without.
        let mut sides = std::iter::once(&facts.train).chain(&facts.eval);
        if recipe.responses.sampled_tokens() == 0 && sides.any(|side| side.trained_tokens == 0) {
            return Err(Diagnostic::new(
                "the records drawn for evaluation, or those left to train on, have no trained token",
                "change `data.eval_fraction`, or remove the records that have nothing to train",
            )
            .in_field("data.eval_fraction"));
        }
        Ok(Self { facts, warnings, special_tokens: summary.special_tokens, train, eval })
    }

    /// The same on every machine, and whether or not the cache had the tokens.
    pub fn facts(&self) -> &DataFacts {
        &self.facts
    }

    /// On records that were truncated or dropped, or have nothing to train.
    pub fn warnings(&self) -> &[Diagnostic] {
        &self.warnings
    }

    /// The added tokens in the training records, by id. A base model may never have learned them.
    pub fn special_tokens(&self) -> &[(u32, String)] {
        &self.special_tokens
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
        let part = |part: &Part| {
            serde_json::json!([
                part.recipe,
                format!("{:?}", part.slice),
                Vec::from_iter(part.files.iter().map(|it| &it.name))
            ])
        };
        let parts = [&self.train, &self.eval].map(|parts| Vec::from_iter(parts.iter().map(part)));
        let config = self.model.config()?.fingerprint;
        let settings = (env!("CARGO_PKG_VERSION"), REVISION, parts, self.vocabulary, config);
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
        let mut summary = Summary { parts: vec![0; self.train.len()], ..Summary::default() };
        let (mut special_tokens, mut footprint, mut bytes) = (BTreeMap::new(), Footprint::default(), 0);
        let eval_start = self.train.iter().map(Part::bytes).sum();
        let sides = [(&self.train, &mut summary.train, 0, true), (&self.eval, &mut summary.eval, eval_start, false)];
        for (parts, tally, start, trains) in sides {
            encoder.run(parts, &mut |part, row, mut outcome| {
                if bytes % REPORT_EVERY + row.bytes >= REPORT_EVERY {
                    // All of it would say that the work is done.
                    report((start + row.read).min(total - 1));
                }
                bytes += row.bytes;
                let tokens = outcome.kept.iter().flatten().map(|(sequence, _)| sequence.ids.len()).sum();
                footprint.add(row.bytes, row.buffered, outcome.footprint, tokens);
                tally.add(row.place, &outcome);
                if trains && tokens > 0 {
                    summary.parts[part] += outcome.kept.iter().flatten().count();
                    special_tokens.append(&mut outcome.special_tokens);
                    summary.chats |= outcome.is_chat;
                }
                writer.push(&outcome).map_err(unwritable)
            })?;
        }
        encoder.check_columns()?;
        report(total);
        if let Some(codec) = encoder.loaded_codec() {
            summary.codec = Some(self.codec_fingerprint()?);
            summary.endless_replies = summary.chats && codec.end_of_turn().is_none();
        }
        summary.special_tokens = special_tokens.into_iter().collect();
        summary.encoding_bytes = footprint.bound(encoder.loaded_codec().map(|_| text::memory_bound(self.model)));
        writer.finish(summary).map_err(unwritable)
    }
}
