//! Checkpoints: the masters and moments of the trainable parameters. The step number determines all else.
//!
//! `step-N/` holds a [`manifest`] and a file for each shard. Values are addressed by parameter and element, so a
//! checkpoint restores exactly under any other ranks, strategy or wrap.

mod folder;
mod identity;
mod layout;
mod lock;
mod manifest;
mod reference;
mod shard;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use ftc_ir::{Diagnostic, Plan, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use identity::Identity;
pub use lock::FolderLock;

use crate::collectives::Collectives;
use crate::device::BufferAccess;
use folder::Folder;
use layout::Layout;
use manifest::Manifest;

/// A run's checkpoints, in a folder that all its nodes share.
#[derive(Clone, Debug)]
pub struct Store {
    folder: Folder,
    keep: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Restored {
    /// `None` if there is no checkpoint, and nothing was written.
    pub step: Option<usize>,
    pub loss_scale: Option<f32>,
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
}

impl Store {
    pub fn new(dir: impl Into<PathBuf>, keep: usize) -> Self {
        Self { folder: Folder::new(dir.into()), keep }
    }

    /// The step of the newest checkpoint, whole or not.
    pub fn latest(&self) -> Option<usize> {
        self.folder.steps().ok()?.first().copied()
    }

    /// Removes every checkpoint, and nothing else in their folder.
    pub fn clear(&self) -> Result<()> {
        self.clear_reference()?;
        self.folder.tidy();
        self.folder.steps()?.into_iter().rev().try_for_each(|step| self.folder.discard(step))
    }

    /// Saves the state after `step`, then prunes. All ranks call it, and all succeed or fail alike.
    pub fn save(
        &self,
        plan: &Plan,
        identity: &Identity,
        (step, loss_scale): (usize, f32),
        buffers: &dyn BufferAccess,
        ranks: &dyn Collectives,
    ) -> Result<()> {
        let layout = Layout::of(plan, ranks.rank());
        let draft = self.folder.draft(step);
        let saved = lead(ranks, || self.folder.begin(step)).and_then(|()| {
            let written = (ranks.rank() < plan.target.shards()).then(|| shard::write(&draft, &layout, buffers));
            let shards = pool(ranks, written.transpose())??.into_iter().flatten().collect();
            let manifest = Manifest { step, loss_scale, identity: identity.clone(), states: layout.states(), shards };
            lead(ranks, || manifest.write(&draft).and_then(|()| self.folder.publish(step)))
        });
        if let Err(mut error) = saved {
            lead(ranks, || {
                self.folder.tidy();
                Ok(())
            })?;
            error.cause = format!("step {step} was not saved: {}", error.cause);
            return Err(error);
        }
        self.prune(step, plan.target.ranks, ranks)
    }

    /// Loads the newest whole checkpoint. All ranks call it, and all get the same answer. It changes no file.
    pub fn restore(
        &self,
        plan: &Plan,
        identity: &Identity,
        buffers: &mut dyn BufferAccess,
        ranks: &dyn Collectives,
    ) -> Result<Restored> {
        let layout = Layout::of(plan, ranks.rank());
        let mut skipped = Vec::new();
        for step in lead(ranks, || self.folder.steps())? {
            let path = self.folder.checkpoint(step);
            let suits = |manifest: &Manifest| identity.admit(&manifest.identity).and_then(|()| layout.admit(manifest));
            match self.examine(step, plan.target.ranks, ranks, suits)? {
                Ok(manifest) => {
                    pool(ranks, shard::read(&path, &manifest, &layout, buffers))??;
                    return Ok(Restored { step: Some(step), loss_scale: Some(manifest.loss_scale), skipped });
                }
                Err(Fault::Refused(refusal)) => return Err(refusal.at(path.display())),
                Err(Fault::Damaged(why)) => skipped.push(Diagnostic::new(
                    format!("the checkpoint of step {step} is damaged: {why}"),
                    "the steps since the last whole checkpoint run again; check the disk if this recurs",
                )),
            }
        }
        if skipped.is_empty() {
            return Ok(Restored { step: None, loss_scale: None, skipped });
        }
        let causes: String = skipped.iter().map(|damage| format!("\n  {}", damage.cause)).collect();
        let remedy = "put back a copy of one, or start again from the first step with `--overwrite`";
        Err(Diagnostic::new(format!("no checkpoint is whole:{causes}"), remedy).at(self.folder.path().display()))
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
        let mine = Manifest::read(&path, step).and_then(|manifest| {
            suits(&manifest).map_err(Fault::Refused)?;
            shard::verify(&path, &manifest, ranks.rank(), count).map(|()| manifest)
        });
        let (manifest, outcome) = match mine {
            Ok(manifest) => (Some(manifest), Ok(())),
            Err(fault) => (None, Err(fault)),
        };
        Ok(pool(ranks, outcome)?.map(|_| manifest.expect("no rank found a fault")))
    }

    /// Leaves `keep` whole checkpoints up to `newest`. Those that stay are read again, so that a damaged one never
    /// takes the place of a whole one.
    fn prune(&self, newest: usize, count: usize, ranks: &dyn Collectives) -> Result<()> {
        let steps = lead(ranks, || self.folder.steps())?;
        if steps.len() <= self.keep {
            return Ok(());
        }
        let (mut kept, mut unwanted) = (1, Vec::new());
        for step in steps.into_iter().filter(|step| *step != newest) {
            if step < newest && kept >= self.keep {
                unwanted.push(step);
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
