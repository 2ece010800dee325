//! The files of a folder, or of a data set on the hub.

use std::path::{Path, PathBuf};

use ftc_ir::{Diagnostic, Result};

use super::outputs::is_output;
use super::shards;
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
        let mut names = files::names_below(folder)?;
        names.retain(|name| !is_output(folder, Path::new(name)));
        Ok(Self {
            label: label.trim_end_matches('/').to_owned(),
            folder: folder.to_owned(),
            names,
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
        Err(Diagnostic::new(
            format!("there is no file or folder `{id}`, and this ftc was built without the hub"),
            "name a data file, or build ftc with its `hub` feature",
        ))
    }

    pub fn is_local(&self) -> bool {
        self.pinned.is_none()
    }

    /// A file's name in messages.
    pub fn label(&self, name: &str) -> String {
        format!("{}/{name}", self.label)
    }

    /// Where a file is, or will be once it is fetched.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// A small file that describes the data.
    pub fn metadata(&self, name: &str) -> Result<PathBuf> {
        self.fetch(&[name], &|_| ()).map(|()| self.path(name))
    }

    /// Checks that it has these files and, if they are to be a `whole` split, all of their shards.
    pub fn check(&self, names: &[String], whole: bool) -> Result<()> {
        let is_here = |name: &&String| {
            self.names.binary_search(name).is_ok() || (files::stays_inside(name) && self.path(name).is_file())
        };
        if let Some(name) = names.iter().find(|name| !is_here(name)) {
            let cause = format!("`{}` lists `{name}` among its data files, but has no such file", self.label);
            let remedy = "add the file, or correct the list in README.md or state.json, or name the files to read";
            return Err(self.outage(name).unwrap_or_else(|| Diagnostic::new(cause, remedy)));
        }
        if let Some(shortfall) = self.shortfall(names).filter(|_| whole && !self.is_local()) {
            let remedy = "name a revision that has them all; to train on fewer, name them as the source's `files`";
            return Err(self.outage("whole set of shards").unwrap_or_else(|| shortfall.with_remedy(remedy)));
        }
        Ok(())
    }

    /// The files, fetched if need be.
    pub fn sources(&self, names: &[String], progress: &dyn Fn(Progress)) -> Result<Vec<Source>> {
        self.fetch(&Vec::from_iter(names.iter().map(String::as_str)), progress)?;
        names.iter().map(|name| Source::new(self.label(name), self.path(name))).collect()
    }

    /// Says that shards are missing, if the names of these files show it.
    pub fn shortfall(&self, names: &[String]) -> Option<Diagnostic> {
        let cause = format!("`{}` has {}", self.label, shards::shortfall(names, &self.names)?);
        Some(Diagnostic::new(cause, "copy or download the others, unless they were left out on purpose"))
    }

    /// Why the hub cannot supply `what`, if the cache is all there is.
    #[cfg_attr(not(feature = "hub"), expect(unused_variables))]
    fn outage(&self, what: &str) -> Option<Diagnostic> {
        #[cfg(feature = "hub")]
        if let Some(snapshot) = &self.snapshot {
            return snapshot.outage(what);
        }
        None
    }

    #[cfg_attr(not(feature = "hub"), expect(unused_variables))]
    fn fetch(&self, names: &[&str], progress: &dyn Fn(Progress)) -> Result<()> {
        #[cfg(feature = "hub")]
        if let Some(snapshot) = &self.snapshot {
            snapshot.require(names, progress)?;
        }
        Ok(())
    }
}
