//! Tokenized records in one file.
//!
//! In order: each record's ids and then its labels, as `u32`, and any fields; a [`Header`] for each record; the [`Summary`] as JSON;
//! the summary's length, as `u64`; and a hash of all that.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::encoder::Outcome;
use super::tally::Tally;
use super::{Example, shared_tokens};
use crate::bounded::MOST_TEXT_BYTES;
use crate::files;

const TRAILER_BYTES: u64 = 8 + blake3::OUT_LEN as u64;

/// Of one sequence, or one response.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// Of the tokens of all that must stay on one side of the evaluation's draw with it. Copies have the same.
    pub content: u64,
    pub len: u32,
    pub trained: u32,
    /// The number of its record, among those kept.
    pub record: u32,
    /// 1 if that was truncated.
    pub truncated: u32,
    /// 0, unless it is a later response of a ranked record.
    pub response: u32,
    pub score: f32,
    /// See [`shared_tokens`].
    pub shared: u32,
    /// The length of a prompt's record, as JSON.
    pub field_bytes: u32,
}

impl Header {
    pub fn bytes(self) -> u64 {
        u64::from(self.len) * 2 * size_of::<u32>() as u64 + u64::from(self.field_bytes)
    }
}

/// What tokenizing found, so that a cache hit reports the same.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    /// The fingerprint of tokenizer and template, if any record needed them.
    pub codec: Option<String>,
    /// The fingerprint of the ids and labels.
    pub content: String,
    pub train: Tally,
    /// The sequences that each part of the training sources has in the store.
    pub parts: Vec<usize>,
    /// Of the evaluation sources, whose records follow the others.
    pub eval: Tally,
    /// The added tokens in the training records.
    pub special_tokens: Vec<(u32, String)>,
    pub chats: bool,
    /// Whether there are chats whose template ends a reply with no token of its own.
    pub endless_replies: bool,
    pub encoding_bytes: usize,
}

pub struct Store {
    pub file: File,
    pub headers: Vec<Header>,
    pub summary: Summary,
}

impl Store {
    /// `None` if the file is damaged.
    pub fn open(file: File) -> Option<Self> {
        let trailer = file.metadata().ok()?.len().checked_sub(TRAILER_BYTES)?;
        let (mut summary_bytes, mut hash) = ([0; 8], [0; blake3::OUT_LEN]);
        file.read_exact_at(&mut summary_bytes, trailer).ok()?;
        file.read_exact_at(&mut hash, trailer + 8).ok()?;
        (&file).rewind().ok()?;
        if blake3::Hasher::new().update_reader((&file).take(trailer + 8)).ok()?.finalize() != hash {
            return None;
        }
        let summary_bytes = Some(u64::from_le_bytes(summary_bytes)).filter(|bytes| *bytes <= MOST_TEXT_BYTES as u64)?;
        let summary_start = trailer.checked_sub(summary_bytes)?;
        let mut json = vec![0; summary_bytes as usize];
        file.read_exact_at(&mut json, summary_start).ok()?;
        let summary: Summary = serde_json::from_slice(&json).ok()?;
        let records = summary.train.stored.checked_add(summary.eval.stored)?;
        let headers_start = summary_start.checked_sub(records.checked_mul(size_of::<Header>())? as u64)?;
        let mut headers = vec![Header::default(); records];
        file.read_exact_at(bytemuck::cast_slice_mut(&mut headers), headers_start).ok()?;
        Some(Self { file, headers, summary })
    }
}

pub struct StoreWriter {
    file: BufWriter<File>,
    hasher: blake3::Hasher,
    headers: Vec<Header>,
}

impl StoreWriter {
    pub fn new(file: File) -> Self {
        Self { file: BufWriter::with_capacity(1 << 16, file), hasher: blake3::Hasher::new(), headers: Vec::new() }
    }

    pub fn push(&mut self, outcome: &Outcome) -> io::Result<()> {
        let (record, truncated) = (self.headers.last().map_or(0, |last| last.record + 1), outcome.lost_tokens > 0);
        for examples in outcome.kept.chunks(if outcome.is_split { 1 } else { usize::MAX }) {
            let (content, field_bytes) = (content(examples), outcome.fields.len() as u32);
            let shared = examples.first().map_or(0, shared_tokens) as u32;
            for (response, (sequence, score)) in examples.iter().flat_map(|example| (0..).zip(example)) {
                let (len, trained, truncated) =
                    (sequence.ids.len() as u32, sequence.trained() as u32, truncated.into());
                self.headers.push(Header {
                    content,
                    len,
                    trained,
                    record,
                    truncated,
                    response,
                    score: *score,
                    shared,
                    field_bytes,
                });
                self.write(bytemuck::cast_slice(&sequence.ids))?;
                self.write(bytemuck::cast_slice(&sequence.labels))?;
                self.write(&outcome.fields)?;
            }
        }
        Ok(())
    }

    /// The file is not synced: its hash tells if a crash left it incomplete.
    pub fn finish(mut self, mut summary: Summary) -> io::Result<Store> {
        summary.content = files::fingerprint(self.hasher.finalize());
        let headers = std::mem::take(&mut self.headers);
        let json = serde_json::to_vec(&summary)?;
        for part in [bytemuck::cast_slice(&headers), json.as_slice(), &(json.len() as u64).to_le_bytes()] {
            self.write(part)?;
        }
        self.file.write_all(self.hasher.finalize().as_bytes())?;
        Ok(Store { file: self.file.into_inner()?, headers, summary })
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hasher.update(bytes);
        self.file.write_all(bytes)
    }
}

/// The same for the same tokens, whatever their labels and the order of the responses.
fn content(examples: &[Example]) -> u64 {
    let hash =
        |ids: &[u32]| bytemuck::pod_read_unaligned::<u64>(&blake3::hash(bytemuck::cast_slice(ids)).as_bytes()[..8]);
    examples.iter().flatten().fold(0, |sum, (sequence, _)| sum.wrapping_add(hash(&sequence.ids)))
}
