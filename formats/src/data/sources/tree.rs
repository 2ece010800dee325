//! The files of a folder, or of a data set on the hub.

use std::path::{Path, PathBuf};

use ftc_ir::Result;

use crate::data::container::Source;
#[cfg(feature = "hub")]
use crate::hub::{HubSettings, Snapshot};
use crate::{Progress, files};

pub struct Tree {
    /// What messages call the folder.
    label: String,
    folder: PathBuf,
    /// Sorted, and relative to the folder.
    pub names: Vec<String>,
    /// `id@commit`, if it is on the hub.
    pub pinned: Option<String>,
    #[cfg(feature = "hub")]
    snapshot: Option<Snapshot>,
}

impl Tree {
    pub fn local(label: &str, folder: &Path) -> Result<Self> {
        Ok(Self {
            label: label.trim_end_matches('/').to_owned(),
            folder: folder.to_owned(),
            names: files::names_below(folder)?,
            pinned: None,
            #[cfg(feature = "hub")]
            snapshot: None,
        })
    }

    #[cfg(feature = "hub")]
    pub fn on_hub(id: &str, revision: &str) -> Result<Self> {
        let (snapshot, names) = Snapshot::of_data_set(HubSettings::from_env(), id, revision)?;
        let pinned = Some(format!("{id}@{}", snapshot.commit()));
        Ok(Self { label: id.to_owned(), folder: snapshot.folder(), names, pinned, snapshot: Some(snapshot) })
    }

    #[cfg(not(feature = "hub"))]
    pub fn on_hub(id: &str, _revision: &str) -> Result<Self> {
        Err(ftc_ir::Diagnostic::new(
            format!("there is no file or folder `{id}`, and this ftc was built without the hub"),
            "name a data file, or build ftc with its `hub` feature",
        ))
    }

    pub fn is_local(&self) -> bool {
        self.pinned.is_none()
    }

    /// A small file that describes the data.
    pub fn metadata(&self, name: &str) -> Result<PathBuf> {
        self.source(name, &|_| ()).map(|source| source.path)
    }

    /// A file, fetched if need be.
    #[cfg_attr(not(feature = "hub"), expect(unused_variables))]
    pub fn source(&self, name: &str, progress: &dyn Fn(Progress)) -> Result<Source> {
        #[cfg(feature = "hub")]
        if let Some(snapshot) = &self.snapshot {
            snapshot.require(name, progress)?;
        }
        Source::new(format!("{}/{name}", self.label), self.folder.join(name))
    }
}
