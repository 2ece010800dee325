//! The names of a data set's files, which unlike a model's cannot be guessed.

use std::fs;

use ftc_ir::{Diagnostic, Result};

use super::{HubSettings, Kind, Snapshot, is_commit, replace};
use crate::{Progress, files};

/// Beside the folders that Python knows, a file for each commit that ftc has listed.
const LISTINGS: &str = ".ftc_trees";

impl Snapshot {
    /// Pins `revision` of a data set, and gives the sorted names of its files.
    pub fn of_data_set(settings: HubSettings, id: &str, revision: &str) -> Result<(Self, Vec<String>)> {
        let mut snapshot = Self::unresolved(settings, Kind::DataSet, id, revision)?;
        if !is_commit(revision) {
            snapshot.commit =
                snapshot.pin(revision, "files", |client, patience| client.commit_of(revision, patience))?;
        }
        let mut names = snapshot.names()?;
        if let Some(name) = names.iter().find(|name| !files::stays_inside(name)) {
            return Err(Diagnostic::new(
                format!("the hub lists {name:?} in `{id}`, which is not a name within the data set"),
                "check that HF_ENDPOINT is a hub that you trust",
            ));
        }
        names.sort();
        Ok((snapshot, names))
    }

    fn names(&self) -> Result<Vec<String>> {
        let saved = self.repository.join(LISTINGS).join(&self.commit);
        if let Some(names) = files::read_text(&saved).ok().and_then(|text| serde_json::from_str(&text).ok()) {
            return Ok(names);
        }
        match self.ask(|client, patience| client.names(&self.commit, patience)) {
            Ok(names) => {
                // It only serves later runs, so a read-only cache is no fault.
                let _ = replace(&saved, |staged| fs::write(staged, serde_json::to_vec(&names)?));
                Ok(names)
            }
            // The files that Python has put into the cache. They may be too few, so they serve only with no hub.
            Err(failure) if failure.allows_cache() && !self.has_answered() && self.folder().is_dir() => {
                files::names_below(&self.folder())
            }
            Err(failure) => Err(self.client.explain(failure, "files", &self.commit)),
        }
    }

    /// Fetches files that the data set is known to have.
    pub fn require(&self, names: &[&str], progress: &dyn Fn(Progress)) -> Result<()> {
        self.fetch_all(names, progress)?;
        let Some(name) = names.iter().find(|name| !self.folder().join(name).is_file()) else { return Ok(()) };
        Err(self.outage(name).unwrap_or_else(|| {
            let remedy = "check HF_ENDPOINT and any proxy, then try again";
            Diagnostic::new(format!("the hub lists {name} in the data set, but does not serve it"), remedy)
        }))
    }
}
