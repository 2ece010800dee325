//! Models and data sets from the hub, kept in the cache that Python's `huggingface_hub` uses.
//!
//! A repository's folder there holds `blobs/ETAG`, links to those in `snapshots/COMMIT/`, the commit of each branch in
//! `refs/`, and an empty file in `.no_exist/COMMIT/` for each name that the commit is known not to have.

mod client;
mod download;
pub(crate) mod excerpt;
mod listing;
mod partial;
mod proxy;

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use client::{CONNECTIONS, Client, Failure, Patience, Remote};
use ftc_ir::{Diagnostic, Result};
pub use proxy::Proxies;

use crate::file_names::CONFIG;
use crate::{Progress, files};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

/// Where the hub and its cache are. It has no `Debug`, so that the token cannot be printed.
#[derive(Clone)]
pub struct HubSettings {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    /// Use the cache alone.
    pub offline: bool,
    pub proxies: Proxies,
    /// Before a request is sent a second time. Later pauses are longer.
    pub first_pause: Duration,
}

impl HubSettings {
    /// From `HF_ENDPOINT`, `HF_HUB_CACHE`, `HF_HOME`, `HF_TOKEN`, `HF_TOKEN_PATH` and `HF_HUB_OFFLINE`, or their older
    /// names, and the proxies' variables.
    pub fn from_env() -> Self {
        let text = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let path = |name| {
            files::variable(name).map(|path| match (path.strip_prefix("~"), std::env::home_dir()) {
                (Ok(rest), Some(home)) => home.join(rest),
                _ => path,
            })
        };
        let home = path("HF_HOME").unwrap_or_else(|| files::user_cache().join("huggingface"));
        let saved_token = || files::read_text(&path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"))).ok();
        let is_on = |value: String| ["1", "ON", "YES", "TRUE"].contains(&value.to_uppercase().as_str());
        Self {
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into()),
            cache: path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home.join("hub")),
            token: text("HF_TOKEN")
                .or(text("HUGGING_FACE_HUB_TOKEN"))
                .or_else(saved_token)
                .map(|token| token.trim().to_owned())
                .filter(|token| !token.is_empty() && !text("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_on)),
            offline: text("HF_HUB_OFFLINE").or(text("TRANSFORMERS_OFFLINE")).is_some_and(is_on),
            proxies: Proxies::from_env(),
            first_pause: Duration::from_millis(500),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Model,
    DataSet,
}

impl Kind {
    /// What the cache and the hub's addresses call these repositories.
    const fn plural(self) -> &'static str {
        match self {
            Self::Model => "models",
            Self::DataSet => "datasets",
        }
    }

    const fn noun(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::DataSet => "data set",
        }
    }

    /// The setting that names a revision.
    const fn revision_field(self) -> &'static str {
        match self {
            Self::Model => "model.revision",
            Self::DataSet => "data.source",
        }
    }
}

/// One commit of a repository on the hub.
#[derive(Debug)]
pub(crate) struct Snapshot {
    client: Client,
    repository: PathBuf,
    locks: PathBuf,
    commit: String,
    /// Why the cache is all there is. Once that is known, the hub is not tried again.
    outage: OnceLock<Failure>,
    has_answered: AtomicBool,
    /// The names that the hub did not find, whether or not the cache may keep a note of that.
    absent: Mutex<BTreeSet<String>>,
}

impl Snapshot {
    /// Pins `revision` of a model: by itself if it is a commit, else by the hub, else by the cache.
    pub fn resolve(settings: HubSettings, id: &str, revision: &str) -> Result<Self> {
        let mut snapshot = Self::unresolved(settings, Kind::Model, id, revision)?;
        if !is_commit(revision) {
            let look_up = |client: &Client, patience| Ok(client.look_up(revision, CONFIG, patience)?.commit);
            snapshot.commit = snapshot.pin(revision, CONFIG, look_up)?;
        }
        Ok(snapshot)
    }

    fn unresolved(settings: HubSettings, kind: Kind, id: &str, revision: &str) -> Result<Self> {
        if !files::stays_inside(revision) {
            return Err(Diagnostic::new(format!("`{revision}` is not a revision"), "name a branch, a tag or a commit")
                .in_field(kind.revision_field()));
        }
        let name = format!("{}--{}", kind.plural(), id.replace('/', "--"));
        let offline = || Failure::Unreachable("HF_HUB_OFFLINE is set".to_owned());
        Ok(Self {
            client: Client::new(&settings, kind, id),
            repository: settings.cache.join(&name),
            locks: settings.cache.join(".locks").join(&name),
            commit: revision.to_owned(),
            outage: if settings.offline { offline().into() } else { OnceLock::new() },
            has_answered: AtomicBool::new(false),
            absent: Mutex::default(),
        })
    }

    /// The commit of the branch or tag `revision`: as a `request` for `what` gives it, or else as the cache has it.
    fn pin(
        &self,
        revision: &str,
        what: &str,
        request: impl FnOnce(&Client, Patience) -> Result<String, Failure>,
    ) -> Result<String> {
        let reference = self.repository.join("refs").join(revision);
        let cached =
            files::read_text(&reference).ok().map(|text| text.trim().to_owned()).filter(|text| is_commit(text));
        match self.ask(request) {
            Ok(commit) => {
                if cached.as_ref() != Some(&commit) {
                    // The reference only serves later runs without a network, so a read-only cache is no fault.
                    let _ = replace(&reference, |staged| fs::write(staged, &commit));
                }
                Ok(commit)
            }
            Err(failure) => {
                cached.filter(|_| failure.allows_cache()).ok_or_else(|| self.client.explain(failure, what, revision))
            }
        }
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn folder(&self) -> PathBuf {
        self.repository.join("snapshots").join(&self.commit)
    }

    /// Why `what` could not be fetched, if the cache is all there is.
    pub fn outage(&self, what: &str) -> Option<Diagnostic> {
        self.outage.get().map(|failure| self.client.explain(failure.clone(), what, &self.commit))
    }

    /// Puts the file into [`Self::folder`], unless the commit has none or the cache is all there is.
    pub fn fetch(&self, name: &str, progress: &dyn Fn(Progress)) -> Result<()> {
        self.fetch_all(&[name], progress)
    }

    /// As [`Self::fetch`], for several files at once.
    pub fn fetch_all(&self, names: &[&str], progress: &dyn Fn(Progress)) -> Result<()> {
        let remotes = download::in_parallel(names, CONNECTIONS, |name| self.look_up(name))?;
        let files = names.iter().zip(remotes).filter_map(|(name, remote)| Some((*name, remote?)));
        self.store(&Vec::from_iter(files), progress)
    }

    /// `None` if there is nothing to download.
    fn look_up(&self, name: &str) -> Result<Option<Remote>> {
        let absence = |commit: &str| self.repository.join(".no_exist").join(commit).join(name);
        if self.folder().join(name).is_file() || absence(&self.commit).exists() || self.absent().contains(name) {
            return Ok(None);
        }
        match self.ask(|client, patience| client.look_up(&self.commit, name, patience)) {
            Ok(remote) => Ok(Some(Remote { commit: self.commit.clone(), ..remote })),
            Err(Failure::Absent { commit }) if name != CONFIG => {
                // Without the note, the next run merely asks again.
                let _ = commit.map(|commit| replace(&absence(&commit), |staged| fs::write(staged, "")));
                self.absent().insert(name.to_owned());
                Ok(None)
            }
            // A download that breaks off between two files must not pass for a model that lacks the second.
            Err(failure) if failure.allows_cache() && !self.has_answered() => Ok(None),
            Err(failure) => Err(self.client.explain(failure, name, &self.commit)),
        }
    }

    fn has_answered(&self) -> bool {
        self.has_answered.load(Ordering::Relaxed)
    }

    fn absent(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.absent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ask<T>(&self, request: impl FnOnce(&Client, Patience) -> Result<T, Failure>) -> Result<T, Failure> {
        if let Some(failure) = self.outage.get() {
            return Err(failure.clone());
        }
        let patience = if self.has_answered() { Patience::Full } else { Patience::WhileBusy };
        let answer = request(&self.client, patience);
        match &answer {
            Err(failure) if failure.allows_cache() => _ = self.outage.set(failure.clone()),
            _ => self.has_answered.store(true, Ordering::Relaxed),
        }
        answer
    }
}

/// Makes a file under another name and moves it into place, so that no reader sees half of it.
fn replace(path: &Path, make: impl FnMut(&Path) -> io::Result<()>) -> io::Result<()> {
    let folder = path.parent().ok_or(ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    Ok(tempfile::Builder::new().make_in(folder, make)?.persist(path)?)
}

fn is_commit(revision: &str) -> bool {
    [40, 64].contains(&revision.len()) && revision.bytes().all(|digit| digit.is_ascii_hexdigit())
}
