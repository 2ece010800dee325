//! Writes many replies at once with the `decode` program. A pass takes the next token of every reply that is under way,
//! and fills up with the prompts of those that have just been let in.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::cast_slice;
use ftc_ir::op::Sample;
use ftc_ir::plan::Port;
use ftc_ir::{Diagnostic, Extent, Plan, Result, Scalars};

use crate::device::Executor;
use crate::random::Random;

/// A prompt that fits the plan, and how to reply to it.
#[derive(Clone, Debug)]
pub struct Request {
    pub(crate) prompt: Vec<u32>,
    pub(crate) replies: usize,
    /// With a reply's number and a token's position, it gives the draw for that token.
    pub(crate) random: Random,
    pub(crate) max_tokens: usize,
    pub(crate) temperature: f32,
    pub(crate) top_p: f32,
}

/// Why a reply has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Its last token is one that ends a reply.
    Stop,
    /// It has its `max_tokens`.
    Length,
    /// The plan has room for no more.
    Room,
    /// The program was told to stop.
    Interrupted,
}

/// A reply as it stands after one of its tokens.
pub struct Progress<'a> {
    /// The place of its request in the list.
    pub request: usize,
    /// Which of that request's replies it is.
    pub number: usize,
    /// All so far.
    pub tokens: &'a [u32],
    /// `None` if more will come.
    pub ending: Option<Ending>,
}

struct Sequence {
    request: usize,
    number: usize,
    /// The prompt, and the reply so far.
    ids: Vec<u32>,
    /// How many of those the caches stand for.
    read: usize,
    slot: u32,
    /// The row of attention's caches that has position 0.
    start: usize,
    gap: Range<usize>,
    ending: Option<Ending>,
}

/// The sequences that are under way, and the places in the caches that they hold.
struct Caches<'a> {
    requests: &'a [Request],
    /// In the order in which they were let in.
    sequences: Vec<Sequence>,
    /// The next request, and its next reply.
    next: (usize, usize),
    slots: usize,
    rows: usize,
    room: usize,
    shares_prompts: bool,
    /// Where each run of rows that is in use starts and ends.
    taken: BTreeMap<usize, usize>,
}

impl<'a> Caches<'a> {
    fn new(plan: &Plan, requests: &'a [Request]) -> Self {
        Self {
            requests,
            sequences: Vec::new(),
            next: (0, 0),
            slots: plan.programs.decode.capacity.scored.min(plan.cache_places(false).unwrap_or(usize::MAX)),
            rows: plan.cache_places(true).unwrap_or(u32::MAX as usize),
            room: plan.reply_room(),
            shares_prompts: plan.shares_prompts(),
            taken: BTreeMap::new(),
        }
    }

    /// Lets in the next replies, for as long as there are places for them. Those that share a prompt come together.
    fn admit(&mut self) {
        while let (index, first) = self.next
            && let Some(request) = self.requests.get(index)
        {
            let count = if self.shares_prompts { request.replies } else { 1 };
            // The prompt's last token gives the logits, so each reply reads it. A reply's last token is never read.
            let shared = if count > 1 { request.prompt.len() - 1 } else { 0 };
            let own = (request.prompt.len().saturating_add(request.max_tokens.max(1)) - 1).min(self.room) - shared;
            let Some(start) =
                self.free_rows(shared + count * own).filter(|_| self.sequences.len() + count <= self.slots)
            else {
                return;
            };
            self.taken.insert(start, start + shared + count * own);
            for turn in 0..count {
                let is_free = |slot: &u32| self.sequences.iter().all(|other| other.slot != *slot);
                self.sequences.push(Sequence {
                    request: index,
                    number: first + turn,
                    ids: request.prompt.clone(),
                    read: if turn == 0 { 0 } else { shared },
                    slot: (0..).find(is_free).expect("fewer are taken than there are"),
                    start,
                    gap: start + shared..start + shared + turn * own,
                    ending: None,
                });
            }
            self.next = if first + count < request.replies { (index, first + count) } else { (index + 1, 0) };
        }
    }

    fn free_rows(&self, len: usize) -> Option<usize> {
        let starts = [0].into_iter().chain(self.taken.values().copied());
        let ends = self.taken.keys().copied().chain([self.rows]);
        starts.zip(ends).find(|(start, end)| start + len <= *end).map(|(start, _)| start)
    }

    fn release_ended(&mut self) {
        self.sequences.retain(|sequence| sequence.ending.is_none());
        self.taken.retain(|start, _| self.sequences.iter().any(|sequence| sequence.start == *start));
    }

    /// Earlier sequences go first, so a shared prompt is in the caches by the time that a later reply attends to it.
    fn next_pass(&mut self, most_tokens: usize) -> Pass {
        let mut pass = Pass::default();
        for (index, sequence) in self.sequences.iter_mut().enumerate() {
            let end = sequence.ids.len().min(sequence.read + most_tokens - pass.ids.len());
            let Sequence { read, slot, start, ref gap, .. } = *sequence;
            pass.ids.extend(&sequence.ids[read..end]);
            pass.positions.extend(read as u32..end as u32);
            pass.rows.extend((read..end).map(|position| (start + gap.len() + position) as u32));
            pass.slots.resize(pass.ids.len(), slot);
            pass.gaps.resize(pass.ids.len(), [gap.start as u32, gap.end as u32]);
            sequence.read = end;
            if end == sequence.ids.len() {
                let Request { random, temperature, top_p, .. } = self.requests[sequence.request];
                pass.draws.push([random.fork(sequence.number as u64).unit(end as u64), temperature, top_p]);
                pass.scored_rows.push(pass.ids.len() as u32 - 1);
                pass.scored_sequences.push(index);
            }
        }
        pass
    }
}

#[derive(Default)]
struct Pass {
    ids: Vec<u32>,
    positions: Vec<u32>,
    rows: Vec<u32>,
    slots: Vec<u32>,
    gaps: Vec<[u32; 2]>,
    scored_rows: Vec<u32>,
    draws: Vec<[f32; 3]>,
    scored_sequences: Vec<usize>,
}

impl Pass {
    /// Gives each scored row's next token.
    fn run(&self, executor: &mut Executor) -> Result<Vec<u32>> {
        for (port, values) in [
            (Port::Ids, &self.ids[..]),
            (Port::Positions, &self.positions),
            (Port::CacheRows, &self.rows),
            (Port::Slots, &self.slots),
            (Port::Gaps, self.gaps.as_flattened()),
            (Port::ScoredRows, &self.scored_rows),
            (Port::Draws, cast_slice(&self.draws)),
        ] {
            executor.feed(port, values)?;
        }
        let extent = Extent { tokens: self.ids.len(), scored: self.draws.len() };
        let is_one_reply = executor.plan().programs.decode.capacity.scored == 1;
        executor.run(|programs| &programs.decode, Scalars { extent, is_one_reply, ..Scalars::default() })?;
        let mut tokens = vec![0; extent.scored];
        executor.fetch([(Port::Sampled, bytemuck::cast_slice_mut(&mut tokens))])?;
        if tokens.contains(&Sample::NO_TOKEN) {
            return Err(Diagnostic::new(
                "the model's logits are not finite",
                "check its weights, or train with a lower rate",
            ));
        }
        Ok(tokens)
    }
}

/// Replies to this rank's `requests`, and shows `listen` each reply after each of its tokens. All ranks call it together,
/// since one with nothing left to write must still lend its shards.
pub fn decode(
    executor: &mut Executor,
    requests: &[Request],
    (stop_tokens, stop): (&[u32], &AtomicBool),
    listen: &mut dyn FnMut(Progress) -> Result<()>,
) -> Result<()> {
    executor.drop_caches()?;
    let mut caches = Caches::new(executor.plan(), requests);
    let mut report = |Sequence { request, number, ids, ending, .. }: &Sequence| {
        let tokens = &ids[requests[*request].prompt.len()..];
        listen(Progress { request: *request, number: *number, tokens, ending: *ending })
    };
    loop {
        caches.release_ended();
        if stop.load(Ordering::Relaxed) {
            for sequence in caches.sequences.drain(..) {
                report(&Sequence { ending: Some(Ending::Interrupted), ..sequence })?;
            }
            caches.next = (requests.len(), 0);
        }
        caches.admit();
        if caches.sequences.is_empty() && caches.next.0 < requests.len() {
            return Err(Diagnostic::bug("a prompt's replies do not fit the caches"));
        }
        if !executor.on_any_rank(!caches.sequences.is_empty())? {
            return Ok(());
        }
        let pass = caches.next_pass(executor.plan().programs.decode.capacity.tokens);
        for (token, index) in pass.run(executor)?.into_iter().zip(&pass.scored_sequences) {
            let sequence = &mut caches.sequences[*index];
            let Request { prompt, max_tokens, .. } = &requests[sequence.request];
            sequence.ids.extend((*max_tokens > 0).then_some(token));
            sequence.ending = match sequence.ids.len() {
                _ if *max_tokens > 0 && stop_tokens.contains(&token) => Some(Ending::Stop),
                len if len - prompt.len() == *max_tokens => Some(Ending::Length),
                len => (len > caches.room).then_some(Ending::Room),
            };
            report(sequence)?;
        }
    }
}
