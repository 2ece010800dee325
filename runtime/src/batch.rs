//! The tokens of one pass, on their way to a program's ports.

use ftc_formats::data::{IGNORE, Split};
use ftc_ir::op::Dropout;
use ftc_ir::plan::Port;
use ftc_ir::{Extent, Result, Scalars};

use crate::device::Executor;

/// Its buffers are allocated once, for the longest pass.
pub struct Batch {
    ids: Vec<u32>,
    positions: Vec<u32>,
    dropout_keys: Vec<u32>,
    scored_rows: Vec<u32>,
    targets: Vec<u32>,
    responses: Vec<u32>,
    /// The bits of f32 values.
    scores: Vec<u32>,
    labels: Vec<u32>,
}

impl Batch {
    pub fn new(tokens: usize) -> Self {
        let [ids, positions, dropout_keys, scored_rows, targets, responses, scores, labels] =
            std::array::from_fn(|_| Vec::with_capacity(tokens));
        Self { ids, positions, dropout_keys, scored_rows, targets, responses, scores, labels }
    }

    pub fn clear(&mut self) {
        let Self { ids, positions, dropout_keys, scored_rows, targets, responses, scores, labels } = self;
        [ids, positions, dropout_keys, scored_rows, targets, responses, scores, labels]
            .into_iter()
            .for_each(Vec::clear);
    }

    /// Replaces the contents with the records of `sequences`, end to end, with the dropout of `seed` and `step`.
    /// A record's entry in `scores`, if there is one, replaces its own score.
    pub fn read(
        &mut self,
        split: &Split,
        sequences: impl Iterator<Item = usize>,
        (seed, step): (u64, usize),
        scores: &[f32],
    ) -> Result<()> {
        self.clear();
        for &record in sequences.flat_map(|sequence| split.records(sequence)) {
            let (start, len) = (self.ids.len(), split.len(record));
            self.ids.resize(start + len, 0);
            self.labels.resize(len, IGNORE);
            split.read(record, &mut self.ids[start..], &mut self.labels)?;
            let positions = 0..len as u32;
            self.positions.extend(positions.clone());
            self.dropout_keys.extend(positions.map(|position| Dropout::token_key(seed, step as u64, record, position)));
            // A label is predicted from the token before it.
            for (row, label) in (start as u32..).zip(self.labels.iter().skip(1)).filter(|(_, label)| **label != IGNORE)
            {
                self.scored_rows.push(row);
                self.targets.push(*label);
            }
            let (response, score) = split.response(record);
            self.responses.resize(self.targets.len(), response);
            self.scores.resize(self.targets.len(), scores.get(record as usize).unwrap_or(&score).to_bits());
        }
        Ok(())
    }

    /// Replaces the contents with a record's tokens from position `first` on. The last is scored if it `ends` it.
    pub fn continuation(&mut self, ids: &[u32], first: usize, ends: bool) {
        self.clear();
        self.ids.extend(ids);
        self.positions.extend((first as u32..).take(ids.len()));
        self.dropout_keys.resize(ids.len(), 0);
        self.scored_rows.extend((ids.len() as u32).checked_sub(1).filter(|_| ends));
        self.targets.resize(self.scored_rows.len(), 0);
    }

    /// The response number and the score of each scored row.
    pub fn ranks(&self) -> (&[u32], &[f32]) {
        (&self.responses, bytemuck::cast_slice(&self.scores))
    }

    /// Fills the ports, and gives the scalars of a pass over them.
    pub fn feed(&self, executor: &mut Executor) -> Result<Scalars> {
        executor.feed(Port::Ids, &self.ids)?;
        executor.feed(Port::Positions, &self.positions)?;
        executor.feed(Port::DropoutKeys, &self.dropout_keys)?;
        executor.feed(Port::ScoredRows, &self.scored_rows)?;
        executor.feed(Port::Targets, &self.targets)?;
        if executor.plan().training.ranking.is_some() {
            executor.feed(Port::Responses, &self.responses)?;
            executor.feed(Port::Scores, &self.scores)?;
        }
        Ok(Scalars { extent: Extent { tokens: self.ids.len(), scored: self.targets.len() }, ..Scalars::default() })
    }
}
