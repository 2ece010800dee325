//! One rank's run, from loading to export. Every choice here comes out the same on all ranks.

use std::sync::atomic::Ordering;
use std::time::Instant;

use ftc_ir::op::Ranking;
use ftc_ir::{Diagnostic, Result, Scalars};

use super::job::Job;
use super::loss_scale::LossScale;
use super::metrics::{Line, Metrics};
use super::order::Deal;
use super::passes::Passes;
use super::profile::Profile;
use super::reference::Reference;
use super::{Outcome, finite, schedule};
use crate::batch::Batch;
use crate::device::Executor;
use crate::event::{Event, Observer};
use crate::load::{self, Load};
use crate::{export, generate};

pub struct Trainer<'p> {
    job: &'p Job<'p>,
    executor: Executor<'p>,
    observer: Observer<'p>,
    batch: Batch,
    reference: Reference,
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
            reference: Reference::default(),
            loss_scale: LossScale::new(job.plan.model.precision),
            profile: Profile::default(),
            metrics: None,
            saved: None,
        }
    }

    pub fn run(mut self) -> Result<Outcome> {
        self.start()?;
        let (job, steps, mut done) = (self.job, self.job.steps(), self.saved.unwrap_or(0));
        let (threads, kernels) = (job.threads.iter().sum(), job.site.kernels());
        (self.observer)(Event::Started { done_steps: done, steps, threads, kernels });
        if self.saved.is_none() {
            self.answer_samples(false)?;
            if job.plan.training.evaluate_at_start {
                self.evaluate(0)?;
            }
        }

        let mut stopping = self.must_stop(done)?;
        while done < steps && !stopping {
            done += 1;
            self.step(done)?;
            let due = |cadence| done == steps || schedule::is_due(cadence, done, job.steps_per_epoch());
            // Evaluation comes first, so that a checkpoint stands for all of its step's lines.
            if due(job.plan.training.evaluate) {
                self.evaluate(done)?;
            }
            stopping = self.must_stop(done)?;
            if stopping || due(job.plan.output.save) {
                self.save(done)?;
            }
        }
        if job.options.profile && self.is_first() {
            (self.observer)(Event::Note(self.profile.write(&job.folder.path)?));
        }
        if done < steps {
            return Ok(Outcome::Stopped { step: done });
        }
        export::export(&self.executor, &job.model, job.root)?;
        self.answer_samples(true)?;
        Ok(Outcome::Finished { export: job.folder.export.clone(), steps })
    }

    fn is_first(&self) -> bool {
        self.executor.collectives().rank() == 0
    }

    /// Loads the weights, and only then touches what an earlier run left.
    fn start(&mut self) -> Result<()> {
        let (job, collectives) = (self.job, self.executor.collectives());
        if job.options.resume {
            let restored = job.folder.checkpoints.restore(job.plan, &job.identity, &mut self.executor, collectives)?;
            restored.skipped.into_iter().for_each(|damage| (self.observer)(Event::Warning(damage)));
            self.saved = restored.step;
            self.loss_scale.factor = restored.loss_scale.unwrap_or(self.loss_scale.factor);
            (self.observer)(Event::Note(match restored.step {
                Some(step) if step == job.steps() => "the run is already finished; exporting it again".to_owned(),
                Some(step) => format!("resuming from the checkpoint of step {step}"),
                None => format!("there is no checkpoint in {}; starting afresh", job.folder.path.display()),
            }));
        }
        let retakes = self.restore_reference()?;
        let which = if self.saved.is_some() && !retakes { Load::Frozen } else { Load::All };
        load::load(&mut self.executor, &job.sources, which, self.observer)?;
        self.executor.run(|programs| &programs.prepare, Scalars::default())?;
        if retakes {
            (self.observer)(Event::Note("scoring the responses with the starting model, as the reference".to_owned()));
            self.reference = Reference::take(job, &mut self.executor, &mut self.batch)?;
            if self.saved.is_some() {
                job.folder.checkpoints.restore(job.plan, &job.identity, &mut self.executor, collectives)?;
                self.executor.run(|programs| &programs.prepare, Scalars::default())?;
            }
        }
        collectives.exchange(&[])?;
        if self.is_first() {
            if job.options.overwrite {
                job.folder.clear()?;
            }
            self.metrics = Some(Metrics::open(&job.folder.path, self.saved)?);
            if retakes {
                job.folder.checkpoints.save_reference(&job.identity, &self.reference.0)?;
            }
        }
        Ok(())
    }

    /// Returns whether DPO's reference scores are still to be taken.
    fn restore_reference(&mut self) -> Result<bool> {
        let job = self.job;
        if !matches!(job.plan.training.ranking, Some(Ranking::Dpo { .. })) {
            return Ok(false);
        }
        let kept = self.saved.and_then(|_| job.folder.checkpoints.reference(&job.identity, Reference::len(job)));
        let lacking =
            self.executor.collectives().exchange(&[kept.is_none().into()])?.iter().any(|theirs| theirs == &[1]);
        self.reference = Reference(kept.unwrap_or_default());
        Ok(lacking)
    }

    fn must_stop(&self, done: usize) -> Result<bool> {
        let options = self.job.options;
        let mine = options.stop.load(Ordering::Relaxed) || options.stop_after.is_some_and(|last| done >= last);
        Ok(self.executor.collectives().exchange(&[mine.into()])?.iter().any(|theirs| theirs == &[1]))
    }

    fn log(&mut self, line: Line) -> Result<()> {
        self.metrics.as_mut().map_or(Ok(()), |metrics| metrics.append(line))?;
        (self.observer)(match line {
            Line::Step { step, loss, grad_norm, lr, tokens, seconds, .. } => {
                Event::Step { step, loss, grad_norm, lr, tokens, seconds }
            }
            Line::Evaluation { step, eval_loss, .. } => Event::Evaluated { step, loss: eval_loss },
        });
        Ok(())
    }

    fn step(&mut self, step: usize) -> Result<()> {
        // Loading, evaluating and replying are no part of a step.
        self.executor.spans()?;
        let began = Instant::now();
        let (plan, split) = (self.job.plan, self.job.data.train());
        let deal = Deal::step(&plan.training, plan.target.ranks, split.sequences(), step);
        let mut passes = Passes::new(split, deal, step, self.reference.sides(self.job).0);
        let ((loss, preference), grad_norm) = loop {
            passes.loss_scale = self.loss_scale.factor;
            let figures @ ((loss, _), grad_norm) = passes.differentiate(&mut self.executor, &mut self.batch)?;
            // No scale mends a forward pass that overflows.
            if grad_norm.is_finite() || !loss.is_finite() || !self.loss_scale.halve() {
                break figures;
            }
            self.executor.run(|programs| &programs.prepare, Scalars::default())?;
        };
        self.loss_scale.after(step);
        if !(loss.is_finite() && grad_norm.is_finite()) {
            let blame = finite::blame_step(&mut self.executor, &mut self.batch, &passes)?;
            let figures = format!("loss {loss:.4}, gradient norm {grad_norm:.4}");
            return Err(self.diverged(&format!("step {step} is not finite ({figures}) and was not applied: {blame}")));
        }
        let lr = schedule::learning_rate(&plan.training, step, self.job.steps());
        let gradient_scale = schedule::gradient_scale(plan.training.clip, grad_norm) as f32 / passes.loss_scale;
        let scalars = Scalars { learning_rate: lr as f32, gradient_scale, ..passes.scalars() };
        self.executor.run(|programs| &programs.update, scalars)?;
        self.log(Line::Step {
            step,
            loss,
            grad_norm,
            lr,
            tokens: passes.tokens,
            seconds: began.elapsed().as_secs_f64(),
            preference,
        })?;
        if self.job.options.profile {
            self.profile.add_step(self.executor.spans()?, began.elapsed().as_secs_f64());
        }
        Ok(())
    }

    fn evaluate(&mut self, step: usize) -> Result<()> {
        let (plan, Some(split)) = (self.job.plan, self.job.data.eval()) else { return Ok(()) };
        let deal = Deal::whole(&plan.training, plan.target.ranks, split.sequences());
        let passes = Passes::new(split, deal, step, self.reference.sides(self.job).1);
        let (eval_loss, preference) = passes.score(&mut self.executor, &mut self.batch)?;
        if !eval_loss.is_finite() {
            let blame = finite::blame_evaluation(&mut self.executor, &mut self.batch, &passes)?;
            return Err(self.diverged(&format!("the evaluation loss after step {step} is not finite: {blame}")));
        }
        self.log(Line::Evaluation { step, eval_loss, preference })
    }

    fn save(&mut self, step: usize) -> Result<()> {
        if let Some(name) = finite::spoiled_parameter(&self.executor)? {
            return Err(self.diverged(&format!("`{name}` is not finite after step {step}, which was not saved")));
        }
        self.metrics.as_ref().map_or(Ok(()), Metrics::sync)?;
        let Job { plan, identity, folder, .. } = self.job;
        folder.checkpoints.save(
            plan,
            identity,
            (step, self.loss_scale.factor),
            &self.executor,
            self.executor.collectives(),
        )?;
        self.saved = Some(step);
        (self.observer)(Event::Saved { step });
        Ok(())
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
            let reply = question.answer(&mut self.executor, &job.options.stop)?;
            // A reply that was cut off would pass for the model's.
            if !job.options.stop.load(Ordering::Relaxed) {
                (self.observer)(Event::Sample { prompt: prompt.clone(), reply, trained });
            }
        }
        Ok(())
    }
}
