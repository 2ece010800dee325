//! What a rank writes: checkpoints, and the export.

use std::path::PathBuf;
use std::time::Instant;

use ftc_formats::card::Provenance;
use ftc_ir::job::Cadence;
use ftc_ir::units::plural;
use ftc_ir::{Diagnostic, Result};

use super::Trainer;
use crate::checkpoint::Saving;
use crate::event::Event;
use crate::export;
use crate::train::job::Job;
use crate::train::{Outcome, finite};

impl Trainer<'_> {
    /// Whether it is time to save, by the clock of any rank.
    pub fn is_save_due(&self) -> Result<bool> {
        if self.job.plan.output.save != Cadence::AtEnd {
            return Ok(false);
        }
        self.on_any_rank(self.timer.is_due(Instant::now()))
    }

    fn check_finite(&self, step: usize) -> Result<Result<()>> {
        let spoiled = |name| self.diverged(&format!("`{name}` is not finite after step {step}, which was not saved"));
        Ok(finite::spoiled_parameter(&self.executor)?.map_or(Ok(()), |name| Err(spoiled(name))))
    }

    pub fn save(&mut self, step: usize) -> Result<Result<()>> {
        if self.saved == Some(step) {
            return Ok(Ok(()));
        }
        let began = Instant::now();
        let saved = match self.check_finite(step)? {
            Ok(()) => self.write_checkpoint(step)?,
            spoiled => spoiled,
        };
        self.timer.restart(began, Instant::now());
        Ok(saved)
    }

    /// For a save that nobody has asked for, or that an export follows. A disk that fails it does not end the run.
    pub(super) fn try_to_save(&mut self, step: usize) -> Result<()> {
        if let Err(unsaved) = self.save(step)? {
            self.check_finite(step)??;
            (self.observer)(Event::Warning(unsaved));
        }
        Ok(())
    }

    fn write_checkpoint(&mut self, step: usize) -> Result<Result<()>> {
        let Job { plan, identity, folder, description, .. } = self.job;
        if let Some(metrics) = &mut self.metrics {
            let problems = [metrics.sync(), export::supersede(&folder.path).err()];
            self.warn(problems.into_iter().flatten());
        }
        let (files, ranks) = (folder.description(), self.executor.collectives());
        let saving = Saving {
            identity,
            step,
            loss_scale: self.loss_scale.factor,
            evaluations: self.evaluations,
            description: description.as_ref().map(|description| (description, files.as_path())),
            variants: self.job.devices.variants(),
            overwrites: self.overwrites,
        };
        let saved = folder.checkpoints.save(plan, saving, &self.executor, ranks);
        ranks.check()?;
        if saved.is_ok() {
            if std::mem::take(&mut self.overwrites) && self.is_first() {
                self.warn(folder.remove_profile().err());
            }
            self.saved = Some(step);
            self.prune(step)?;
            (self.observer)(Event::Saved { step });
        }
        Ok(saved)
    }

    /// An old checkpoint that cannot be removed only takes room.
    fn prune(&self, newest: usize) -> Result<()> {
        let (store, ranks) = (&self.job.folder.checkpoints, self.executor.collectives());
        let pruned = store.prune(newest, self.evaluations.best_step(), self.job.plan.target.ranks, ranks);
        ranks.check().map(|()| self.warn(pruned.err()))
    }

    /// Adds the evaluation that has just been made to the checkpoint of its step. Failing that, a resume makes it again.
    pub(super) fn amend(&self, step: usize) -> Result<()> {
        let ranks = self.executor.collectives();
        match self.job.folder.checkpoints.amend(step, self.evaluations, ranks) {
            Ok(()) => self.prune(step),
            Err(error) => ranks.check().map(|()| self.warn([error])),
        }
    }

    /// Exports the last of `done` steps, or with `train.patience` the best.
    pub(super) fn finish(&mut self, done: usize) -> Result<Outcome> {
        let Job { plan, identity, folder, .. } = self.job;
        let mut exported_step = done;
        if let Some((best, loss)) = self.evaluations.best.filter(|_| plan.training.patience.is_some()) {
            if done < self.job.steps() {
                let misses = plural(self.evaluations.misses, "evaluation");
                (self.observer)(Event::Note(format!(
                    "stopping early after step {done}: {misses} found no better loss"
                )));
            }
            if best != done {
                let ranks = self.executor.collectives();
                match folder.checkpoints.restore_step(best, plan, identity, &mut self.executor, ranks)? {
                    Ok(_) => exported_step = self.prepare().map(|()| best)?,
                    Err(damage) => self.warn([damage.with_remedy("the last step is exported in its place")]),
                }
            }
            if exported_step == best {
                (self.observer)(Event::Note(format!(
                    "the result holds step {best}, whose evaluation loss of {loss:.4} is the best"
                )));
            }
        }
        Ok(Outcome::Finished { export: self.export(exported_step)?, steps: done, exported_step })
    }

    /// `step` is the one whose weights the ranks hold.
    pub fn export(&mut self, step: usize) -> Result<PathBuf> {
        let Job { root, options, folder, description, .. } = self.job;
        if self.is_first() {
            let description =
                description.as_ref().ok_or_else(|| Diagnostic::bug("the first node has no description"))?;
            let (steps, eval_loss) = (Some(step).filter(|step| *step > 0), self.evaluations.loss_at(step));
            let provenance = Provenance { steps, eval_loss, ..description.provenance.clone() };
            export::export(
                &self.executor,
                root,
                (&provenance, &folder.description(), &self.job.sources),
                options.resume,
                self.observer,
            )?;
            // This run could not save, and a resume must not put the earlier run's result back.
            if self.overwrites {
                folder.checkpoints.clear()?;
            }
        } else {
            export::assist(&self.executor)?;
        }
        self.answer_samples(true)?;
        Ok(folder.export.clone())
    }
}
