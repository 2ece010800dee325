//! GRPO: a group of replies to each prompt, and a step towards those that earn more than the others.
//!
//! The loss is that of TRL's `GRPOTrainer` with its defaults. Replies are drawn by the weights that train, just before
//! their step, so no ratio is ever clipped.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use ftc_formats::data::{Encoded, Example, IGNORE, Split};
use ftc_formats::text::TextCodec;
use ftc_ir::job::Grpo;
use ftc_ir::units::plural;
use ftc_ir::{Diagnostic, Plan, Result};
use serde::{Deserialize, Serialize};

use super::order::MicroBatches;
use super::passes::Weighted;
use super::rewards::{Reply, Rewards};
use crate::RunOptions;
use crate::device::Executor;
use crate::event::Evaluation;
use crate::generate::{Ending, Request, decode};
use crate::metrics::Measures;
use crate::random::Random;

/// What is added to the deviation of a group's rewards.
const LEAST_DEVIATION: f64 = 1e-4;

/// After this many steps in a row with no advantage, a run warns.
pub const TIED_STEPS: usize = 10;

pub fn all_tied(steps: usize) -> Diagnostic {
    let cause = format!(
        "for {}, each reply has earned the same as the rest of its group, which teaches nothing",
        plural(steps, "step")
    );
    let remedy = "give a reward that some of the model's replies earn and others do not; `ftc generate` shows them";
    Diagnostic::new(cause, remedy).in_field("objective.rewards")
}

/// The replies to one record, each with the token that ended it, and their rewards' bits.
#[derive(Serialize, Deserialize)]
struct Group(Vec<(Vec<u32>, u64)>);

impl Group {
    fn rewards(&self) -> impl Iterator<Item = f64> {
        self.0.iter().map(|(_, bits)| f64::from_bits(*bits))
    }

    fn tokens(&self) -> usize {
        self.0.iter().map(|(tokens, _)| tokens.len()).sum()
    }

    /// `None` if all earn the same.
    fn advantages(&self) -> Option<Vec<f64>> {
        let (count, first) = (self.0.len() as f64, self.rewards().next()?);
        self.rewards().find(|reward| *reward != first)?;
        let mean = self.rewards().sum::<f64>() / count;
        let deviation = (self.rewards().map(|reward| (reward - mean).powi(2)).sum::<f64>() / (count - 1.0)).sqrt();
        Some(self.rewards().map(|reward| (reward - mean) / (deviation + LEAST_DEVIATION)).collect())
    }
}

fn measures(groups: &[Group]) -> Measures {
    let replies = groups.iter().map(|group| group.0.len()).sum::<usize>() as f64;
    let reward = Some(groups.iter().flat_map(Group::rewards).sum::<f64>() / replies);
    let reply_tokens = Some(groups.iter().map(Group::tokens).sum::<usize>() as f64 / replies);
    Measures { reward, reply_tokens, ..Measures::default() }
}

pub struct Sampler<'a> {
    grpo: &'a Grpo,
    codec: TextCodec,
    rewards: Rewards,
}

impl<'a> Sampler<'a> {
    /// `None` for another objective.
    pub fn of(plan: &'a Plan, options: &RunOptions, codec: impl FnOnce() -> Result<TextCodec>) -> Result<Option<Self>> {
        let Some(grpo) = plan.training.objective.grpo() else {
            let unused = Diagnostic::new("only `Grpo` takes a reward", "leave `RunOptions::reward` unset");
            return if options.reward.is_some() { Err(unused.in_field("objective")) } else { Ok(None) };
        };
        Ok(Some(Self { grpo, rewards: Rewards::new(grpo, options.reward.as_ref())?, codec: codec()? }))
    }

    /// A group for each of the sequences, in their order, on all ranks. Each rank writes and rewards its own share.
    fn sample(
        &self,
        executor: &mut Executor,
        (split, batches): (&Split, &MicroBatches),
        random: Random,
        stop: &AtomicBool,
    ) -> Result<Vec<Group>> {
        let (plan, rank, &Grpo { group, max_tokens, temperature, .. }) =
            (executor.plan(), executor.collectives().rank(), self.grpo);
        let records =
            Vec::from_iter(batches.sequences().skip(rank).step_by(plan.target.ranks).map(|it| split.records(it)[0]));
        let request = |record: &u32| {
            let (prompt, random) = (split.encoded(*record)?.ids, random.fork((*record).into()));
            Ok(Request { prompt, replies: group, random, max_tokens, temperature: temperature as f32, top_p: 1.0 })
        };
        let requests = records.iter().map(request).collect::<Result<Vec<_>>>()?;
        let mut groups = Vec::from_iter(records.iter().map(|_| Group(vec![Default::default(); group])));
        decode(executor, &requests, (self.codec.stop_tokens(), stop), &mut |reply| {
            if let Some(ending @ (Ending::Stop | Ending::Length | Ending::Room)) = reply.ending {
                let (text, record) = (&reply.text(plan, &self.codec)?, &split.fields(records[reply.request])?);
                let reward = self.rewards.of(&Reply {
                    text,
                    tokens: reply.said(),
                    is_finished: ending == Ending::Stop,
                    record,
                })?;
                groups[reply.request].0[reply.number] = (reply.tokens.to_vec(), reward.to_bits());
            }
            Ok(())
        })?;
        let messages = executor.collectives().exchange(&serde_json::to_vec(&groups).map_err(Diagnostic::bug)?)?;
        let shares = messages.iter().map(|message| serde_json::from_slice(message).map(Vec::into_iter));
        let mut shares = shares.collect::<serde_json::Result<Vec<_>>>().map_err(Diagnostic::bug)?;
        Ok((0..).map_while(|place| shares[place % plan.target.ranks].next()).collect())
    }

    /// The replies of step `step`, each with its advantage.
    pub fn step(
        &self,
        executor: &mut Executor,
        split: &Split,
        batches: &MicroBatches,
        step: usize,
    ) -> Result<Weighted> {
        let (began, random) = (Instant::now(), Random::new(executor.plan().training.seed, "group").fork(step as u64));
        let groups = self.sample(executor, (split, batches), random, &AtomicBool::new(false))?;
        let (mut examples, mut tokens) = (Vec::<Example>::new(), 0);
        for (sequence, group) in batches.sequences().zip(&groups) {
            let prompt = split.encoded(split.records(sequence)[0])?.ids;
            tokens += group.0.len() * prompt.len() + group.tokens();
            // With no advantage and no KL term, a group has no gradient.
            let no_advantage = || (self.grpo.beta > 0.0).then(|| vec![0.0; group.0.len()]);
            let behind_prompt = |((reply, _), advantage): (&(Vec<u32>, u64), f64)| {
                let (ids, labels) = ([&prompt[..], reply].concat(), [&vec![IGNORE; prompt.len()][..], reply].concat());
                (Encoded { ids, labels }, advantage as f32)
            };
            examples.extend(
                group
                    .advantages()
                    .or_else(no_advantage)
                    .map(|all| group.0.iter().zip(all).map(behind_prompt).collect()),
            );
        }
        let (split, terms) = (Split::held(&examples, 0, None), groups.iter().map(Group::tokens).sum());
        let is_tied = groups.iter().all(|group| group.advantages().is_none());
        Ok(Weighted { split, terms, tokens, began, loss: None, measures: measures(&groups), is_tied })
    }

    /// Every evaluation has the same draws. `None` if it was stopped.
    pub fn evaluate(
        &self,
        executor: &mut Executor,
        split: &Split,
        step: usize,
        stop: Option<&AtomicBool>,
    ) -> Result<Option<(Evaluation, Measures)>> {
        let (Plan { training, target, .. }, never) = (executor.plan(), AtomicBool::new(false));
        let (batches, stop) = (MicroBatches::whole(training, target.ranks, split.sequences()), stop.unwrap_or(&never));
        let groups = self.sample(executor, (split, &batches), Random::new(training.seed, "evaluation"), stop)?;
        if executor.on_any_rank(stop.load(Ordering::Relaxed))? {
            return Ok(None);
        }
        let (measures, tokens) = (measures(&groups), groups.iter().map(Group::tokens).sum());
        let loss = 0.0 - measures.reward.unwrap_or_default();
        Ok(Some((Evaluation::of(step, loss, measures, [groups.len(), tokens]), measures)))
    }
}
