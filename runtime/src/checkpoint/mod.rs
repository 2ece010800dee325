//! Checkpoints: the masters and moments of the trainable parameters. The step number determines all else.
//!
//! `step-N/` holds a [`manifest`], a file for each shard, and the run's tokenizer and configs. Values are addressed by
//! parameter and element, so a checkpoint restores exactly under any other ranks, strategy or wrap.

mod evaluations;
mod folder;
mod identity;
mod layout;
mod lock;
mod manifest;
mod reference;
mod saved;
mod shard;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use ftc_formats::description;
use ftc_ir::{Diagnostic, Plan, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use evaluations::Evaluations;
pub use folder::is_checkpoint;
pub use identity::Identity;
pub use layout::size;
pub use lock::FolderLock;
pub use manifest::Description;
pub use saved::{Saved, unlearned_in};

use crate::collectives::Collectives;
use crate::device::BufferAccess;
use folder::Folder;
use layout::Layout;
use manifest::{DESCRIPTION, Manifest};

/// Its name in the output folder.
const FOLDER: &str = "checkpoints";

/// A run's checkpoints, in a folder that all its nodes share.
#[derive(Clone, Debug)]
pub struct Store {
    folder: Folder,
    keep: usize,
}

/// What a checkpoint holds beside the ranks' buffers.
pub struct Saving<'a> {
    pub identity: &'a Identity,
    pub step: usize,
    pub loss_scale: f32,
    pub evaluations: Evaluations,
    /// With the folder of its files. Only the first rank's counts.
    pub description: Option<(&'a Description, &'a Path)>,
    /// A GPU's fast variants.
    pub variants: Option<Vec<String>>,
    /// Whether the checkpoints that are there belong to a run which this one replaces.
    pub overwrites: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Restored {
    /// `None` if there is no checkpoint, and nothing was written.
    pub step: Option<usize>,
    pub loss_scale: Option<f32>,
    pub evaluations: Evaluations,
    /// The steps of the whole run, as it was when it saved.
    pub steps: Option<usize>,
    /// Why each later checkpoint was passed over.
    pub skipped: Vec<Diagnostic>,
}

/// Why a checkpoint cannot be used.
#[derive(Debug, Serialize, Deserialize)]
enum Fault {
    /// It is of no use to anyone. The text says what is wrong.
    Damaged(String),
    /// It may well be whole, so it is neither passed over nor removed.
    Refused(Diagnostic),
}

impl Fault {
    fn unreadable(path: &Path, error: &std::io::Error) -> Self {
        let diagnostic = Diagnostic::io("read", path, error);
        match error.kind() {
            std::io::ErrorKind::PermissionDenied => Self::Refused(diagnostic),
            _ => Self::Damaged(diagnostic.cause),
        }
    }

    /// The warning for a damaged checkpoint, or the error for one that is refused.
    fn damage(self, step: usize, remedy: &str) -> Result<Diagnostic> {
        match self {
            Self::Damaged(why) => {
                Ok(Diagnostic::new(format!("the checkpoint of step {step} is damaged: {why}"), remedy))
            }
            Self::Refused(refusal) => Err(refusal),
        }
    }
}

fn no_whole_checkpoint(skipped: &[Diagnostic], remedy: &str) -> Diagnostic {
    let causes: String = skipped.iter().map(|damage| format!("\n  {}", damage.cause)).collect();
    Diagnostic::new(format!("no checkpoint is whole:{causes}"), remedy)
}

impl Store {
    /// Those in the output folder `output`.
    pub fn new(output: &Path, keep: usize) -> Self {
        Self { folder: Folder::new(output.join(FOLDER)), keep }
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// The step of the newest checkpoint, whole or not.
    pub fn latest(&self) -> Option<usize> {
        self.folder.steps().ok()?.first().copied()
    }

    /// The bytes in the shards of each checkpoint.
    pub fn sizes(&self) -> Vec<usize> {
        let size = |step| {
            let path = self.folder.checkpoint(step);
            (0..).map_while(|shard| shard::path_of(&path, shard).metadata().ok()).map(|stat| stat.len() as usize).sum()
        };
        self.folder.steps().unwrap_or_default().into_iter().map(size).collect()
    }

    /// The manifests of `steps` that can be read.
    fn manifests(&self, steps: &[usize]) -> impl Iterator<Item = Manifest> {
        steps.iter().filter_map(|step| Manifest::read(&self.folder.checkpoint(*step), Some(*step)).ok())
    }

    /// The step with the least evaluation loss, as the newest of `steps` has it.
    fn best(&self, steps: &[usize]) -> Option<usize> {
        self.manifests(steps).next()?.evaluations.best_step()
    }

    /// The folder of a whole description, from the newest checkpoint that has one.
    pub fn description(&self) -> Option<PathBuf> {
        self.manifests(&self.folder.steps().ok()?).find_map(|manifest| {
            let path = self.folder.checkpoint(manifest.step);
            (manifest.description.is_some() && manifest.check_description(&path).is_ok())
                .then(|| path.join(DESCRIPTION))
        })
    }

    /// The job of the newest checkpoint that can be read.
    pub fn identity(&self) -> Option<Identity> {
        Some(self.manifests(&self.folder.steps().ok()?).next()?.identity)
    }

    /// The fast variants that made the newest checkpoint, if a GPU did.
    pub fn variants(&self) -> Option<Vec<String>> {
        self.manifests(&self.folder.steps().ok()?).next()?.variants
    }

    /// The fingerprint of the adapter that its run started from.
    pub fn start(&self) -> Option<String> {
        self.manifests(&self.folder.steps().ok()?).next()?.description?.provenance.start
    }

    /// Where a run's log waits while another run overwrites it. It is removed with that run's checkpoints.
    pub fn replaced_log(&self) -> Result<PathBuf> {
        self.folder.tidy().map(|()| self.folder.replaced_log())
    }

    /// Removes every checkpoint, and nothing else in their folder.
    pub fn clear(&self) -> Result<()> {
        self.folder.tidy().and_then(|()| self.folder.clear())
    }

    /// Saves the state after a step. All ranks call it, and all succeed or fail alike.
    pub fn save(&self, plan: &Plan, saving: Saving, buffers: &dyn BufferAccess, ranks: &dyn Collectives) -> Result<()> {
        let Saving { identity, step, loss_scale, evaluations, description, variants, overwrites } = saving;
        let (layout, draft) = (Layout::of(plan, ranks.rank()), self.folder.draft(step));
        let saved = lead(ranks, || self.folder.begin(step)).and_then(|()| {
            let written = (ranks.rank() < plan.target.shards()).then(|| shard::write(&draft, &layout, buffers));
            let shards = pool(ranks, written.transpose())??.into_iter().flatten().collect();
            lead(ranks, || {
                description.map_or(Ok(()), |(_, folder)| description::copy(folder, &draft.join(DESCRIPTION)))?;
                let (identity, description) = (identity.clone(), description.map(|(it, _)| it.clone()));
                Manifest {
                    step,
                    loss_scale,
                    identity,
                    states: layout.states(),
                    shards,
                    evaluations,
                    description,
                    variants,
                }
                .write(&draft)?;
                self.folder.publish(step, overwrites)
            })
        });
        let Err(mut error) = saved else { return Ok(()) };
        lead(ranks, || Ok(self.folder.tidy().is_ok()))?;
        error.cause = format!("step {step} was not saved: {}", error.cause);
        Err(error)
    }

    /// Adds an evaluation that was made after `step` was saved. All ranks call it.
    pub fn amend(&self, step: usize, evaluations: Evaluations, ranks: &dyn Collectives) -> Result<()> {
        let path = self.folder.checkpoint(step);
        lead(ranks, || match Manifest::read(&path, Some(step)) {
            Ok(manifest) => Manifest { evaluations, ..manifest }.replace(&path),
            Err(fault) => Err(fault.damage(step, "check the disk")?),
        })
    }

    /// Loads the newest whole checkpoint. All ranks call it, and all get the same answer. It changes no file.
    pub fn restore(
        &self,
        plan: &Plan,
        identity: &Identity,
        buffers: &mut dyn BufferAccess,
        ranks: &dyn Collectives,
    ) -> Result<Restored> {
        let mut skipped = Vec::new();
        for step in lead(ranks, || self.folder.steps())? {
            match self.restore_step(step, plan, identity, buffers, ranks)? {
                Ok(restored) => return Ok(Restored { skipped, ..restored }),
                Err(damage) => skipped.push(damage),
            }
        }
        if skipped.is_empty() {
            return Ok(Restored::default());
        }
        let remedy = "put back a copy of one, or start again from the first step with `--overwrite`";
        Err(no_whole_checkpoint(&skipped, remedy).at(self.folder.path().display()))
    }

    /// As [`Self::restore`], of one checkpoint. The inner error says that it is damaged, and leaves the buffers alone.
    pub fn restore_step(
        &self,
        step: usize,
        plan: &Plan,
        identity: &Identity,
        buffers: &mut dyn BufferAccess,
        ranks: &dyn Collectives,
    ) -> Result<Result<Restored>> {
        let (layout, path) = (Layout::of(plan, ranks.rank()), self.folder.checkpoint(step));
        let suits = |manifest: &Manifest| identity.admit(&manifest.identity).and_then(|()| layout.admit(manifest));
        let manifest = match self.examine(step, plan.target.ranks, ranks, suits)? {
            Ok(manifest) => manifest,
            Err(fault) => {
                let remedy = "the steps since the last whole checkpoint run again; check the disk if this recurs";
                return fault.damage(step, remedy).map(Err).map_err(|refusal| refusal.at(path.display()));
            }
        };
        pool(ranks, shard::read(&path, &manifest, &layout, buffers))??;
        let Manifest { loss_scale, evaluations, identity, .. } = manifest;
        let (step, loss_scale, steps) = (Some(step), Some(loss_scale), identity.steps());
        Ok(Ok(Restored { step, loss_scale, evaluations, steps, skipped: Vec::new() }))
    }

    /// Checks a checkpoint, each of the `count` ranks a share of its bytes. The outer error is the collective's.
    fn examine(
        &self,
        step: usize,
        count: usize,
        ranks: &dyn Collectives,
        suits: impl FnOnce(&Manifest) -> Result<()>,
    ) -> Result<Result<Manifest, Fault>> {
        let path = self.folder.checkpoint(step);
        let mine = Manifest::read(&path, Some(step)).and_then(|manifest| {
            suits(&manifest).map_err(Fault::Refused)?;
            shard::verify(&path, &manifest, ranks.rank(), count).map(|()| manifest)
        });
        let (manifest, outcome) = match mine {
            Ok(manifest) => (Some(manifest), Ok(())),
            Err(fault) => (None, Err(fault)),
        };
        Ok(pool(ranks, outcome)?.map(|_| manifest.expect("no rank found a fault")))
    }

    /// Leaves `keep` whole checkpoints up to `newest`, and the `best`. Those that stay are read again, so that a
    /// damaged one never takes the place of a whole one. All `count` ranks call it.
    pub fn prune(&self, newest: usize, best: Option<usize>, count: usize, ranks: &dyn Collectives) -> Result<()> {
        let steps = lead(ranks, || self.folder.steps())?;
        if steps.len() <= self.keep {
            return Ok(());
        }
        let (mut kept, mut unwanted) = (1, Vec::new());
        for step in steps.into_iter().filter(|step| *step != newest) {
            if step < newest && kept >= self.keep {
                unwanted.extend(Some(step).filter(|_| Some(step) != best));
                continue;
            }
            match self.examine(step, count, ranks, |_| Ok(()))? {
                Ok(_) => kept += usize::from(step < newest),
                Err(Fault::Damaged(_)) => unwanted.push(step),
                Err(Fault::Refused(_)) => {}
            }
        }
        lead(ranks, || unwanted.iter().try_for_each(|step| self.folder.discard(*step)))
    }
}

/// Every rank's value, or the first rank's error. The outer error is the collective's.
fn pool<T, E>(ranks: &dyn Collectives, mine: Result<T, E>) -> Result<Result<Vec<T>, E>>
where
    Result<T, E>: Serialize + DeserializeOwned,
{
    let messages = ranks.exchange(&serde_json::to_vec(&mine).map_err(Diagnostic::bug)?)?;
    messages.iter().map(|message| serde_json::from_slice::<Result<T, E>>(message).map_err(Diagnostic::bug)).collect()
}

/// Has rank 0 do `work`, and gives every rank the outcome.
fn lead<T: Serialize + DeserializeOwned>(ranks: &dyn Collectives, work: impl FnOnce() -> Result<T>) -> Result<T> {
    // A list, since JSON cannot tell `Some(())` from `None`.
    let mine = (ranks.rank() == 0).then(work).into_iter().collect::<Result<Vec<T>>>();
    pool(ranks, mine)??.into_iter().flatten().next().ok_or_else(|| Diagnostic::bug("rank 0 gave no answer"))
}
