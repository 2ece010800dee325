//! Which weights a rank holds: the starting ones, or a checkpoint's.

use std::time::Instant;

use ftc_formats::data::{Dataset, Split};
use ftc_ir::{Diagnostic, Result, Scalars};

use super::Trainer;
use crate::event::Event;
use crate::load::{self, Load};
use crate::metrics::{Metrics, Resumed};
use crate::train::reference::Reference;
use crate::train::timer::SaveTimer;
use crate::train::{room, schedule};

impl Trainer<'_> {
    /// Loads the weights, and only then touches what an earlier run left. Gives the steps that are done, and the
    /// reference scores of the job's data set.
    pub fn start(&mut self) -> Result<(usize, Reference)> {
        let (job, collectives) = (self.job, self.executor.collectives());
        if job.options.resume {
            self.resume()?;
        }
        if self.is_first() {
            self.warn(room::check(job, self.saved.unwrap_or(0))?);
        }
        let (mut reference, retakes) =
            job.data.as_ref().map_or(Ok(Default::default()), |data| self.kept_reference(data))?;
        self.load(if self.saved.is_some() && !retakes { Load::Frozen } else { Load::All })?;
        if let Some(data) = job.data.as_ref().filter(|_| retakes) {
            (self.observer)(Event::Note("scoring the responses with the starting model, as the reference".to_owned()));
            reference = Reference::take(job, data, &mut self.executor, &mut self.batch)?;
            if self.saved.is_some() {
                self.return_to_checkpoint()?;
            }
        }
        collectives.exchange(&[])?;
        if self.is_first() {
            self.warn(job.folder.switch_log(self.overwrites)?);
            let resumed = self.saved.map(|step| Resumed { step, evaluates: self.evaluations.pending });
            let (metrics, warnings) = Metrics::open(&job.folder.path, resumed);
            self.metrics = Some(metrics);
            self.warn(warnings);
            if retakes {
                self.warn(job.folder.checkpoints.save_reference(&job.identity, &reference.0).err());
            }
        }
        self.timer = SaveTimer::new(job.options.save_period, Instant::now());
        let (done_steps, threads, kernels) = (self.saved.unwrap_or(0), job.threads.iter().sum(), job.devices.kernels());
        (self.observer)(Event::Started { done_steps, steps: job.steps(), threads, kernels });
        if self.saved.is_none() {
            self.answer_samples(false)?;
        }
        Ok((done_steps, reference))
    }

    fn resume(&mut self) -> Result<()> {
        let (job, collectives, steps) = (self.job, self.executor.collectives(), self.job.steps());
        let restored = job.folder.checkpoints.restore(job.plan, &job.identity, &mut self.executor, collectives)?;
        self.warn(restored.skipped);
        (self.saved, self.evaluations) = (restored.step, restored.evaluations);
        self.evaluations.pending &= job.data.as_ref().is_some_and(|data| data.eval().is_some());
        self.loss_scale.factor = restored.loss_scale.unwrap_or(self.loss_scale.factor);
        let has_ended = restored.step == Some(steps) || self.is_out_of_patience();
        (self.observer)(Event::Note(match restored.step {
            Some(_) if has_ended && job.data.is_some() && !self.evaluations.pending => {
                "the run is already finished; exporting it again".to_owned()
            }
            Some(step) => format!("resuming from the checkpoint of step {step}"),
            None => format!("there is no checkpoint in {}; starting afresh", job.folder.path.display()),
        }));
        if let Some((done, before)) =
            restored.step.zip(restored.steps).filter(|(_, before)| *before < steps && !has_ended)
        {
            (self.observer)(Event::Note(schedule::lengthened(&job.plan.training, done, before, steps)));
        }
        Ok(())
    }

    /// Makes the working copies of the masters, and clears the gradients.
    pub(super) fn prepare(&mut self) -> Result<()> {
        self.executor.run(|programs| &programs.prepare, Scalars::default())
    }

    fn load(&mut self, which: Load) -> Result<()> {
        if self.job.lacks_start && which != Load::Frozen {
            let cause = "the run needs the adapter that it started from again, and that is gone";
            return Err(Diagnostic::new(cause, "put it back, or start a new run").in_field("adapter.init_from"));
        }
        load::load(&mut self.executor, &self.job.sources, which, self.observer)?;
        self.job.sources.check_unchanged()?;
        self.prepare()
    }

    fn return_to_checkpoint(&mut self) -> Result<()> {
        let (job, collectives) = (self.job, self.executor.collectives());
        if job.folder.checkpoints.restore(job.plan, &job.identity, &mut self.executor, collectives)?.step != self.saved
        {
            let cause = "the last checkpoint was damaged or removed while the run used it";
            return Err(Diagnostic::new(cause, "check the disk, then resume the run").at(job.folder.path.display()));
        }
        self.prepare()
    }

    /// DPO's reference scores for `split`. Once `done` steps have changed the weights, they wait in a checkpoint
    /// while the starting ones are loaded again.
    pub fn take_reference(&mut self, done: usize, split: &Split) -> Result<Result<Vec<f32>>> {
        if done > 0 {
            if let Err(unsaved) = self.save(done)? {
                return Ok(Err(unsaved));
            }
            self.load(Load::All)?;
        }
        let scores = Reference::take_whole(split, &mut self.executor, &mut self.batch)?;
        if done > 0 {
            self.return_to_checkpoint()?;
        }
        Ok(Ok(scores))
    }

    /// The reference scores as a checkpoint kept them, and whether they are still to be taken.
    fn kept_reference(&self, data: &Dataset) -> Result<(Reference, bool)> {
        let job = self.job;
        if !job.plan.training.objective.needs_reference() {
            return Ok(Default::default());
        }
        let kept =
            self.saved.and_then(|_| job.folder.checkpoints.reference(&job.identity, Reference::len(job.plan, data)));
        let lacking = self.on_any_rank(kept.is_none())?;
        Ok((Reference(kept.unwrap_or_default()), lacking))
    }
}
