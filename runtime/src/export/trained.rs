//! Finds what a plan's run has trained: its export, or one of its checkpoints.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ftc_formats::card::Provenance;
use ftc_formats::model::ModelFiles;
use ftc_formats::owned::{self, EXPORT_MARK, Listing};
use ftc_formats::{description, peft};
use ftc_ir::job::ModelSource;
use ftc_ir::{Diagnostic, Plan, Result};

use super::{FOLDERS, is_export};
use crate::RunOptions;
use crate::checkpoint::{self, Saved, Store};
use crate::event::{Event, Observer};
use crate::load::{self, Sources};
use crate::options::Checkpoint;

/// An output folder has this file while its checkpoints are newer than its export.
const SUPERSEDED: &str = ".ftc-superseded";

/// Call it ahead of each checkpoint in the output folder `output`.
pub fn supersede(output: &Path) -> Result<()> {
    if !FOLDERS.iter().any(|name| is_export(&output.join(name))) {
        return Ok(());
    }
    let path = output.join(SUPERSEDED);
    File::options()
        .append(true)
        .create(true)
        .open(&path)
        .map(drop)
        .map_err(|error| Diagnostic::io("create", &path, &error))
}

pub(super) fn mark_current(output: &Path) -> Result<()> {
    owned::remove_file(&output.join(SUPERSEDED))
}

/// Only to read from.
pub(super) fn store(output: &Path) -> Store {
    Store::new(output, usize::MAX)
}

pub(super) fn open(store: &Store, which: Checkpoint, plan: &Plan, observer: Observer) -> Result<Saved> {
    let (saved, skipped) = store.open(which, plan)?;
    skipped.into_iter().for_each(|damage| observer(Event::Warning(damage)));
    Ok(saved)
}

/// With no `choice`, the newer of the export and the last checkpoint counts. `None` stands for the export.
fn choose(output: &Path, export: &Path, choice: Option<Checkpoint>) -> Option<Checkpoint> {
    let is_current = export.exists() && !output.join(SUPERSEDED).exists();
    choice.or_else(|| (!is_current && store(output).latest().is_some()).then_some(Checkpoint::Last))
}

/// The tokens whose rows the adapter in the output folder `output` has trained. `None` if there is no result.
pub fn unlearned_in_result(output: &Path, choice: Option<Checkpoint>) -> Option<Vec<u32>> {
    let export = output.join(FOLDERS[0]);
    match choose(output, &export, choice) {
        Some(which) => Some(checkpoint::unlearned_in(&store(output).locate(which).ok()?).unwrap_or_default()),
        None => peft::trained_ids(&export),
    }
}

pub enum Trained {
    /// Nothing yet: the model as the run starts.
    Base,
    Export(PathBuf),
    Checkpoint(Arc<Saved>),
}

impl Trained {
    pub fn find(plan: &Plan, root: &Path, choice: Option<Checkpoint>, observer: Observer) -> Result<Self> {
        let (output, export) = (root.join(&plan.output.dir), super::folder(plan, root));
        if let Some(which) = choose(&output, &export, choice) {
            let saved = open(&store(&output), which, plan, observer)?;
            observer(Event::Note(format!("using the checkpoint of step {}", saved.step())));
            return Ok(Self::Checkpoint(Arc::new(saved)));
        }
        if !export.exists() {
            let cause = format!("there is no trained result in {}, and no checkpoint", export.display());
            return Err(Diagnostic::new(cause, "train with `ftc run` first"));
        }
        Ok(Self::Export(export))
    }

    /// What `eval` or `generate` is to try.
    pub fn to_try(plan: &Plan, root: &Path, base: bool, options: &RunOptions, observer: Observer) -> Result<Self> {
        match (base, options.checkpoint) {
            (true, None) => Ok(Self::Base),
            (true, Some(_)) => Err(Diagnostic::new("the base model has no checkpoints", "choose one of the two")),
            (false, choice) => Self::find(plan, root, choice, observer).map_err(|error| match error.place {
                None if choice.is_none() => {
                    let remedy = format!("{}, or ask the base model with `--base`", error.remedy);
                    error.with_remedy(&remedy)
                }
                _ => error,
            }),
        }
    }

    pub fn sources(&self, plan: &Plan, root: &Path, model: &ModelFiles, observer: Observer) -> Result<Sources> {
        let folder = match self {
            Self::Base => return Sources::open(plan, model, load::starting_adapter(plan, root).as_deref(), observer),
            Self::Checkpoint(saved) => return Sources::of_checkpoint(plan, model, Arc::clone(saved), observer),
            Self::Export(folder) => folder,
        };
        let opened = if plan.adapter.is_some() {
            Sources::open(plan, model, Some(folder), observer)
        } else {
            let trained = ModelFiles::open(Path::new(""), &ModelSource::Folder(folder.display().to_string()))?;
            Sources::of_export(plan, &trained, observer)
        };
        // The spec's `init_from` has no part in this.
        opened.map_err(|error| match error.field.as_deref() {
            Some("adapter.init_from") => {
                Diagnostic::new(error.cause, "use the plan that trained this adapter, or train again")
                    .at(folder.display())
            }
            _ => error,
        })
    }

    /// The folder of the tokenizer, template and configs that trained. The first release kept no whole set of them.
    pub fn description(&self) -> Option<PathBuf> {
        match self {
            Self::Base => None,
            Self::Export(folder) => Some(folder.clone())
                .filter(|folder| !Listing::marked(folder, EXPORT_MARK).is_empty() && description::is_whole(folder)),
            Self::Checkpoint(saved) => saved.description(),
        }
    }

    /// What it records of its run, and where. An adapter that is not ftc's own records nothing.
    pub fn provenance(&self, plan: &Plan) -> Option<(Provenance, &Path)> {
        match self {
            Self::Base => None,
            Self::Export(folder) => Some((super::provenance_in(folder)?, folder)),
            Self::Checkpoint(saved) => Some((saved.provenance(plan), &saved.path)),
        }
    }

    /// Says so, if the plan's base is not the one that this adapter, or this part of the weights, was trained against.
    pub fn other_base(
        &self,
        plan: &Plan,
        sources: &Sources,
        cache_dir: &Path,
        observer: Observer,
    ) -> Result<Option<Diagnostic>> {
        let is_partial =
            plan.adapter.is_some() || (matches!(self, Self::Checkpoint(_)) && load::has_frozen_weights(plan));
        let Some((then, place)) = self.provenance(plan).filter(|_| is_partial) else { return Ok(None) };
        let mut now = Provenance::of(plan, sources.fingerprint()?);
        if then.all_weights.is_some() && then.weights == now.weights {
            now.all_weights = Some(sources.whole_fingerprint(cache_dir, observer)?);
        }
        Ok(then.other_base(&now).map(|error| error.at(place.display())))
    }

    /// As [`Self::sources`], with a warning if the base has changed.
    pub fn sources_to_try(
        &self,
        plan: &Plan,
        root: &Path,
        model: &ModelFiles,
        options: &RunOptions,
        observer: Observer,
    ) -> Result<Sources> {
        let sources = self.sources(plan, root, model, observer)?;
        if let Some(warning) = self.other_base(plan, &sources, &options.cache(), observer)? {
            observer(Event::Warning(warning));
        }
        if matches!(self, Self::Base) {
            warn_of_other_start(plan, root, &sources, options, observer)?;
        }
        Ok(sources)
    }
}

/// Warns if `start` does not have the adapter that the run in the output folder started from.
pub fn warn_of_other_start(
    plan: &Plan,
    root: &Path,
    start: &Sources,
    options: &RunOptions,
    observer: Observer,
) -> Result<()> {
    let output = root.join(&plan.output.dir);
    let then = store(&output).start().or_else(|| super::recorded(&output)?.start);
    let Some((then, folder)) = then.zip(load::starting_adapter(plan, root)) else { return Ok(()) };
    if then != start.whole_adapter_fingerprint(&options.cache(), observer)? {
        let cause =
            format!("{} is not the adapter that the run in {} started from", folder.display(), output.display());
        let remedy = "these figures are of the adapter as it is now; start runs from a copy that no run replaces";
        observer(Event::Warning(Diagnostic::new(cause, remedy).in_field("adapter.init_from")));
    }
    Ok(())
}
