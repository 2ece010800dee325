//! One rank's run, from loading to export. Every choice here comes out the same on all ranks.
//!
//! Where a result is nested, the outer error ends the job. All ranks meet the inner one alike, and can go on from it.

mod saving;
mod weights;

use std::sync::atomic::Ordering;
use std::time::Instant;

use ftc_ir::{Diagnostic, Result, Scalars};

use super::job::Job;
use super::loss_scale::LossScale;
use super::objective::Records;
use super::order::MicroBatches;
use super::passes::Passes;
use super::profile::Profile;
use super::timer::SaveTimer;
use super::{Outcome, finite, grpo, schedule};
use crate::batch::Batch;
use crate::checkpoint::Evaluations;
use crate::device::Executor;
use crate::event::{Evaluation, Event, Observer, Step};
use crate::generate;
use crate::metrics::{Line, Measures, Metrics};

pub struct Trainer<'p> {
    job: &'p Job<'p>,
    executor: Executor<'p>,
    observer: Observer<'p>,
    batch: Batch,
    loss_scale: LossScale,
    profile: Profile,
    /// On the first rank, once all is loaded.
    metrics: Option<Metrics>,
    /// The step of the last checkpoint.
    saved: Option<usize>,
    timer: SaveTimer,
    /// Whether the checkpoints in the output folder are still those of the run that this one replaces.
    overwrites: bool,
    evaluations: Evaluations,
}

impl<'p> Trainer<'p> {
    pub fn new(job: &'p Job<'p>, executor: Executor<'p>, observer: Observer<'p>) -> Self {
        Self {
            job,
            executor,
            observer,
            batch: Batch::new(job.plan),
            loss_scale: LossScale::new(job.plan.model.precision),
            profile: Profile::default(),
            metrics: None,
            saved: None,
            timer: SaveTimer::new(job.options.save_period, Instant::now()),
            overwrites: job.options.overwrite,
            evaluations: Evaluations::default(),
        }
    }

    pub fn run(mut self) -> Result<Outcome> {
        let (job, steps) = (self.job, self.job.steps());
        let data = job.data.as_ref().ok_or_else(|| Diagnostic::bug("a run has no data set"))?;
        let (mut done, reference) = self.start()?;
        let (train, (of_train, of_eval)) = (data.train(), reference.sides(job.plan, data));
        let records = |split, reference| Records { split, reference, sampler: job.sampler.as_ref() };
        let eval = data.eval().map(|split| records(split, of_eval));
        if let Some(eval) = eval.filter(|_| self.saved.is_none() && job.plan.training.evaluate_at_start) {
            self.evaluate(0, eval, true)??;
        }

        let mut stopping = match self.evaluations.pending {
            true => self.after_step(done, eval)?,
            false => self.must_stop(done)?,
        };
        let mut tied = 0;
        while done < steps && !stopping && !self.is_out_of_patience() {
            done += 1;
            let batches = MicroBatches::step(&job.plan.training, job.plan.target.ranks, train.sequences(), done);
            let due = |cadence| done == steps || schedule::is_due(cadence, done, job.steps_per_epoch());
            self.evaluations.pending = due(job.plan.training.evaluate) && eval.is_some();
            let weighted = records(train, of_train).weigh(&batches, done, &mut self.executor, &mut self.batch)?;
            tied = if weighted.as_ref().is_some_and(|weighted| weighted.is_tied) { tied + 1 } else { 0 };
            self.warn((tied == steps.min(grpo::TIED_STEPS)).then(|| grpo::all_tied(tied)));
            let passes = match &weighted {
                Some(weighted) => Passes::weighted(weighted, job.plan, done),
                None => Passes::new(train, batches, done, of_train),
            };
            if passes.trains_nothing() {
                (self.observer)(Event::Note(format!("skipping step {done}, whose records have no trained token")));
            } else {
                self.step(done, passes, self.evaluations.pending || due(job.plan.output.save))??;
            }
            stopping = self.after_step(done, eval)?;
        }
        self.report_profile();
        if self.evaluations.pending || done < steps && !self.is_out_of_patience() {
            return Ok(Outcome::Stopped { step: done });
        }
        self.finish(done)
    }

    /// Evaluates and saves as step `done` calls for. Gives whether the run is to stop.
    fn after_step(&mut self, done: usize, eval: Option<Records>) -> Result<bool> {
        let (job, is_last) = (self.job, done == self.job.steps());
        // The last evaluation may be long, and all of the run is at stake.
        if is_last {
            self.try_to_save(done)?;
        }
        let is_saved = self.saved == Some(done);
        // Where that has failed, only the export can keep the weights, so no signal may come in its way.
        if let Some(eval) = eval.filter(|_| self.evaluations.pending)
            && let Some(evaluation) = self.evaluate(done, eval, is_saved || !is_last)??
        {
            self.evaluations.record(done, evaluation.loss);
            if is_saved {
                self.amend(done)?;
            }
        }
        let stopping = self.must_stop(done)?;
        if is_last {
            return Ok(stopping);
        }
        let is_best = self.evaluations.best_step() == Some(done);
        if self.is_out_of_patience() {
            self.try_to_save(done)?;
        } else if stopping || is_best || schedule::is_due(job.plan.output.save, done, job.steps_per_epoch()) {
            self.save(done)??;
        } else if self.is_save_due()? {
            self.try_to_save(done)?;
        }
        Ok(stopping)
    }

    fn is_out_of_patience(&self) -> bool {
        self.job.plan.training.patience.is_some_and(|patience| self.evaluations.misses >= patience)
    }

    /// A profile that cannot be written is no reason to give up the result.
    pub fn report_profile(&self) {
        if self.job.options.profile && self.is_first() {
            (self.observer)(
                self.profile
                    .write(&self.job.folder.path, |warning| self.warn([warning]))
                    .map_or_else(Event::Warning, Event::Note),
            );
        }
    }

    fn is_first(&self) -> bool {
        self.executor.collectives().rank() == 0
    }

    fn on_any_rank(&self, mine: bool) -> Result<bool> {
        self.executor.on_any_rank(mine)
    }

    fn must_stop(&self, done: usize) -> Result<bool> {
        self.on_any_rank(self.job.options.stops_after(done))
    }

    fn warn(&self, warnings: impl IntoIterator<Item = Diagnostic>) {
        warnings.into_iter().for_each(|warning| (self.observer)(Event::Warning(warning)));
    }

    fn log(&mut self, line: Line, event: Event) {
        let warning = self.metrics.as_mut().and_then(|metrics| metrics.append(line));
        self.warn(warning);
        (self.observer)(event);
    }

    /// A step that is not finite leaves no trace. If training `pauses` after it, its time includes all of its update.
    pub fn step(&mut self, step: usize, mut passes: Passes, pauses: bool) -> Result<Result<Step>> {
        // Loading, evaluating and replying are no part of a step.
        self.executor.spans()?;
        let began = passes.weighted.map_or_else(Instant::now, |weighted| weighted.began);
        let (plan, first_scale) = (self.job.plan, self.loss_scale);
        let ((loss, measures), grad_norm) = loop {
            passes.loss_scale = self.loss_scale.factor;
            let figures @ ((loss, _), grad_norm) = passes.differentiate(&mut self.executor, &mut self.batch)?;
            // No scale mends a forward pass that overflows.
            if grad_norm.is_finite() || !loss.is_finite() || !self.loss_scale.halve() {
                break figures;
            }
            self.prepare()?;
        };
        self.loss_scale.after(step);
        if !(loss.is_finite() && grad_norm.is_finite()) {
            let blame = finite::blame_step(&mut self.executor, &mut self.batch, &passes)?;
            let figures = format!("loss {loss:.4}, gradient norm {grad_norm:.4}");
            self.loss_scale = first_scale;
            self.prepare()?;
            return Ok(Err(
                self.diverged(&format!("step {step} is not finite ({figures}) and was not applied: {blame}"))
            ));
        }
        let lr = schedule::learning_rate(&plan.training, step, self.job.steps());
        let gradient_scale = schedule::gradient_scale(plan.training.clip, grad_norm) as f32 / passes.loss_scale;
        let scalars = Scalars { learning_rate: lr as f32, gradient_scale, ..passes.scalars() };
        self.executor.run(|programs| &programs.update, scalars)?;
        if pauses {
            self.executor.catch_up();
        }
        let (tokens, seconds) = (passes.tokens, began.elapsed().as_secs_f64());
        let Measures { reward_margin, ranking_accuracy, reward, .. } = measures;
        let figures = Step { step, loss, grad_norm, lr, tokens, seconds, reward_margin, ranking_accuracy, reward };
        self.log(Line::Step { step, loss, grad_norm, lr, tokens, seconds, measures }, Event::Step(figures));
        if self.job.options.profile {
            self.profile.add_step(self.executor.spans()?, began.elapsed().as_secs_f64());
        }
        Ok(Ok(figures))
    }

    /// `None` if it `can_stop` and was told to.
    pub fn evaluate(&mut self, step: usize, records: Records, can_stop: bool) -> Result<Result<Option<Evaluation>>> {
        let stop = can_stop.then_some(&*self.job.options.stop);
        let Some((figures, measures)) = records.evaluate((step, stop), &mut self.executor, &mut self.batch)? else {
            return Ok(Ok(None));
        };
        if !figures.loss.is_finite() {
            let passes = records.passes(&self.executor, step);
            let blame = finite::blame_evaluation(&mut self.executor, &mut self.batch, &passes)?;
            return Ok(Err(self.diverged(&format!("the evaluation loss after step {step} is not finite: {blame}"))));
        }
        self.evaluations.last = Some((step, figures.loss));
        self.log(Line::Evaluation { step, eval_loss: figures.loss, measures }, Event::Evaluated(figures));
        Ok(Ok(Some(figures)))
    }

    fn diverged(&self, cause: &str) -> Diagnostic {
        let kept = match self.saved {
            Some(step) => format!("the last checkpoint, of step {step}, is kept"),
            None => "no checkpoint has been saved".to_owned(),
        };
        let remedy = "lower the rate, or add a warm-up or clipping; if no step succeeded, check the model's weights";
        Diagnostic::new(format!("{cause}; {kept}"), remedy)
    }

    fn answer_samples(&mut self, trained: bool) -> Result<()> {
        let job = self.job;
        for prompt in &job.plan.output.samples {
            let Some((request, codec)) = job.question(prompt)?.zip(job.codec.as_ref()).filter(|_| self.is_first())
            else {
                generate::assist(&mut self.executor)?;
                continue;
            };
            let reply =
                generate::answer(&mut self.executor, &[request], (codec, &job.options.stop), self.observer)?.concat();
            // A reply that was cut off would pass for the model's.
            if !job.options.stop.load(Ordering::Relaxed) {
                (self.observer)(Event::Sample { prompt: prompt.clone(), reply, trained });
            }
        }
        Ok(())
    }
}
