//! Tokenized records in one file.
//!
//! In order: each record's ids and then its labels, as `u32`; a [`Header`] for each record; the [`Summary`] as JSON;
//! the summary's length, as `u64`; and a hash of all that.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use super::Example;
use super::tally::Tally;
use crate::bounded::MOST_TEXT_BYTES;
use crate::files;

const TRAILER_BYTES: u64 = 8 + blake3::OUT_LEN as u64;
pub const BYTES_PER_TOKEN: u64 = 2 * size_of::<u32>() as u64;

/// A sequence's tokens, its trained tokens, whether its record was truncated, which of the record's responses it is,
/// and the bits of its score.
pub type Header = [u32; 5];

/// What tokenizing found, so that a cache hit reports the same.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    /// The fingerprint of tokenizer and template, if any record needed them.
    pub codec: Option<String>,
    /// The fingerprint of the ids and labels.
    pub content: String,
    pub train: Tally,
    /// Of the evaluation sources, whose records follow the others.
    pub eval: Tally,
    pub template_tokens: Vec<(u32, String)>,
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

    pub fn push(&mut self, example: &Example, truncated: bool) -> io::Result<()> {
        for (response, (record, score)) in (0..).zip(example) {
            self.headers.push([
                record.ids.len() as u32,
                record.trained() as u32,
                truncated.into(),
                response,
                score.to_bits(),
            ]);
            self.write(bytemuck::cast_slice(&record.ids))?;
            self.write(bytemuck::cast_slice(&record.labels))?;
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
