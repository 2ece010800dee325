//! The training or the evaluation records, as sequences.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use ftc_ir::job::{Lengths, SplitFacts};
use ftc_ir::{Diagnostic, Result};

use super::store::Header;
use super::tally::Tally;
use super::{Encoded, Example, IGNORE, packing, shared_tokens};

#[derive(Clone, Copy, Debug)]
pub(super) struct Stored {
    pub offset: u64,
    pub header: Header,
}

#[derive(Debug)]
enum Tokens {
    OnDisk(Arc<(PathBuf, File)>),
    /// Laid out as in a store.
    Held(Vec<u32>),
}

/// Records are numbered from 0 in file order; each part of a split record counts as one here, and so does each response
/// of a ranked record, which together are one sequence. A data set's tokens stay on disk, and threads may read them at once.
#[derive(Debug)]
pub struct Split {
    tokens: Tokens,
    /// The first record's number.
    first: u32,
    stored: Vec<Stored>,
    /// Record numbers, sequence after sequence.
    order: Vec<u32>,
    /// Where each sequence starts in `order`, and where the last ends.
    starts: Vec<u32>,
}

impl Split {
    pub(super) fn new(store: Arc<(PathBuf, File)>, stored: Vec<Stored>, pack_into: Option<usize>) -> Self {
        Self::arrange(Tokens::OnDisk(store), 0, stored, pack_into)
    }

    /// Records that no file holds, numbered from `first`.
    pub fn held(examples: &[Example], first: u32, pack_into: Option<usize>) -> Self {
        let (mut tokens, mut stored) = (Vec::<u32>::new(), Vec::new());
        for example in examples {
            let shared = shared_tokens(example) as u32;
            for (response, &(ref record, score)) in (0..).zip(example) {
                let (len, trained) = (record.ids.len() as u32, record.trained() as u32);
                let header = Header { len, trained, response, score, shared, ..Header::default() };
                stored.push(Stored { offset: size_of_val(&tokens[..]) as u64, header });
                tokens.extend(record.ids.iter().chain(&record.labels));
            }
        }
        Self::arrange(Tokens::Held(tokens), first, stored, pack_into)
    }

    fn arrange(tokens: Tokens, first: u32, stored: Vec<Stored>, pack_into: Option<usize>) -> Self {
        let count = stored.len() as u32;
        let (mut order, starts) = match pack_into {
            Some(capacity) => {
                packing::pack(&stored.iter().map(|record| record.header.len).collect::<Vec<_>>(), capacity)
            }
            None => (
                (0..count).collect(),
                (0..count).filter(|at| stored[*at as usize].header.response == 0).chain([count]).collect(),
            ),
        };
        order.iter_mut().for_each(|record| *record += first);
        Self { tokens, first, stored, order, starts }
    }

    fn entry(&self, record: u32) -> Stored {
        self.stored[(record - self.first) as usize]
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
        self.first as usize + self.stored.len()
    }

    /// Which of a ranked record's responses this is, and its score.
    pub fn response(&self, record: u32) -> (u32, f32) {
        let Header { response, score, .. } = self.entry(record).header;
        (response, score)
    }

    /// A record's tokens.
    pub fn len(&self, record: u32) -> usize {
        self.entry(record).header.len as usize
    }

    /// How many of those all the responses of its ranked record can share.
    pub fn shared(&self, record: u32) -> usize {
        self.entry(record).header.shared as usize
    }

    /// How many of a record's labels are not [`IGNORE`].
    pub fn trained(&self, record: u32) -> usize {
        self.entry(record).header.trained as usize
    }

    /// Fills the first [`Self::len`] entries of `ids` and `labels`, as in [`Encoded`].
    pub fn read(&self, record: u32, ids: &mut [u32], labels: &mut [u32]) -> Result<()> {
        let (len, mut offset) = (self.len(record), self.entry(record).offset);
        for buffer in [ids, labels] {
            let buffer = buffer
                .get_mut(..len)
                .ok_or_else(|| Diagnostic::bug(format!("no room for a record of {len} tokens")))?;
            match &self.tokens {
                Tokens::OnDisk(store) => store
                    .1
                    .read_exact_at(bytemuck::cast_slice_mut(buffer), offset)
                    .map_err(|error| Diagnostic::io("read", &store.0, &error))?,
                Tokens::Held(tokens) => {
                    buffer.copy_from_slice(&tokens[offset as usize / size_of::<u32>()..][..len]);
                }
            }
            offset += size_of_val(buffer) as u64;
        }
        Ok(())
    }

    pub fn encoded(&self, record: u32) -> Result<Encoded> {
        let [mut ids, mut labels] = [0, IGNORE].map(|blank| vec![blank; self.len(record)]);
        self.read(record, &mut ids, &mut labels).map(|()| Encoded { ids, labels })
    }

    /// A prompt's record, as a JSON object.
    pub fn fields(&self, record: u32) -> Result<String> {
        let (Stored { offset, header }, Tokens::OnDisk(store)) = (self.entry(record), &self.tokens) else {
            return Err(Diagnostic::bug("only a data set has prompts"));
        };
        let mut bytes = vec![0; header.field_bytes as usize];
        let start = offset + header.bytes() - bytes.len() as u64;
        store.1.read_exact_at(&mut bytes, start).map_err(|error| Diagnostic::io("read", &store.0, &error))?;
        String::from_utf8(bytes).map_err(Diagnostic::bug)
    }

    pub(super) fn facts(&self, tally: &Tally) -> SplitFacts {
        let tokens_in = |sequence| self.records(sequence).iter().map(|&record| self.len(record)).sum::<usize>();
        let repeated =
            |sequence| self.records(sequence).iter().skip(1).map(|&record| self.shared(record)).sum::<usize>();
        let longest = (0..self.sequences()).map(tokens_in).max().unwrap_or(0);
        let longest_shared = (0..self.sequences()).map(|sequence| tokens_in(sequence) - repeated(sequence)).max();
        let headers = || self.stored.iter().map(|stored| stored.header);
        let records = || self.stored.chunk_by(|left, right| left.header.record == right.header.record);
        SplitFacts {
            records: records().count(),
            sequences: self.sequences(),
            longest,
            longest_shared: longest_shared.filter(|shared| *shared < longest),
            lengths: self.lengths(),
            tokens: headers().map(|record| record.len as usize).sum(),
            repeated_percent: tally.repeats.percent(),
            trained_tokens: headers().map(|record| record.trained as usize).sum(),
            truncated: records().filter(|record| record[0].header.truncated != 0).count(),
            lost_tokens: tally.lost_tokens(),
            dropped: tally.dropped(),
            untrained: records()
                .filter(|record| record.iter().all(|part| part.header.trained == 0 && part.header.field_bytes == 0))
                .count(),
        }
    }

    fn lengths(&self) -> Lengths {
        let mut sorted: Vec<_> = self.stored.iter().map(|record| record.header.len).collect();
        sorted.sort_unstable();
        // The least length that this share of the records is within.
        let within = |percent: usize| {
            sorted.get((sorted.len() * percent).div_ceil(100).saturating_sub(1)).map_or(0, |&len| len as usize)
        };
        Lengths { shortest: within(0), median: within(50), percentile_95: within(95), longest: within(100) }
    }

    /// Feeds `hasher` with which of the store's records each sequence holds.
    pub(super) fn hash_layout(&self, hasher: &mut blake3::Hasher) {
        hasher.update(&(self.starts.len() as u64).to_le_bytes()).update(bytemuck::cast_slice(&self.starts));
        for &record in &self.order {
            let Stored { offset, header: Header { len, score, .. } } = self.entry(record);
            hasher.update(bytemuck::cast_slice(&[offset, len.into(), score.to_bits().into()]));
        }
    }
}
