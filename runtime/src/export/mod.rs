//! The folder of the trained adapter or model, which PEFT or `transformers` loads.

mod describe;
mod destination;
mod exporter;
mod staging;
mod trained;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ftc_formats::card::Provenance;
use ftc_formats::description;
use ftc_formats::model::ModelFiles;
use ftc_formats::owned::{self, EXPORT_MARK};
use ftc_ir::{Diagnostic, Plan, Result, Verified};

use crate::device::Executor;
use crate::event::{Event, Observer};
use crate::load::{self, Sources};
use crate::options::Checkpoint;
pub use describe::describe_model;
pub use destination::{Destination, Kind, check_place, resolved};
pub use exporter::weight_bytes;
use exporter::{Exporter, gather};
pub use staging::Staging;
pub use trained::{Trained, supersede, unlearned_in_result, warn_of_other_start};

pub const FOLDERS: [&str; 2] = ["adapter", "model"];

/// Which checkpoint to write as an adapter or a model, and how.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExportOptions {
    /// The default is the last, or with `train.patience` the best.
    pub checkpoint: Option<Checkpoint>,
    /// Replace the earlier export that the folder holds.
    pub overwrite: bool,
    /// Set it to give up, which leaves the folder as it was.
    pub stop: Arc<AtomicBool>,
}

/// Where the plan's export goes.
pub fn folder(plan: &Plan, root: &Path) -> PathBuf {
    root.join(&plan.output.dir).join(FOLDERS[usize::from(plan.adapter.is_none())])
}

/// Tells an export from a folder of the user's with the same name.
pub fn is_export(folder: &Path) -> bool {
    folder.join(EXPORT_MARK).exists()
}

fn provenance_in(export: &Path) -> Option<Provenance> {
    serde_json::from_str(&ftc_formats::read_text(&export.join(EXPORT_MARK)).ok()?).ok()
}

/// What the export in the output folder `output` records of its run, if there is one.
pub fn recorded(output: &Path) -> Option<Provenance> {
    FOLDERS.iter().find_map(|name| provenance_in(&output.join(name)))
}

/// Writes the description of the plan's result from the model's and the spec's files, as they are now.
pub fn describe(plan: &Plan, model: &ModelFiles, root: &Path, folder: &Path) -> Result<()> {
    let Some(adapter) = &plan.adapter else { return describe_model(plan, model, root, folder, plan.model.precision) };
    describe::write_config(plan, model, folder, plan.model.precision)?;
    describe::describe_adapter(plan, adapter, model, root, folder)?;
    description::hide_model_config(folder)
}

/// The part in [`export`] of every rank but the first.
pub fn assist(executor: &Executor) -> Result<()> {
    Exporter::new(executor.plan(), &|tensor, first, values| match tensor.trainable {
        true => gather(executor, tensor, first, values),
        false => Ok(()),
    })
    .assist()
}

/// Writes the ranks' weights into the output folder, beside the description in `described`. They take the place of an
/// earlier export only once they have been read back. If the run has `resumed`, an equal export stays as it is.
pub fn export(
    executor: &Executor,
    root: &Path,
    (provenance, described, sources): (&Provenance, &Path, &Sources),
    resumed: bool,
    observer: Observer,
) -> Result<()> {
    let (plan, folder) = (executor.plan(), folder(executor.plan(), root));
    // A link may lead to another disk, which no rename reaches.
    let real = folder.canonicalize().ok().filter(|_| folder.is_symlink()).unwrap_or_else(|| folder.clone());
    let draft = real.with_added_extension("ftc-draft");
    owned::new_draft(&draft)?;
    let installed = description::copy(described, &draft).and_then(|()| {
        Exporter::new(plan, &|tensor, first, values| match tensor.trainable {
            true => gather(executor, tensor, first, values),
            false => sources.read_frozen(tensor, first, values),
        })
        .write(&draft, provenance, sources.carried())?;
        if load::has_frozen_weights(plan) {
            sources.check_unchanged()?;
        }
        match resumed && owned::is_installed(&draft, &real, EXPORT_MARK) {
            true => Ok(Vec::new()),
            false => owned::install(&draft, &real, EXPORT_MARK),
        }
    });
    // On a full disk, the space is worth more than half an export.
    _ = owned::remove_draft(&draft);
    installed?.into_iter().for_each(|warning| observer(Event::Warning(warning)));
    // An earlier run may have trained an adapter where this one trains the whole model, or the reverse.
    let mut others = FOLDERS.iter().map(|name| folder.with_file_name(name)).filter(|other| *other != folder);
    others.try_for_each(|other| owned::remove_listed(&other, EXPORT_MARK))?;
    trained::mark_current(&root.join(&plan.output.dir))
}

/// Writes a checkpoint of the plan's run to `folder`, as the run would have exported it. Gives its step.
pub fn export_checkpoint(
    plan: &Verified,
    root: &Path,
    folder: &Path,
    options: &ExportOptions,
    observer: Observer,
) -> Result<usize> {
    let store = trained::store(&root.join(&plan.output.dir));
    let best = plan.training.patience.map(|_| Checkpoint::Best).filter(|best| store.locate(*best).is_ok());
    let saved = trained::open(&store, options.checkpoint.or(best).unwrap_or(Checkpoint::Last), plan, observer)?;
    let saved = Arc::new(saved);
    // Most models are whole in a checkpoint, and can be exported where their base is gone.
    let base = plan.adapter.is_none().then(|| load::open_model(plan, root));
    let base = base.filter(|base| base.is_ok() || load::needs_base(plan)).transpose()?;
    let sources = base.map(|base| Sources::of_checkpoint(plan, &base, Arc::clone(&saved), observer)).transpose()?;
    if let Some(sources) = &sources {
        let cache_dir = ftc_formats::data::default_cache_dir();
        Trained::Checkpoint(Arc::clone(&saved)).other_base(plan, sources, &cache_dir, observer)?.map_or(Ok(()), Err)?;
    }
    let destination = Destination::claim(plan, root, folder, Kind::EXPORT, options.overwrite)?;
    let draft = destination.draft();
    match saved.description() {
        Some(described) => description::copy(&described, &draft)?,
        None => describe(plan, &load::open_model(plan, root)?, root, &draft)?,
    }
    Exporter::new(plan, &|tensor, first, values| match &sources {
        _ if options.stop.load(Ordering::Relaxed) => {
            Err(Diagnostic::new("the export was stopped, and has written nothing", "run it again"))
        }
        Some(sources) if !tensor.trainable => sources.read_frozen(tensor, first, values),
        _ => saved.read(tensor, first, values),
    })
    .write(&draft, &saved.provenance(plan), sources.as_ref().map(Sources::carried).unwrap_or_default())?;
    destination.commit(observer).map(|()| saved.step())
}
