//! The tokens of one pass, on their way to a program's ports.

use ftc_formats::data::{IGNORE, Split};
use ftc_ir::job::Objective;
use ftc_ir::op::Dropout;
use ftc_ir::plan::Port;
use ftc_ir::{Extent, Plan, Result, Scalars};

use crate::device::Executor;
use crate::prefixes::{Placement, Prefixes};

/// Its lists of tokens are allocated once, for the longest pass.
pub struct Batch {
    shares_prompts: bool,
    /// For an SFT plan that shares prompts, in which any records may have one in common.
    prefixes: Option<Prefixes>,
    placements: Vec<Placement>,
    ids: Vec<u32>,
    positions: Vec<u32>,
    gaps: Vec<[u32; 2]>,
    dropout_keys: Vec<u32>,
    /// Each scored row with its target, and the same as two lists.
    scored: Vec<[u32; 2]>,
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
        let ([gaps, scored], shares_prompts) = ([(); 2].map(|()| Vec::with_capacity(tokens)), plan.shares_prompts());
        Self {
            shares_prompts,
            prefixes: (shares_prompts && plan.training.objective == Objective::Sft).then(|| Prefixes::new(tokens)),
            placements: Vec::new(),
            ids,
            positions,
            gaps,
            dropout_keys,
            scored,
            scored_rows,
            targets,
            responses,
            scores,
            record,
        }
    }

    /// Replaces the contents with the records of `sequences`, end to end, with the dropout of `seed` and `step`.
    /// A record's entry in `scores`, if there is one, replaces its own score. Only under SFT may their order change.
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
        [&mut self.gaps, &mut self.scored].into_iter().for_each(Vec::clear);
        self.place(split, sequences.flat_map(|sequence| split.records(sequence)).copied())?;
        let mut prompt = 0..0;
        for &Placement { record, shared, is_first } in &self.placements {
            let (start, len, (response, score)) = (self.ids.len() as u32, split.len(record), split.response(record));
            self.record.iter_mut().for_each(|values| values.resize(len, 0));
            let [ids, labels] = &mut self.record;
            split.read(record, ids, labels)?;
            let skipped = if is_first { 0 } else { shared };
            prompt = if is_first { start..start + shared as u32 } else { prompt };
            self.ids.extend(&ids[skipped..]);
            self.gaps.resize(self.ids.len(), [prompt.end, start.max(prompt.end)]);
            let positions = skipped as u32..len as u32;
            self.positions.extend(positions.clone());
            self.dropout_keys.extend(positions.map(|position| Dropout::token_key(seed, step as u64, record, position)));
            // A label is predicted from the token before it.
            let labelled = prompt.clone().take(skipped).chain(start..).zip(labels.iter().skip(1));
            self.scored.extend(labelled.filter(|(_, label)| **label != IGNORE).map(|(row, label)| [row, *label]));
            self.responses.resize(self.scored.len(), response);
            self.scores.resize(self.scored.len(), scores.get(record as usize).unwrap_or(&score).to_bits());
        }
        // Under SFT a shared row is scored for each of its records. Other objectives' rows are in order already.
        self.scored.sort_unstable();
        self.scored_rows.extend(self.scored.iter().map(|[row, _]| row));
        self.targets.extend(self.scored.iter().map(|[_, target]| target));
        Ok(())
    }

    fn place(&mut self, split: &Split, records: impl Iterator<Item = u32>) -> Result<()> {
        self.placements.clear();
        match &mut self.prefixes {
            Some(prefixes) => self.placements.extend(prefixes.place(split, records)?),
            None => self.placements.extend(records.map(|record| Placement {
                record,
                shared: if self.shares_prompts { split.shared(record) } else { 0 },
                is_first: split.response(record).0 == 0,
            })),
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
