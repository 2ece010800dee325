//! Streams rows through the tokenizer, in parallel and in order.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::{Mutex, OnceLock, PoisonError};

use ftc_ir::job::{DataRecipe, Overlong, PromptFormat, Responses, TrainOn};
use ftc_ir::{Diagnostic, Result, units};
use rayon::prelude::*;

use super::container::Row;
use super::footprint::{self, BATCH_BYTES, MOST_THREADS};
use super::record::{Exchange, Record};
use super::sources::Part;
use super::values::as_text;
use super::{Encoded, Example, IGNORE, keys, lengths, prompts, ranked};
use crate::model::ModelFiles;
use crate::text::TextCodec;

/// What became of one row.
#[derive(Default)]
pub struct Outcome {
    /// Its sequences. Empty if the record was dropped.
    pub kept: Vec<Example>,
    /// Whether those are the parts of a text, which stand each on its own.
    pub is_split: bool,
    /// Those that the length limit took, if the record was over it.
    pub lost_tokens: usize,
    /// Whether it was dropped because one of its responses has no token to score.
    pub unranked: bool,
    /// Whether it was dropped for `data.min_len`, or for `data.deduplicate`.
    pub is_short: bool,
    pub is_copy: bool,
    /// Which of its source's renames it has used.
    pub renamed: Vec<usize>,
    /// Whether it went through the chat template, or holds its markers.
    pub is_chat: bool,
    /// The added tokens that it holds, which a base model may never have learned.
    pub special_tokens: BTreeMap<u32, String>,
    /// Whether tools or calls were written into the messages, as the template has no form for them.
    pub spelled_tools: bool,
    pub unread_keys: Vec<String>,
    /// Of a prompt, its record as JSON, for the rewards.
    pub fields: Vec<u8>,
    /// See [`footprint::of_long_row`].
    pub footprint: usize,
}

pub struct Encoder<'a> {
    root: &'a Path,
    recipe: &'a DataRecipe,
    model: &'a ModelFiles,
    vocabulary: Option<usize>,
    /// Loaded by the first record that needs it.
    codec: OnceLock<Result<TextCodec>>,
    seen: Mutex<Seen>,
}

/// What the records so far have had.
#[derive(Default)]
struct Seen {
    /// For each set of renames, which of them were used.
    renamed: BTreeMap<keys::Columns, HashSet<usize>>,
    /// Of the records kept, if copies are to be dropped.
    hashes: HashSet<u128>,
}

impl Outcome {
    fn hash(&self) -> u128 {
        let mut hasher = blake3::Hasher::new();
        for (Encoded { ids, labels }, score) in self.kept.iter().flatten() {
            for values in [&[ids.len() as u32, score.to_bits()][..], ids, labels] {
                hasher.update(bytemuck::cast_slice(values));
            }
        }
        bytemuck::pod_read_unaligned(&hasher.update(&self.fields).finalize().as_bytes()[..16])
    }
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
        Ok(Self { root, recipe, model, vocabulary, codec: OnceLock::new(), seen: Mutex::default() })
    }

    /// Calls `each` for every row in order, with its part's number. The error is that of the first bad row.
    pub fn run(&self, parts: &[Part], each: &mut dyn FnMut(usize, &Row, Outcome) -> Result<()>) -> Result<()> {
        let (mut pool, mut behind) = (None, 0);
        let Seen { renamed, hashes } = &mut *self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        for (number, part) in parts.iter().enumerate() {
            let renamed = renamed.entry(part.recipe.columns.clone()).or_default();
            let mut each = |row: &Row, mut outcome: Outcome| {
                renamed.extend(&outcome.renamed);
                if self.recipe.deduplicate && !outcome.kept.is_empty() && !hashes.insert(outcome.hash()) {
                    (outcome.kept, outcome.is_copy) = (Vec::new(), true);
                }
                each(number, row, outcome)
            };
            let mut rows = part.rows(behind)?;
            behind += part.bytes();
            let mut is_empty = true;
            while let Some(row) = rows.next().transpose()? {
                is_empty = false;
                // Only tokenizing is worth threads, so tokenized data starts none.
                if self.loaded_codec().is_none() {
                    each(&row, self.outcome(part, &row)?)?;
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
                        pool.install(|| batch.par_iter().map(|row| self.outcome(part, row)).collect())
                    }
                    _ => batch.iter().map(|row| self.outcome(part, row)).collect(),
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
        let seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        let mut unused = seen.renamed.iter().flat_map(|(columns, used)| {
            columns.keys().enumerate().filter(|(index, _)| !used.contains(index)).map(|(_, key)| key)
        });
        match unused.next() {
            None => Ok(()),
            Some(key) => Err(Diagnostic::new(
                format!("no record has a key `{key}` to rename"),
                "write each rename as \"key in the file\": \"key that it stands for\", or remove it",
            )
            .in_field("data.columns")),
        }
    }

    pub fn loaded_codec(&self) -> Option<&TextCodec> {
        self.codec.get()?.as_ref().ok()
    }

    fn outcome(&self, part: &Part, row: &Row) -> Result<Outcome> {
        // A fault of the tokenizer or of a setting has its own place.
        let place = |error: Diagnostic| {
            if error.place.is_some() || error.field.is_some() { error } else { error.at(row.place) }
        };
        let mut outcome = Outcome::default();
        let records = Self::records(part, row, &mut outcome).map_err(place)?;
        self.encode_all(records, part.recipe.prompt_format, outcome).map_err(place)
    }

    fn records(part: &Part, row: &Row, outcome: &mut Outcome) -> Result<Vec<(Record, f32)>> {
        let (DataRecipe { columns, drop_system, responses, .. }, value) = (&part.recipe, row.parse()?);
        outcome.footprint = footprint::of_long_row(&value, row.bytes);
        let mut fields = keys::fields(value, columns, |index| outcome.renamed.push(index), &mut outcome.unread_keys)?;
        keys::refuse_media(&fields)?;
        part.format.apply(&mut fields, row.bytes, &mut outcome.unread_keys)?;
        let records = match responses {
            Responses::One => vec![(Record::from_fields(&mut fields, *drop_system)?, 0.0)],
            Responses::Pair | Responses::Ranked { .. } => ranked::responses(&mut fields, *responses, *drop_system)?,
            Responses::Labelled => vec![Record::labelled(&mut fields, *drop_system)?],
            Responses::Sampled { needs_answer, .. } => {
                let prompt = Box::new(prompts::prompt(&mut fields, *drop_system)?);
                let answer = fields.get(prompts::ANSWER).cloned().map(as_text);
                if *needs_answer && answer.as_ref().and_then(|it| it.as_str()).is_none_or(|it| it.trim().is_empty()) {
                    let remedy = "give it one, or rename a key to that with `data.columns`";
                    return Err(Diagnostic::new(
                        "the reward `Answer` needs an `answer` that is a text or a number, and the record has none",
                        remedy,
                    ));
                }
                outcome.fields = serde_json::to_vec(&std::mem::take(&mut fields)).map_err(Diagnostic::bug)?;
                vec![(Record::Prompt(prompt), 0.0)]
            }
        };
        outcome.unread_keys.extend(fields.into_iter().map(|(key, _)| key));
        Ok(records)
    }

    fn encode_all(&self, records: Vec<(Record, f32)>, format: PromptFormat, mut outcome: Outcome) -> Result<Outcome> {
        let is_prompt = matches!(self.recipe.responses, Responses::Sampled { .. });
        let (is_ranked, scores) =
            (self.recipe.responses != Responses::One && !is_prompt, Vec::from_iter(records.iter().map(|it| it.1)));
        let (mut sequences, is_text) = (Vec::new(), !matches!(records[..], [(Record::Tokenized(_), _), ..]));
        for (record, _) in records {
            sequences.extend(self.encode(record, format, &mut outcome)?);
        }
        if is_ranked && sequences.len() != scores.len() {
            return Err(Diagnostic::new(
                "a response has several replies, and the chat template drops text of the earlier ones",
                "end each response with its first reply, or set `data.chat_template` to one that keeps earlier turns",
            ));
        }
        sequences.iter().try_for_each(|sequence| self.check(sequence))?;
        if sequences.iter().all(|sequence| sequence.ids.len() < self.recipe.min_len) {
            return Ok(Outcome { is_short: true, ..outcome });
        }
        let cut = lengths::fit(&mut sequences, self.recipe)?;
        let codec = self.loaded_codec().filter(|_| is_text && !is_prompt);
        for Encoded { ids, labels } in &mut sequences {
            labels[0] = IGNORE;
            for (id, text) in codec.into_iter().flat_map(|codec| codec.added_among(ids, outcome.is_chat)) {
                outcome.special_tokens.entry(id).or_insert_with(|| text.to_owned());
            }
        }
        outcome.lost_tokens = cut.lost_tokens;
        outcome.unranked = is_ranked && !cut.is_dropped && sequences.iter().any(|sequence| sequence.trained() == 0);
        outcome.kept = match is_ranked {
            _ if cut.is_dropped || outcome.unranked => Vec::new(),
            true => vec![sequences.into_iter().zip(scores).collect()],
            false => sequences.into_iter().map(|sequence| vec![(sequence, 0.0)]).collect(),
        };
        Ok(outcome)
    }

    /// Notes in `outcome` what the template did.
    fn encode(&self, record: Record, format: PromptFormat, outcome: &mut Outcome) -> Result<Vec<Encoded>> {
        let (recipe, all) = (self.recipe, self.recipe.train_on != TrainOn::Response);
        let codec = || {
            let loaded = self.codec.get_or_init(|| TextCodec::of(self.model, self.root, recipe));
            loaded.as_ref().map_err(Clone::clone)
        };
        let Encoded { ids, mut labels } = match record {
            Record::Tokenized(encoded) => encoded,
            Record::Text(text) => {
                let encoded = codec()?.encode_text(&text)?;
                outcome.is_chat |= codec()?.is_formatted(&text);
                outcome.is_split = recipe.overlong == Overlong::Split && encoded.ids.len() > recipe.max_len;
                if outcome.is_split {
                    return Ok(codec()?.split_text(encoded, recipe.max_len));
                }
                encoded
            }
            Record::Exchange(exchange) => {
                let (Exchange { chat, prompt, completion, prefers_chat }, codec) = (*exchange, codec()?);
                let is_formatted = !prefers_chat && codec.is_formatted(&prompt);
                let as_chat = prefers_chat || (format == PromptFormat::Auto && !is_formatted);
                if let Some(mut chat) = chat.filter(|_| as_chat && codec.has_template()) {
                    if let Some(reply) = chat.messages.last_mut() {
                        reply["content"] = codec.without_ending(&completion).into();
                    }
                    return self.encode(Record::Chat(chat), format, outcome);
                }
                outcome.is_chat |= is_formatted;
                codec.encode_completion(&prompt, &completion)?
            }
            Record::Prompt(prompt) => {
                let (ids, is_chat) = prompts::encode(codec()?, *prompt, format)?;
                outcome.is_chat |= is_chat;
                Encoded { labels: vec![IGNORE; ids.len()], ids }
            }
            Record::Chat(chat) => {
                let encoded = codec()?.encode_chat(&chat, recipe.train_on)?;
                outcome.spelled_tools |= encoded.spelled_tools;
                outcome.is_chat = true;
                return Ok(encoded.sequences);
            }
        };
        labels.iter_mut().zip(&ids).filter(|(label, _)| all && **label == IGNORE).for_each(|(label, id)| *label = *id);
        Ok(vec![Encoded { ids, labels }])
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
}

/// A pool of its own, so that its threads end with the encoding. `None` if no thread can be started.
fn thread_pool() -> Option<rayon::ThreadPool> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    rayon::ThreadPoolBuilder::new().num_threads(threads).build().ok()
}
