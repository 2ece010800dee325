//! The training or the evaluation records, as sequences.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use ftc_ir::job::SplitFacts;
use ftc_ir::{Diagnostic, Result};

use super::packing;

#[derive(Clone, Copy, Debug)]
pub(super) struct Stored {
    pub offset: u64,
    pub len: u32,
    pub trained: u32,
    pub truncated: bool,
    /// 0, unless it is a later response of a ranked record.
    pub response: u32,
    pub score: f32,
}

/// Records are numbered from 0 in file order; each response of a ranked record counts as one here, and together they
/// are one sequence. Their tokens stay on disk, and threads may read them at once.
#[derive(Debug)]
pub struct Split {
    store: Arc<(PathBuf, File)>,
    stored: Vec<Stored>,
    /// Record numbers, sequence after sequence.
    order: Vec<u32>,
    /// Where each sequence starts in `order`, and where the last ends.
    starts: Vec<u32>,
}

impl Split {
    pub(super) fn new(store: Arc<(PathBuf, File)>, stored: Vec<Stored>, pack_into: Option<usize>) -> Self {
        let count = stored.len() as u32;
        let (order, starts) = match pack_into {
            Some(capacity) => packing::pack(&stored.iter().map(|record| record.len).collect::<Vec<_>>(), capacity),
            None => (
                (0..count).collect(),
                (0..count).filter(|at| stored[*at as usize].response == 0).chain([count]).collect(),
            ),
        };
        Self { store, stored, order, starts }
    }

    pub fn sequences(&self) -> usize {
        self.starts.len() - 1
    }

    /// The numbers of the records in a sequence: one, unless they are packed or ranked.
    pub fn records(&self, sequence: usize) -> &[u32] {
        &self.order[self.starts[sequence] as usize..self.starts[sequence + 1] as usize]
    }

    /// One more than the last record's number.
    pub fn stored(&self) -> usize {
        self.stored.len()
    }

    /// Which of a ranked record's responses this is, and its score.
    pub fn response(&self, record: u32) -> (u32, f32) {
        let Stored { response, score, .. } = self.stored[record as usize];
        (response, score)
    }

    /// A record's tokens.
    pub fn len(&self, record: u32) -> usize {
        self.stored[record as usize].len as usize
    }

    /// How many of a record's labels are not [`IGNORE`](super::IGNORE).
    pub fn trained(&self, record: u32) -> usize {
        self.stored[record as usize].trained as usize
    }

    /// Fills the first [`Self::len`] entries of `ids` and `labels`, as in [`Encoded`](super::Encoded).
    pub fn read(&self, record: u32, ids: &mut [u32], labels: &mut [u32]) -> Result<()> {
        let (path, file) = &*self.store;
        let (len, mut offset) = (self.len(record), self.stored[record as usize].offset);
        for buffer in [ids, labels] {
            let buffer = buffer
                .get_mut(..len)
                .ok_or_else(|| Diagnostic::bug(format!("no room for a record of {len} tokens")))?;
            file.read_exact_at(bytemuck::cast_slice_mut(buffer), offset)
                .map_err(|error| Diagnostic::io("read", path, &error))?;
            offset += size_of_val(buffer) as u64;
        }
        Ok(())
    }

    pub(super) fn facts(&self, dropped: usize) -> SplitFacts {
        let tokens_in = |sequence| self.records(sequence).iter().map(|&record| self.len(record)).sum();
        let records = || self.stored.iter().filter(|record| record.response == 0);
        SplitFacts {
            records: records().count(),
            sequences: self.sequences(),
            longest: (0..self.sequences()).map(tokens_in).max().unwrap_or(0),
            tokens: self.stored.iter().map(|record| record.len as usize).sum(),
            trained_tokens: self.stored.iter().map(|record| record.trained as usize).sum(),
            truncated: records().filter(|record| record.truncated).count(),
            dropped,
            untrained: self.stored.iter().filter(|record| record.trained == 0).count(),
        }
    }

    /// Feeds `hasher` with which of the store's records each sequence holds.
    pub(super) fn hash_layout(&self, hasher: &mut blake3::Hasher) {
        hasher.update(&(self.starts.len() as u64).to_le_bytes()).update(bytemuck::cast_slice(&self.starts));
        for &record in &self.order {
            let Stored { offset, len, score, .. } = self.stored[record as usize];
            hasher.update(bytemuck::cast_slice(&[offset, len.into(), score.to_bits().into()]));
        }
    }
}
