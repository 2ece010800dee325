//! Training step by step, on a program's own batches.

mod example;
mod rank_threads;

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytemuck::cast_slice;
use ftc_formats::data::{Encoded, Split};
use ftc_ir::job::{Cadence, Responses};
use ftc_ir::units::plural;
use ftc_ir::{Diagnostic, Plan, Result, Verified};

use super::objective::Records;
use super::order::MicroBatches;
use super::passes::Passes;
use super::schedule;
use super::trainer::Trainer;
use crate::{Evaluation, Event, RunOptions, Step};
pub use example::{Example, sequence_room};
use rank_threads::RankThreads;

/// A loaded model that trains on the caller's batches, one step at a time.
///
/// It holds the plan's memory and its output folder until it is dropped. Dropping it does not save.
///
/// A bad batch, a step that is not finite and a checkpoint that cannot be written all leave it as it was. The failure
/// of a rank, or of writing an export, ends it: every later call gives that error, and a new session can
/// resume from the last checkpoint.
pub struct Session<'a> {
    plan: Arc<Verified>,
    options: RunOptions,
    observer: Box<dyn FnMut(Event) + Send + 'a>,
    /// Or why there is none any more.
    rank_threads: Result<RankThreads>,
    done: usize,
    steps: usize,
    /// DPO's reference scores, by the hash of a response with its prompt.
    reference: HashMap<blake3::Hash, f32>,
}

/// Loads the weights on all of the plan's ranks, in this process.
pub fn start<'a>(
    plan: &Verified,
    root: &Path,
    options: &RunOptions,
    observer: Box<dyn FnMut(Event) + Send + 'a>,
) -> Result<Session<'a>> {
    let (steps, plan) = (admit(plan)?, Arc::new(plan.clone()));
    // The program may change its folder while the session lives.
    let root = Path::new(".").join(root);
    let root = std::path::absolute(&root).map_err(|error| Diagnostic::io("find", &root, &error))?;
    let rank_threads = Ok(RankThreads::hire(Arc::clone(&plan), root, options.clone())?);
    let mut session =
        Session { plan, options: options.clone(), observer, rank_threads, done: 0, steps, reference: HashMap::new() };
    session.done = session.order(|trainer| trainer.start())?.0;
    Ok(session)
}

/// Refuses the settings that a session cannot honour, and gives its steps.
fn admit(plan: &Plan) -> Result<usize> {
    let refusal = |field, cause: &str, remedy| Diagnostic::new(cause, remedy).in_field(field);
    if plan.target.nodes > 1 {
        let cause = format!("a session runs on one machine, and the plan is for {}", plan.target.nodes);
        return Err(refusal("target.nodes", &cause, "compile for one node, or use `Plan::train`"));
    }
    if !plan.trains() || matches!(plan.data.recipe.responses, Responses::Labelled | Responses::Sampled { .. }) {
        return Err(refusal("objective", "a session has no examples for `Kto` or `Grpo`", "use `Plan::train`"));
    }
    let evaluates = match plan.training.evaluate {
        Cadence::EverySteps(_) => Some("train.eval_every"),
        Cadence::PerEpoch(_) => Some("train.evals_per_epoch"),
        Cadence::AtEnd => plan.training.evaluate_at_start.then_some("train.eval_at_start"),
    };
    if let Some(field) = evaluates {
        let cause = format!("`{field}` is set, but a session reads no evaluation records");
        return Err(refusal(field, &cause, "remove it, and call `Session::evaluate`"));
    }
    let unknown = "the plan was compiled without data, so the length of an epoch is unknown";
    if plan.data.facts.is_none() && matches!(plan.output.save, Cadence::PerEpoch(_)) {
        return Err(refusal("output.saves_per_epoch", unknown, "set `output.save_every` instead"));
    }
    plan.steps().ok_or_else(|| refusal("train.steps", unknown, "set `train.steps`, which the rate's schedule spans"))
}

fn key(record: &Encoded) -> blake3::Hash {
    blake3::Hasher::new().update(cast_slice(&record.ids)).update(cast_slice(&record.labels)).finalize()
}

impl Session<'_> {
    /// The steps of the whole run, which the learning rate's schedule spans.
    pub const fn steps(&self) -> usize {
        self.steps
    }

    /// The steps taken so far, those of the checkpoint that it resumed from included.
    pub const fn done_steps(&self) -> usize {
        self.done
    }

    /// Takes one optimizer step on `batch`, which is dealt out to the ranks and passes. It may be smaller than the
    /// plan's sequences per step, but not larger. With `data.packing`, its examples are packed first. A step past
    /// the last is an error.
    ///
    /// It gives `None`, and leaves the batch unused, once [`RunOptions::stop`] is set or [`RunOptions::stop_after`] is
    /// reached. All steps are then saved. A step also saves where the spec says so or else every five minutes, and if
    /// it is the last; should that fail, the step stands and the observer gets a warning.
    pub fn step(&mut self, batch: &[Example]) -> Result<Option<Step>> {
        if self.options.stops_after(self.done) {
            return if self.done == 0 { Ok(None) } else { self.save().map(|()| None) };
        }
        if self.done == self.steps {
            let cause = format!("the run is over: it has {}", plural(self.steps, "step"));
            return Err(Diagnostic::new(cause, "export the result, or compile with more").in_field("train.steps"));
        }
        let (plan, step) = (Arc::clone(&self.plan), self.done + 1);
        let (ranks, room) = (plan.target.ranks, plan.training.sequences_per_step(plan.target.ranks));
        let split = self.split(batch, self.first_record())?;
        if split.sequences() > room {
            let cause = format!("the batch comes to {} sequences, and a step takes {room}", split.sequences());
            let remedy = "give fewer, or compile with a higher `train.accumulate` or `train.micro_batch`";
            return Err(Diagnostic::new(cause, remedy));
        }
        let batches = MicroBatches::whole(&plan.training, ranks, split.sequences());
        let (figures, is_time) = self.order(move |trainer| {
            Ok((trainer.step(step, Passes::new(&split, batches.clone(), step, &[]), false)?, trainer.is_save_due()?))
        })?;
        let figures = figures?;
        self.done = step;
        let due = step == self.steps || schedule::is_due(plan.output.save, step, self.steps_per_epoch());
        if (due || is_time || self.options.stops_after(step))
            && let Err(error) = self.save()
        {
            (self.observer)(Event::Warning(error));
        }
        Ok(Some(figures))
    }

    /// The loss on `batch`, which may be of any size. It is logged, and changes nothing else.
    pub fn evaluate(&mut self, batch: &[Example]) -> Result<Evaluation> {
        let (split, done) = (self.split(batch, 0)?, self.done);
        let evaluation = self.order(move |trainer| {
            trainer.evaluate(done, Records { split: &split, reference: &[], sampler: None }, false)
        })??;
        evaluation.ok_or_else(|| Diagnostic::bug("an evaluation was interrupted unasked"))
    }

    /// For `Dpo`: scores the responses of any number of examples with the model as it started. Each must have been
    /// scored here before a step or an evaluation takes it.
    ///
    /// After the first step, a call with new responses saves a checkpoint and loads the starting weights again. So
    /// give it all examples at once, or many at a time.
    pub fn score_reference(&mut self, batch: &[Example]) -> Result<()> {
        if self.plan.data.recipe.responses != Responses::Pair {
            let error = Diagnostic::new("only `Dpo` has a reference", "leave out the call to `score_reference`");
            return Err(error.in_field("objective"));
        }
        let mut examples = example::encode(batch, &self.plan)?;
        examples.retain(|example| example.iter().any(|(record, _)| !self.reference.contains_key(&key(record))));
        if examples.is_empty() {
            return Ok(());
        }
        let (split, done) = (Split::held(&examples, 0, None), self.done);
        let scores = self.order(move |trainer| trainer.take_reference(done, &split))??;
        self.reference.extend(examples.iter().flatten().map(|(record, _)| key(record)).zip(scores));
        Ok(())
    }

    /// Writes a checkpoint, unless this step has one. [`RunOptions::resume`] goes on from it.
    pub fn save(&mut self) -> Result<()> {
        let done = self.done;
        self.order(move |trainer| trainer.save(done).inspect(|_| trainer.report_profile()))?
    }

    /// Saves, then writes the adapter or model as it is now, in place of an earlier export. Gives its folder.
    /// Training can go on afterwards.
    pub fn export(&mut self) -> Result<PathBuf> {
        self.save()?;
        let done = self.done;
        self.order(move |trainer| trainer.export(done))
    }

    fn order<T: Send + 'static>(
        &mut self,
        work: impl Fn(&mut Trainer) -> Result<T> + Send + Sync + 'static,
    ) -> Result<T> {
        // If the observer panics, the ranks go with the unwinding, and no later call meets this one's messages.
        let unwound = Diagnostic::new("the observer has panicked", "start a new session, and resume");
        let mut rank_threads = std::mem::replace(&mut self.rank_threads, Err(unwound))
            .inspect_err(|end| self.rank_threads = Err(end.clone()))?;
        let result = rank_threads.order(&mut *self.observer, work);
        self.rank_threads = result.as_ref().map(|_| rank_threads).map_err(Clone::clone);
        result
    }

    /// With no data, the whole run is one epoch.
    fn steps_per_epoch(&self) -> usize {
        let Plan { data, training, target, .. } = &**self.plan;
        let per_epoch = data.facts.as_ref().map(|facts| training.steps_per_epoch(target.ranks, facts.train.sequences));
        per_epoch.unwrap_or(self.steps).max(1)
    }

    /// Dropout depends on a record's number. The next step's are those that they would have in a file of full steps.
    fn first_record(&self) -> u32 {
        let Plan { data, training, target, .. } = &**self.plan;
        let per_step = training.sequences_per_step(target.ranks).wrapping_mul(data.recipe.responses.most());
        // Half the range is left for the batch to count on in.
        (self.done % self.steps_per_epoch()).wrapping_mul(per_step) as u32 % (1 << 31)
    }

    fn split(&self, batch: &[Example], first: u32) -> Result<Split> {
        let (recipe, mut examples) = (&self.plan.data.recipe, example::encode(batch, &self.plan)?);
        for (index, example) in examples.iter_mut().enumerate().filter(|_| recipe.responses == Responses::Pair) {
            for (record, score) in example {
                *score = *self.reference.get(&key(record)).ok_or_else(|| {
                    let remedy = "give it to `Session::score_reference` first, in every session that uses it";
                    Diagnostic::new("the example has no reference score", remedy).at(example::place(index))
                })?;
            }
        }
        Ok(Split::held(&examples, first, recipe.packing.then(|| sequence_room(&self.plan))))
    }
}

impl fmt::Debug for Session<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("done_steps", &self.done).field("steps", &self.steps).finish_non_exhaustive()
    }
}
