//! The output folder, and what a new run may do to an earlier one in it.

use std::fs;
use std::path::{Path, PathBuf};

use ftc_ir::job::ModelSource;
use ftc_ir::{Diagnostic, Plan, Result};

use super::profile;
use crate::checkpoint::{FolderLock, Store};
use crate::{RunOptions, export, load, metrics};

pub struct OutputFolder {
    pub path: PathBuf,
    pub export: PathBuf,
    pub checkpoints: Store,
    lock: Option<FolderLock>,
}

fn refusal(cause: String, remedy: &str) -> Diagnostic {
    Diagnostic::new(cause, remedy).in_field("output.dir")
}

impl OutputFolder {
    pub fn new(plan: &Plan, root: &Path) -> Self {
        let path = root.join(&plan.output.dir);
        let checkpoints = Store::new(path.join("checkpoints"), plan.output.keep);
        Self { path, export: export::folder(plan, root), checkpoints, lock: None }
    }

    /// Adapters and models that earlier runs left here.
    fn exports(&self) -> impl Iterator<Item = PathBuf> {
        export::FOLDERS.into_iter().map(|name| self.path.join(name)).filter(|folder| export::is_export(folder))
    }

    /// Locks the folder for as long as `self` lives, if the run can lose nothing in it that it was not told to.
    pub fn claim(&mut self, plan: &Plan, root: &Path, options: &RunOptions) -> Result<()> {
        if options.resume && options.overwrite {
            return Err(Diagnostic::new("a run cannot both resume and overwrite", "choose one of the two"));
        }
        self.lock = Some(FolderLock::acquire(&self.path)?);
        self.check_inputs(plan, root)?;
        if self.export.symlink_metadata().is_ok() && !export::is_export(&self.export) {
            let cause = format!("the result would go to {}, which ftc did not write", self.export.display());
            return Err(refusal(cause, "move that folder, or choose another `output.dir`"));
        }
        let (place, finished) = (self.path.display(), self.exports().next().is_some());
        let logged = self.path.join(metrics::FILE).metadata().is_ok_and(|file| file.len() > 0);
        let afresh = "replace it with `--overwrite`, or choose another `output.dir`";
        match self.checkpoints.latest() {
            _ if options.overwrite => Ok(()),
            Some(_) if options.resume => Ok(()),
            _ if finished => Err(refusal(format!("{place} already holds a finished run"), afresh)),
            Some(step) => Err(refusal(
                format!("{place} already holds a run, saved at step {step}"),
                &format!("continue it with `--resume`, {afresh}"),
            )),
            None if logged && !options.resume => {
                Err(refusal(format!("{place} already holds a run, which ended before its first checkpoint"), afresh))
            }
            None => Ok(()),
        }
    }

    /// A run that replaced what it starts from could never be resumed or repeated.
    fn check_inputs(&self, plan: &Plan, root: &Path) -> Result<()> {
        let base = match &plan.model.source {
            ModelSource::Folder(folder) => Some(root.join(folder)),
            ModelSource::Hub { .. } => None,
        };
        let inputs = base.into_iter().chain(load::starting_adapter(plan, root));
        for input in inputs.filter_map(|input| input.canonicalize().ok()) {
            if self.exports().any(|export| export.canonicalize().is_ok_and(|export| input.starts_with(export))) {
                let cause = format!("the run starts from {}, which it would replace", input.display());
                return Err(refusal(cause, "choose another `output.dir`"));
            }
        }
        Ok(())
    }

    /// Removes an earlier run's exports, profile and checkpoints, and nothing else.
    pub fn clear(&self) -> Result<()> {
        self.exports().try_for_each(|folder| export::remove(&folder))?;
        [profile::TOTALS_FILE, profile::TRACE_FILE].iter().for_each(|name| _ = fs::remove_file(self.path.join(name)));
        self.checkpoints.clear()
    }
}
