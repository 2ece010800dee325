//! The tokens of one pass, on their way to a program's ports.

use ftc_formats::data::{IGNORE, Split};
use ftc_ir::job::Objective;
use ftc_ir::op::Dropout;
use ftc_ir::plan::Port;
use ftc_ir::{Extent, Plan, Result, Scalars};

use crate::device::Executor;

/// Its buffers are allocated once, for the longest pass.
pub struct Batch {
    shares_prompts: bool,
    ids: Vec<u32>,
    positions: Vec<u32>,
    gaps: Vec<[u32; 2]>,
    dropout_keys: Vec<u32>,
    scored_rows: Vec<u32>,
    targets: Vec<u32>,
    responses: Vec<u32>,
    /// The bits of f32 values.
    scores: Vec<u32>,
    /// The ids and the labels of the record that is being read.
    record: [Vec<u32>; 2],
}

impl Batch {
    pub fn new(plan: &Plan) -> Self {
        let tokens = plan.programs.train.capacity.tokens.max(plan.programs.score.capacity.tokens);
        let [ids, positions, dropout_keys, scored_rows, targets, responses, scores, record @ ..] =
            [(); 9].map(|()| Vec::with_capacity(tokens));
        let (shares_prompts, gaps) = (plan.shares_prompts(), Vec::with_capacity(tokens));
        Self { shares_prompts, ids, positions, gaps, dropout_keys, scored_rows, targets, responses, scores, record }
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
        let Self { ids, positions, dropout_keys, scored_rows, targets, responses, .. } = self;
        [ids, positions, dropout_keys, scored_rows, targets, responses, &mut self.scores]
            .into_iter()
            .for_each(Vec::clear);
        self.gaps.clear();
        let mut prompt_end = 0;
        for &record in sequences.flat_map(|sequence| split.records(sequence)) {
            let (start, len, (response, score)) = (self.ids.len() as u32, split.len(record), split.response(record));
            self.record.iter_mut().for_each(|values| values.resize(len, 0));
            let [ids, labels] = &mut self.record;
            split.read(record, ids, labels)?;
            let shared = if self.shares_prompts { split.shared(record) } else { 0 };
            let skipped = if response == 0 { 0 } else { shared };
            prompt_end = if response == 0 { start + shared as u32 } else { prompt_end };
            self.ids.extend(&ids[skipped..]);
            self.gaps.resize(self.ids.len(), [prompt_end, start.max(prompt_end)]);
            let positions = skipped as u32..len as u32;
            self.positions.extend(positions.clone());
            self.dropout_keys.extend(positions.map(|position| Dropout::token_key(seed, step as u64, record, position)));
            // A label is predicted from the token before it.
            for (row, label) in (start..).zip(labels.iter().skip(skipped + 1)).filter(|(_, label)| **label != IGNORE) {
                self.scored_rows.push(row);
                self.targets.push(*label);
            }
            self.responses.resize(self.targets.len(), response);
            self.scores.resize(self.targets.len(), scores.get(record as usize).unwrap_or(&score).to_bits());
        }
        Ok(())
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
        if self.shares_prompts {
            executor.feed(Port::Gaps, self.gaps.as_flattened())?;
        }
        if executor.plan().training.objective != Objective::Sft {
            executor.feed(Port::Responses, &self.responses)?;
            executor.feed(Port::Scores, &self.scores)?;
        }
        Ok(Scalars { extent: Extent { tokens: self.ids.len(), scored: self.targets.len() }, ..Scalars::default() })
    }
}
