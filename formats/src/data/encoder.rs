//! Streams rows through the tokenizer, in parallel and in order.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use ftc_ir::job::{DataRecipe, Overlong, Responses, TrainOn};
use ftc_ir::{Diagnostic, Result, units};
use rayon::prelude::*;

use super::container::Row;
use super::record::Record;
use super::sources::Part;
use super::{Encoded, Example, IGNORE, keys, ranked};
use crate::model::ModelFiles;
use crate::text::{self, TextCodec};

/// A batch ends with the row that takes it past this size.
const BATCH_BYTES: usize = 256 << 10;
/// A cap, so that the memory bound holds on every machine.
const MOST_THREADS: usize = 8;

/// Resident bytes: for buffers and code; for each byte of a row while it is parsed, or tokenized; for each byte of a
/// batch's results; and for what each thread's tokenizer remembers of the words that it has seen.
const FIXED_BYTES: usize = 3 << 20;
const PARSING_FACTOR: usize = 176;
const TOKENIZING_FACTOR: usize = 600;
const BATCH_FACTOR: usize = 24;
const THREAD_BYTES: usize = 3 << 20;

/// What became of one row.
#[derive(Default)]
pub struct Outcome {
    /// `None` if the record was dropped.
    pub kept: Option<Example>,
    pub overlong: bool,
    /// Whether it was dropped because one of its responses has no token to score.
    pub unranked: bool,
    /// For a chat, the added tokens that the template wrote.
    pub template_tokens: Option<BTreeMap<u32, String>>,
    /// Whether tools or calls were written into the messages, as the template has no form for them.
    pub spelled_tools: bool,
}

pub struct Encoder<'a> {
    root: &'a Path,
    recipe: &'a DataRecipe,
    model: &'a ModelFiles,
    vocabulary: Option<usize>,
    /// Loaded by the first record that needs it.
    codec: OnceLock<Result<TextCodec>>,
    /// Which of the recipe's renames some record has used.
    renamed: Vec<AtomicBool>,
}

impl<'a> Encoder<'a> {
    pub fn new(
        root: &'a Path,
        recipe: &'a DataRecipe,
        model: &'a ModelFiles,
        vocabulary: Option<usize>,
    ) -> Result<Self> {
        if recipe.max_len < 2 {
            let cause = format!("a sequence of {} has nothing to predict", units::plural(recipe.max_len, "token"));
            return Err(Diagnostic::new(cause, "raise `data.max_len`").in_field("data.max_len"));
        }
        let renamed = recipe.columns.iter().map(|_| AtomicBool::new(false)).collect();
        Ok(Self { root, recipe, model, vocabulary, codec: OnceLock::new(), renamed })
    }

    /// Calls `each` for every row in order. The error is that of the first bad row.
    pub fn run(&self, parts: &[Part], each: &mut dyn FnMut(&Row, Outcome) -> Result<()>) -> Result<()> {
        let mut pool = None;
        let mut behind = 0;
        for part in parts {
            let mut rows = part.rows(self.recipe, behind)?;
            behind += part.bytes();
            let mut is_empty = true;
            while let Some(row) = rows.next().transpose()? {
                is_empty = false;
                // Only tokenizing is worth threads, so tokenized data starts none.
                if self.loaded_codec().is_none() {
                    each(&row, self.outcome(&row)?)?;
                    continue;
                }
                let mut bytes = row.bytes;
                let mut batch = vec![row];
                // A fault of the file comes after those of the rows before it.
                let mut fault = Ok(());
                while bytes < BATCH_BYTES
                    && let Some(row) = rows.next().and_then(|row| row.map_err(|error| fault = Err(error)).ok())
                {
                    bytes += row.bytes;
                    batch.push(row);
                }
                let outcomes: Vec<_> = match pool.get_or_insert_with(thread_pool) {
                    Some(pool) if batch.len() > 1 => {
                        pool.install(|| batch.par_iter().map(|row| self.outcome(row)).collect())
                    }
                    _ => batch.iter().map(|row| self.outcome(row)).collect(),
                };
                batch.iter().zip(outcomes).try_for_each(|(row, outcome)| each(row, outcome?))?;
                fault?;
            }
            if is_empty {
                let remedy = "check the file, and the split and its range if the spec gives one";
                return Err(Diagnostic::new(format!("`{}` has no records", part.name), remedy).at(&part.name));
            }
        }
        Ok(())
    }

    /// Refuses a rename that no record has used.
    pub fn check_columns(&self) -> Result<()> {
        match self.recipe.columns.keys().zip(&self.renamed).find(|(_, used)| !used.load(Ordering::Relaxed)) {
            None => Ok(()),
            Some((key, _)) => Err(Diagnostic::new(
                format!("no record has a key `{key}` to rename"),
                "write each rename as \"key in the file\": \"key that it stands for\", or remove it",
            )
            .in_field("data.columns")),
        }
    }

    pub fn loaded_codec(&self) -> Option<&TextCodec> {
        self.codec.get()?.as_ref().ok()
    }

    /// A bound on the resident memory that encoding took, given the bytes of the longest row and of them all.
    pub fn memory_bound(&self, longest: usize, total: usize) -> usize {
        if self.loaded_codec().is_none() {
            return FIXED_BYTES + PARSING_FACTOR * longest;
        }
        let batch = total.min(BATCH_BYTES + longest);
        let in_flight = batch.min(MOST_THREADS * longest);
        let words = (BATCH_FACTOR * total).min(MOST_THREADS * THREAD_BYTES);
        FIXED_BYTES + text::memory_bound(self.model) + TOKENIZING_FACTOR * in_flight + BATCH_FACTOR * batch + words
    }

    fn outcome(&self, row: &Row) -> Result<Outcome> {
        // A fault of the tokenizer or of a setting has its own place.
        let place = |error: Diagnostic| {
            if error.place.is_some() || error.field.is_some() { error } else { error.at(row.place) }
        };
        self.records(row).and_then(|records| self.encode_all(records)).map_err(place)
    }

    fn records(&self, row: &Row) -> Result<Vec<(Record, f32)>> {
        let DataRecipe { columns, drop_system, responses, .. } = self.recipe;
        let fields = keys::fields(row.parse()?, columns, |index| self.renamed[index].store(true, Ordering::Relaxed))?;
        match responses {
            Responses::One => Ok(vec![(Record::from_fields(fields, *drop_system)?, 0.0)]),
            Responses::Pair | Responses::Ranked { .. } => ranked::responses(fields, *responses, *drop_system),
        }
    }

    fn encode_all(&self, records: Vec<(Record, f32)>) -> Result<Outcome> {
        let mut outcome = Outcome { kept: Some(Vec::new()), ..Outcome::default() };
        for (record, score) in records {
            let encoded = self.encode(record, &mut outcome)?;
            self.check(&encoded)?;
            outcome.overlong |= encoded.ids.len() > self.recipe.max_len;
            let fitted = self.fit(encoded)?;
            outcome.unranked |=
                self.recipe.responses != Responses::One && fitted.as_ref().is_some_and(|it| it.trained() == 0);
            match (&mut outcome.kept, fitted) {
                (Some(kept), Some(fitted)) if !outcome.unranked => kept.push((fitted, score)),
                _ => outcome.kept = None,
            }
        }
        Ok(outcome)
    }

    /// Notes in `outcome` what the template did.
    fn encode(&self, record: Record, outcome: &mut Outcome) -> Result<Encoded> {
        let DataRecipe { chat_template, train_on, .. } = self.recipe;
        let codec = || {
            let loaded = self.codec.get_or_init(|| TextCodec::load(self.model, self.root, chat_template.as_deref()));
            loaded.as_ref().map_err(Clone::clone)
        };
        Ok(match record {
            Record::Tokenized(encoded) => encoded,
            Record::Text(text) => codec()?.encode_text(&text)?,
            Record::Completion { prompt, completion } => codec()?.encode_completion(&prompt, &completion)?,
            Record::Alpaca { prompt, completion, .. } if !codec()?.has_template() => {
                codec()?.encode_completion(&prompt, &completion)?
            }
            Record::Chat(mut chat) | Record::Alpaca { mut chat, .. } => {
                if *train_on == TrainOn::All {
                    chat.replies.clear();
                }
                outcome.spelled_tools |= codec()?.fit_tools(&mut chat)?;
                let (encoded, template_tokens) = codec()?.encode_chat(&chat)?;
                outcome.template_tokens.get_or_insert(template_tokens);
                encoded
            }
        })
    }

    fn check(&self, Encoded { ids, labels }: &Encoded) -> Result<()> {
        if ids.is_empty() {
            return Err(Diagnostic::new("the record has no tokens", "remove it"));
        }
        let Some(size) = self.vocabulary else { return Ok(()) };
        for (what, values) in [("token id", ids), ("label", labels)] {
            if let Some(id) = values.iter().find(|&&id| id != IGNORE && id as usize >= size) {
                return Err(Diagnostic::new(
                    format!("{what} {id} is past the model's vocabulary of {size} tokens"),
                    "tokenize the data with the tokenizer that belongs to this model",
                ));
            }
        }
        Ok(())
    }

    /// Applies `max_len` and `train_on`.
    fn fit(&self, Encoded { mut ids, mut labels }: Encoded) -> Result<Option<Encoded>> {
        let max_len = self.recipe.max_len;
        if ids.len() > max_len {
            match self.recipe.overlong {
                Overlong::Split | Overlong::Truncate => {
                    [&mut ids, &mut labels].into_iter().for_each(|values| values.truncate(max_len));
                }
                Overlong::Drop => return Ok(None),
                Overlong::Error => {
                    return Err(Diagnostic::new(
                        format!("the record has {} tokens, and `data.max_len` is {max_len}", ids.len()),
                        "raise `data.max_len`, or set `data.overlong` to `Truncate` or `Drop`",
                    ));
                }
            }
        }
        if self.recipe.train_on == TrainOn::All {
            labels.iter_mut().zip(&ids).filter(|(label, _)| **label == IGNORE).for_each(|(label, id)| *label = *id);
        }
        labels[0] = IGNORE;
        Ok(Some(Encoded { ids, labels }))
    }
}

/// A pool of its own, so that its threads end with the encoding. `None` if no thread can be started.
fn thread_pool() -> Option<rayon::ThreadPool> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    rayon::ThreadPoolBuilder::new().num_threads(threads).build().ok()
}
