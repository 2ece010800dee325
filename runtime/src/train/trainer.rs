//! One rank's run, from loading to export. Every choice here comes out the same on all ranks.
//!
//! Where a result is nested, the outer error ends the job. All ranks meet the inner one alike, and can go on from it.

mod weights;

use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::Instant;

use ftc_formats::data::Split;
use ftc_ir::{Diagnostic, Result, Scalars};

use super::job::Job;
use super::loss_scale::LossScale;
use super::order::Deal;
use super::passes::Passes;
use super::profile::Profile;
use super::{Outcome, finite, schedule};
use crate::batch::Batch;
use crate::device::Executor;
use crate::event::{Evaluation, Event, Observer, Step};
use crate::metrics::{Line, Metrics, Preference};
use crate::{export, generate};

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
}

impl<'p> Trainer<'p> {
    pub fn new(job: &'p Job<'p>, executor: Executor<'p>, observer: Observer<'p>) -> Self {
        let programs = &job.plan.programs;
        let batch = Batch::new(programs.train.capacity.tokens.max(programs.score.capacity.tokens));
        Self {
            job,
            executor,
            observer,
            batch,
            loss_scale: LossScale::new(job.plan.model.precision),
            profile: Profile::default(),
            metrics: None,
            saved: None,
        }
    }

    pub fn run(mut self) -> Result<Outcome> {
        let (job, steps) = (self.job, self.job.steps());
        let data = job.data.as_ref().ok_or_else(|| Diagnostic::bug("a run has no data set"))?;
        let (mut done, reference) = self.start()?;
        let (train, (of_train, of_eval)) = (data.train(), reference.sides(data));
        let evaluate = |trainer: &mut Self, step| {
            data.eval().map_or(Ok(()), |split| trainer.evaluate(step, split, of_eval)?.map(drop))
        };
        if self.saved.is_none() && job.plan.training.evaluate_at_start {
            evaluate(&mut self, 0)?;
        }

        let mut stopping = self.must_stop(done)?;
        while done < steps && !stopping {
            done += 1;
            let deal = Deal::step(&job.plan.training, job.plan.target.ranks, train.sequences(), done);
            let due = |cadence| done == steps || schedule::is_due(cadence, done, job.steps_per_epoch());
            let pauses = due(job.plan.training.evaluate) && data.eval().is_some() || due(job.plan.output.save);
            self.step(done, Passes::new(train, deal, done, of_train), pauses)??;
            // Evaluation comes first, so that a checkpoint stands for all of its step's lines.
            if due(job.plan.training.evaluate) {
                evaluate(&mut self, done)?;
            }
            stopping = self.must_stop(done)?;
            if stopping || due(job.plan.output.save) {
                self.save(done)??;
            }
        }
        self.report_profile();
        if done < steps {
            return Ok(Outcome::Stopped { step: done });
        }
        Ok(Outcome::Finished { export: self.export()?, steps })
    }

    pub fn export(&mut self) -> Result<PathBuf> {
        let job = self.job;
        export::export(&self.executor, &job.model, &job.sources, job.root)?;
        self.answer_samples(true)?;
        Ok(job.folder.export.clone())
    }

    /// A profile that cannot be written is no reason to give up the result.
    pub fn report_profile(&self) {
        if self.job.options.profile && self.is_first() {
            (self.observer)(self.profile.write(&self.job.folder.path).map_or_else(Event::Warning, Event::Note));
        }
    }

    fn is_first(&self) -> bool {
        self.executor.collectives().rank() == 0
    }

    fn must_stop(&self, done: usize) -> Result<bool> {
        let mine = self.job.options.stops_after(done);
        Ok(self.executor.collectives().exchange(&[mine.into()])?.iter().any(|theirs| theirs == &[1]))
    }

    fn log(&mut self, line: Line, event: Event) -> Result<()> {
        self.metrics.as_mut().map_or(Ok(()), |metrics| metrics.append(line))?;
        (self.observer)(event);
        Ok(())
    }

    /// A step that is not finite leaves no trace. If training `pauses` after it, its time includes all of its update.
    pub fn step(&mut self, step: usize, mut passes: Passes, pauses: bool) -> Result<Result<Step>> {
        // Loading, evaluating and replying are no part of a step.
        self.executor.spans()?;
        let (began, plan, first_scale) = (Instant::now(), self.job.plan, self.loss_scale);
        let ((loss, preference), grad_norm) = loop {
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
        let (reward_margin, ranking_accuracy) = figures_of(preference);
        let figures = Step { step, loss, grad_norm, lr, tokens, seconds, reward_margin, ranking_accuracy };
        self.log(Line::Step { step, loss, grad_norm, lr, tokens, seconds, preference }, Event::Step(figures))?;
        if self.job.options.profile {
            self.profile.add_step(self.executor.spans()?, began.elapsed().as_secs_f64());
        }
        Ok(Ok(figures))
    }

    pub fn evaluate(&mut self, step: usize, split: &Split, reference: &[f32]) -> Result<Result<Evaluation>> {
        let plan = self.job.plan;
        let deal = Deal::whole(&plan.training, plan.target.ranks, split.sequences());
        let passes = Passes::new(split, deal, step, reference);
        let (figures @ Evaluation { loss: eval_loss, .. }, preference) =
            passes.score(&mut self.executor, &mut self.batch)?;
        if !eval_loss.is_finite() {
            let blame = finite::blame_evaluation(&mut self.executor, &mut self.batch, &passes)?;
            return Ok(Err(self.diverged(&format!("the evaluation loss after step {step} is not finite: {blame}"))));
        }
        self.log(Line::Evaluation { step, eval_loss, preference }, Event::Evaluated(figures))?;
        Ok(Ok(figures))
    }

    pub fn save(&mut self, step: usize) -> Result<Result<()>> {
        if self.saved == Some(step) {
            return Ok(Ok(()));
        }
        if let Some(name) = finite::spoiled_parameter(&self.executor)? {
            return Ok(Err(self.diverged(&format!("`{name}` is not finite after step {step}, which was not saved"))));
        }
        self.metrics.as_ref().map_or(Ok(()), Metrics::sync)?;
        let Job { plan, identity, folder, .. } = self.job;
        let saved = folder.checkpoints.save(
            plan,
            identity,
            (step, self.loss_scale.factor),
            &self.executor,
            self.executor.collectives(),
        );
        self.executor.collectives().check()?;
        if saved.is_ok() {
            self.saved = Some(step);
            (self.observer)(Event::Saved { step });
        }
        Ok(saved)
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
            let Some(question) = job.question(prompt)?.filter(|_| self.is_first()) else {
                generate::assist(&mut self.executor)?;
                continue;
            };
            let reply = question.answer(&mut self.executor, &job.options.stop, self.observer)?;
            // A reply that was cut off would pass for the model's.
            if !job.options.stop.load(Ordering::Relaxed) {
                (self.observer)(Event::Sample { prompt: prompt.clone(), reply, trained });
            }
        }
        Ok(())
    }
}

fn figures_of(preference: Option<Preference>) -> (Option<f64>, Option<f64>) {
    preference.map(|preference| (preference.reward_margin, preference.ranking_accuracy)).unzip()
}
