//! The folder of the trained adapter or model, which PEFT or `transformers` loads: making, finding and removing it.

mod describe;
mod exporter;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use ftc_formats::card::Provenance;
use ftc_formats::model::ModelFiles;
use ftc_ir::job::ModelSource;
use ftc_ir::{Diagnostic, Plan, Result};

use crate::device::Executor;
use crate::event::Observer;
use crate::load::{self, Sources};
pub use describe::describe_model;
use exporter::Exporter;

pub const FOLDERS: [&str; 2] = ["adapter", "model"];
/// It tells an export from a folder of the user's with the same name, and holds its [`Provenance`].
const MARK: &str = ".ftc-export";

/// Where the plan's export goes.
pub fn folder(plan: &Plan, root: &Path) -> PathBuf {
    root.join(&plan.output.dir).join(FOLDERS[usize::from(plan.adapter.is_none())])
}

pub fn is_export(folder: &Path) -> bool {
    folder.join(MARK).exists()
}

/// The weights that the plan's run exported, or with `base` those that it started from.
pub fn sources(plan: &Plan, root: &Path, model: &ModelFiles, base: bool, observer: Observer) -> Result<Sources> {
    let folder = folder(plan, root);
    if base {
        return Sources::open(plan, model, load::starting_adapter(plan, root).as_deref(), observer);
    }
    if !folder.exists() {
        let cause = format!("there is no trained result in {}", folder.display());
        return Err(Diagnostic::new(cause, "finish the training with `ftc run`, or ask the base model with `--base`"));
    }
    let opened = if plan.adapter.is_some() {
        Sources::open(plan, model, Some(&folder), observer)
    } else {
        let trained = ModelFiles::open(Path::new(""), &ModelSource::Folder(folder.display().to_string()))?;
        Sources::of_export(plan, &trained, observer)
    };
    // The spec's `init_from` has no part in this.
    opened.map_err(|error| match error.field.as_deref() {
        Some("adapter.init_from") => {
            Diagnostic::new(error.cause, "use the plan that trained this adapter, or train again").at(folder.display())
        }
        _ => error,
    })
}

/// What the export in the output folder `output` records of its run, if there is one.
pub fn recorded(output: &Path) -> Option<Provenance> {
    let mark = FOLDERS.iter().find_map(|name| ftc_formats::read_text(&output.join(name).join(MARK)).ok())?;
    serde_json::from_str(&mark).ok()
}

/// Where the result of the plan's run came from. An adapter that is not ftc's own has only the plan's word for it.
pub fn provenance(plan: &Plan, root: &Path, sources: &Sources) -> Result<Provenance> {
    let mark = ftc_formats::read_text(&folder(plan, root).join(MARK));
    let recorded = mark.ok().and_then(|mark| serde_json::from_str(&mark).ok());
    recorded.map_or_else(|| Ok(Provenance::of(plan, sources.fingerprint()?)), Ok)
}

/// Says so, if the plan's base is not the one that its exported adapter was trained against.
pub fn other_base(plan: &Plan, root: &Path, sources: &Sources) -> Result<Option<Diagnostic>> {
    let (then, now) = (provenance(plan, root, sources)?, Provenance::of(plan, sources.fingerprint()?));
    Ok(then.other_base(&now).filter(|_| plan.adapter.is_some()).map(|error| error.at(folder(plan, root).display())))
}

/// Removes an export, if there is one. It loses its name first, so that half of one is never taken for the whole.
pub fn remove(folder: &Path) -> Result<()> {
    let old = folder.with_extension("ftc-old");
    remove_folder(&old)?;
    if is_export(folder) {
        fs::rename(folder, &old).map_err(|error| Diagnostic::io("remove", folder, &error))?;
    }
    remove_folder(&old)
}

pub fn remove_folder(folder: &Path) -> Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Diagnostic::io("remove", folder, &error)),
        _ => Ok(()),
    }
}

/// All ranks export together, and the first writes. The folder takes its name only once it has been read back.
pub fn export(executor: &Executor, model: &ModelFiles, sources: &Sources, root: &Path) -> Result<()> {
    let exporter = Exporter::new(executor);
    if executor.collectives().rank() > 0 {
        return exporter.assist();
    }
    let folder = folder(executor.plan(), root);
    let draft = folder.with_extension("ftc-draft");
    remove_folder(&draft)?;
    if let Err(error) = exporter.write_folder(&draft, model, sources, root) {
        // On a full disk, the space is worth more than half an export.
        remove_folder(&draft).ok();
        return Err(error);
    }
    remove(&folder)?;
    fs::rename(&draft, &folder).map_err(|error| Diagnostic::io("create", &folder, &error))
}
