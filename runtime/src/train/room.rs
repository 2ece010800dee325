//! Checks before the first step that the disk has room for the checkpoints and the export.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ftc_ir::job::Cadence;
use ftc_ir::units::bytes;
use ftc_ir::{Diagnostic, Result};

use super::job::Job;
use super::schedule::times_due;
use crate::system::free_disk_space;
use crate::{checkpoint, export};

#[derive(Clone, Copy)]
struct Usage {
    /// The bytes of a checkpoint, of the export, and of all the checkpoints that are there now.
    checkpoint: usize,
    export: usize,
    present: usize,
    /// The checkpoints that the run goes on from, those that it will save, and those that pruning leaves.
    resumed: usize,
    saves: usize,
    kept: usize,
}

impl Usage {
    /// The most bytes that the run adds at any time. A checkpoint is removed only once the next one is whole.
    fn peak(self) -> usize {
        if self.saves == 0 {
            return self.export;
        }
        let held = |most: usize| self.resumed.saturating_add(self.saves).min(most).saturating_mul(self.checkpoint);
        let most = held(self.kept.saturating_add(1)).max(held(self.kept).saturating_add(self.export));
        most.saturating_sub(self.present).max(self.checkpoint)
    }

    fn shortage(self, folder: &Path) -> Option<Diagnostic> {
        let free = free_disk_space(folder).filter(|free| *free < self.peak())?;
        let cause = format!(
            "{} has {} free, and the run needs {}: {} for each checkpoint and {} for the result",
            folder.display(),
            bytes(free),
            bytes(self.peak()),
            bytes(self.checkpoint),
            bytes(self.export),
        );
        let remedy = "free some disk space, lower `output.keep`, or put `output.dir` on another disk";
        Some(Diagnostic::new(cause, remedy).in_field("output.dir"))
    }
}

/// Refuses a run that is sure to fill the disk after its `done` steps. How often it will save by the clock is not known,
/// so a lack of room for that gives a warning.
pub fn check(job: &Job, done: usize) -> Result<Option<Diagnostic>> {
    let (plan, steps, store) = (job.plan, job.steps(), &job.folder.checkpoints);
    let before_last = |cadence| {
        let due = |step| times_due(cadence, step, job.steps_per_epoch());
        due(steps.saturating_sub(1)).saturating_sub(due(done))
    };
    let files = std::fs::read_dir(job.folder.description()).into_iter().flatten().flatten();
    let description: usize = files.filter_map(|file| Some(file.metadata().ok()?.len() as usize)).sum();
    let (present, evaluations) = (store.sizes(), before_last(plan.training.evaluate));
    let usage = Usage {
        checkpoint: checkpoint::size(plan) + description,
        export: export::weight_bytes(plan, job.sources.carried()) + description,
        present: present.iter().sum(),
        resumed: if job.options.resume { present.len() } else { 0 },
        saves: usize::from(done < steps) + before_last(plan.output.save) + evaluations,
        // The best is kept beside the newest.
        kept: plan.output.keep.saturating_add(evaluations.min(1)),
    };
    let disk = |folder: &Path| folder.metadata().ok().map(|stat| stat.dev());
    let output = &job.folder.path;
    let shortage = |usage: Usage| match disk(store.path()).is_some_and(|own| Some(own) != disk(output)) {
        true => (Usage { export: 0, ..usage }.shortage(store.path())).or(Usage { saves: 0, ..usage }.shortage(output)),
        false => usage.shortage(output),
    };
    shortage(usage).map_or(Ok(()), Err)?;
    let most_saves = Usage { saves: steps.saturating_sub(done), ..usage };
    Ok(shortage(most_saves).filter(|_| plan.output.save == Cadence::AtEnd).map(|mut warning| {
        warning.cause += ", if it lasts long enough to save by the clock";
        warning
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FRESH: Usage = Usage { checkpoint: 30, export: 10, present: 0, resumed: 0, saves: 1, kept: 2 };

    #[test]
    fn the_peak_counts_the_checkpoint_that_is_being_written_and_not_those_that_are_there() {
        assert_eq!([1, 2, 3, 9].map(|saves| Usage { saves, ..FRESH }.peak()), [40, 70, 90, 90]);
        let resumed = Usage { present: 60, resumed: 2, ..FRESH };
        assert_eq!([0, 1, 9].map(|saves| Usage { saves, ..resumed }.peak()), [10, 30, 30]);
        assert_eq!(Usage { present: 500, ..FRESH }.peak(), 30, "an overwritten run goes only after the first save");
    }

    #[test]
    fn a_run_that_the_disk_cannot_hold_is_told_the_sizes() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(FRESH.shortage(folder.path()), None);
        let error = Usage { checkpoint: 1 << 60, ..FRESH }.shortage(folder.path()).unwrap();
        assert!(error.cause.ends_with("for each checkpoint and 10 B for the result"), "{error}");
    }
}
