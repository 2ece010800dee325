//! The names of a data set's files, which unlike a model's cannot be guessed.

use std::collections::BTreeMap;
use std::fs;

use ftc_ir::{Diagnostic, Result};

use super::client::{Failure, Listing};
use super::{HubSettings, Kind, Snapshot, is_commit, replace};
use crate::{Progress, files};

/// Beside the folders that Python knows, a file for each commit that ftc has listed.
const LISTINGS: &str = ".ftc_listings";

impl Snapshot {
    /// Pins `revision` of a data set, and gives the sorted names of its files.
    pub fn of_data_set(settings: HubSettings, id: &str, revision: &str) -> Result<(Self, Vec<String>)> {
        let mut snapshot = Self::unresolved(settings, Kind::DataSet, id, revision)?;
        let listing = match is_commit(revision).then(|| snapshot.saved_listing()).flatten() {
            Some(listing) => Some(listing),
            None => snapshot.list(revision)?,
        };
        let mut names: Vec<_> = match listing {
            Some(listing) => listing.siblings.into_iter().map(|file| file.rfilename).collect(),
            None => snapshot.downloaded()?,
        };
        if let Some(name) = names.iter().find(|name| !files::stays_inside(name)) {
            return Err(Diagnostic::new(
                format!("the hub lists {name:?} in `{id}`, which is not a name within the data set"),
                "check that HF_ENDPOINT is a hub that you trust",
            ));
        }
        names.sort();
        Ok((snapshot, names))
    }

    /// Sets the commit, from the hub or else from the cache.
    fn list(&mut self, revision: &str) -> Result<Option<Listing>> {
        let answer = self.ask(|client| client.list(revision)).and_then(|listing: Listing| {
            let is_pinned = is_commit(&listing.sha) && (!is_commit(revision) || listing.sha == revision);
            is_pinned.then_some(listing).ok_or_else(|| Failure::Unreachable(self.client.no_hub()))
        });
        let (commit, listing) = match answer {
            Ok(listing) => (Ok(listing.sha.clone()), Some(listing)),
            Err(failure) => (Err(failure), None),
        };
        self.commit = self.settle(revision, commit, "files")?;
        let Some(listing) = listing else { return Ok(self.saved_listing()) };
        // It only serves later runs without a network, so a read-only cache is no fault.
        let _ = replace(&self.repository.join(LISTINGS).join(&self.commit), |staged| {
            fs::write(staged, serde_json::to_vec(&listing)?)
        });
        Ok(Some(listing))
    }

    fn saved_listing(&self) -> Option<Listing> {
        serde_json::from_str(&files::read_text(&self.repository.join(LISTINGS).join(&self.commit)).ok()?).ok()
    }

    /// The files that Python has put into the cache, unless their names say that shards are missing.
    fn downloaded(&self) -> Result<Vec<String>> {
        let names = files::names_below(&self.folder())?;
        let mut shards = BTreeMap::<_, usize>::new();
        for (start, end) in names.iter().filter_map(|name| name.split_once("-of-")) {
            let wanted = end.get(..5).and_then(|count| count.parse::<usize>().ok());
            if let Some(((split, _), wanted)) = start.rsplit_once('-').zip(wanted) {
                *shards.entry((split, wanted)).or_default() += 1;
            }
        }
        match shards.iter().find(|((_, wanted), found)| *found < wanted) {
            Some(((split, _), _)) => {
                Err(self.client.unreachable(&format!("whole `{split}`"), "the hub is not at hand"))
            }
            None => Ok(names),
        }
    }

    /// Fetches a file that the data set is known to have.
    pub fn require(&self, name: &str, progress: &dyn Fn(Progress)) -> Result<()> {
        self.fetch(name, progress)?;
        match self.outage(name) {
            Some(outage) if !self.folder().join(name).is_file() => Err(outage),
            _ => Ok(()),
        }
    }
}
