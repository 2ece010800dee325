//! The output folder, and what a new run may do to an earlier one in it.

use std::path::{Path, PathBuf};

use ftc_formats::owned;
use ftc_ir::job::ModelSource;
use ftc_ir::{Diagnostic, Plan, Result};

use super::profile;
use crate::checkpoint::{FolderLock, Store, is_checkpoint};
use crate::{RunOptions, export, load, metrics};

/// The tokenizer, template and configs of the run that is under way.
const DESCRIPTION: &str = ".ftc-description";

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
        let checkpoints = Store::new(&path, plan.output.keep);
        Self { path, export: export::folder(plan, root), checkpoints, lock: None }
    }

    pub fn description(&self) -> PathBuf {
        self.path.join(DESCRIPTION)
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
        if options.checkpoint.is_some() {
            let remedy = "`resume` goes on from the last; `init_from` starts a new run from any";
            return Err(Diagnostic::new("a run takes no choice of checkpoint", remedy));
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
            let mut replaced = self.exports().chain([self.checkpoints.path().to_owned()]);
            let is_result = export::is_export(&input) || is_checkpoint(&input);
            if replaced.any(|place| place.canonicalize().is_ok_and(|place| input.starts_with(place))) && is_result {
                let cause = format!("the run starts from {}, which it would replace", input.display());
                return Err(refusal(cause, "choose another `output.dir`"));
            }
        }
        Ok(())
    }

    /// Makes the log that of the run which is about to take its first step. A run that `overwrites` another takes none
    /// of its place until it saves, and until then that one can be resumed, with its own log.
    pub fn switch_log(&self, overwrites: bool) -> Result<Option<Diagnostic>> {
        if self.checkpoints.latest().is_none() {
            // A log may have outlived its checkpoints. A folder that fails here fails the first save too.
            _ = self.checkpoints.clear();
            return Ok(None);
        }
        let place = self.checkpoints.replaced_log()?;
        if overwrites {
            self.checkpoints.clear_reference()?;
            return metrics::put_away(&self.path, &place);
        }
        metrics::bring_back(&self.path, &place)
    }

    pub fn remove_profile(&self) -> Result<()> {
        profile::remove(&self.path)
    }
}

impl Drop for OutputFolder {
    fn drop(&mut self) {
        if self.lock.is_some() {
            _ = owned::remove_draft(&self.description());
        }
    }
}
