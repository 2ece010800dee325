//! Models and data sets from the hub, kept in the cache that Python's `huggingface_hub` uses.
//!
//! A repository's folder there holds `blobs/ETAG`, links to those in `snapshots/COMMIT/`, the commit of each branch in
//! `refs/`, and an empty file in `.no_exist/COMMIT/` for each name that the commit is known not to have.

mod client;
mod listing;

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use client::{Client, Failure, Remote};
use ftc_ir::{Diagnostic, Result};

use crate::file_names::CONFIG;
use crate::{Progress, files};

/// Where the hub and its cache are. It has no `Debug`, so that the token cannot be printed.
#[derive(Clone)]
pub struct HubSettings {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    /// Use the cache alone.
    pub offline: bool,
}

impl HubSettings {
    /// From `HF_ENDPOINT`, `HF_HUB_CACHE`, `HF_HOME`, `HF_TOKEN`, `HF_TOKEN_PATH` and `HF_HUB_OFFLINE`, or their older
    /// names.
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
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            cache: path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home.join("hub")),
            token: text("HF_TOKEN")
                .or(text("HUGGING_FACE_HUB_TOKEN"))
                .or_else(saved_token)
                .map(|token| token.trim().to_owned())
                .filter(|token| !token.is_empty() && !text("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_on)),
            offline: text("HF_HUB_OFFLINE").or(text("TRANSFORMERS_OFFLINE")).is_some_and(is_on),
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
    /// Why the hub is out of reach. Once that is known, it is not tried again.
    outage: OnceLock<String>,
    has_answered: AtomicBool,
}

impl Snapshot {
    /// Pins `revision` of a model: by itself if it is a commit, else by the hub, else by the cache.
    pub fn resolve(settings: HubSettings, id: &str, revision: &str) -> Result<Self> {
        let mut snapshot = Self::unresolved(settings, Kind::Model, id, revision)?;
        if !is_commit(revision) {
            let answer = snapshot.ask(|client| client.look_up(revision, CONFIG));
            snapshot.commit = snapshot.settle(revision, answer.map(|remote| remote.commit), CONFIG)?;
        }
        Ok(snapshot)
    }

    fn unresolved(settings: HubSettings, kind: Kind, id: &str, revision: &str) -> Result<Self> {
        if !files::stays_inside(revision) {
            return Err(Diagnostic::new(format!("`{revision}` is not a revision"), "name a branch, a tag or a commit")
                .in_field(kind.revision_field()));
        }
        let name = format!("{}--{}", kind.plural(), id.replace('/', "--"));
        Ok(Self {
            client: Client::new(&settings, kind, id),
            repository: settings.cache.join(&name),
            locks: settings.cache.join(".locks").join(&name),
            commit: revision.to_owned(),
            outage: if settings.offline { "HF_HUB_OFFLINE is set".to_owned().into() } else { OnceLock::new() },
            has_answered: AtomicBool::new(false),
        })
    }

    /// The commit of `revision`, given the hub's answer to a request for `what`. As in Python, what is in the cache
    /// serves also when the hub refuses access.
    fn settle(&self, revision: &str, answer: Result<String, Failure>, what: &str) -> Result<String> {
        let reference = self.repository.join("refs").join(revision);
        let cached = if is_commit(revision) {
            self.folder().is_dir().then(|| revision.to_owned())
        } else {
            files::read_text(&reference).ok().map(|text| text.trim().to_owned()).filter(|text| is_commit(text))
        };
        match answer {
            Ok(commit) => {
                if commit != revision && cached.as_ref() != Some(&commit) {
                    // The reference only serves later runs without a network, so a read-only cache is no fault.
                    let _ = replace(&reference, |staged| fs::write(staged, &commit));
                }
                Ok(commit)
            }
            Err(Failure::Unreachable(reason)) => cached.ok_or_else(|| self.client.unreachable(what, &reason)),
            Err(Failure::Absent) => Err(self.client.not_found(revision)),
            // Only the fault of a revision names a field.
            Err(Failure::Refused(diagnostic)) => cached.filter(|_| diagnostic.field.is_none()).ok_or(diagnostic),
        }
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn folder(&self) -> PathBuf {
        self.repository.join("snapshots").join(&self.commit)
    }

    /// Why `what` could not be fetched, if the hub is out of reach.
    pub fn outage(&self, what: &str) -> Option<Diagnostic> {
        self.outage.get().map(|reason| self.client.unreachable(what, reason))
    }

    /// Puts the file into [`Self::folder`], unless the commit has none or the cache is all there is.
    pub fn fetch(&self, name: &str, progress: &dyn Fn(Progress)) -> Result<()> {
        let absence = self.repository.join(".no_exist").join(&self.commit).join(name);
        if self.folder().join(name).is_file() || absence.exists() {
            return Ok(());
        }
        match self.ask(|client| client.look_up(&self.commit, name)) {
            Ok(remote) => self.store(name, &remote, progress),
            Err(Failure::Absent) if name == CONFIG => Err(self.client.not_found(&self.commit)),
            Err(Failure::Absent) => {
                // Without the note, the next run merely asks again.
                let _ = replace(&absence, |staged| fs::write(staged, ""));
                Ok(())
            }
            // A download that breaks off between two files must not pass for a model that lacks the second.
            Err(Failure::Unreachable(reason)) if self.has_answered.load(Ordering::Relaxed) => {
                Err(self.client.unreachable(name, &reason))
            }
            Err(Failure::Unreachable(_)) => Ok(()),
            Err(Failure::Refused(diagnostic)) => Err(diagnostic),
        }
    }

    fn ask<T>(&self, request: impl FnOnce(&Client) -> Result<T, Failure>) -> Result<T, Failure> {
        if let Some(reason) = self.outage.get() {
            return Err(Failure::Unreachable(reason.clone()));
        }
        let answer = request(&self.client);
        if let Err(Failure::Unreachable(reason)) = &answer {
            self.outage.get_or_init(|| reason.clone());
        } else {
            self.has_answered.store(true, Ordering::Relaxed);
        }
        answer
    }

    fn store(&self, name: &str, remote: &Remote, progress: &dyn Fn(Progress)) -> Result<()> {
        let blobs = self.repository.join("blobs");
        let blob = blobs.join(&remote.etag);
        let unwritable = |error| {
            Diagnostic::io("write to", &self.repository, &error)
                .with_remedy("make room in the hub's cache and allow writing to it, or set HF_HOME to another folder")
        };
        fs::create_dir_all(&blobs).and_then(|()| fs::create_dir_all(&self.locks)).map_err(unwritable)?;
        let lock = File::create(self.locks.join(format!("{}.lock", remote.etag))).map_err(unwritable)?;
        // Some network file systems have no locks, and must still be usable by one process.
        lock.lock()
            .or_else(|error| if error.kind() == ErrorKind::Unsupported { Ok(()) } else { Err(error) })
            .map_err(unwritable)?;
        if !blob.is_file() {
            let partial = blobs.join(format!("{}.incomplete", remote.etag));
            let mut file = OpenOptions::new().create(true).append(true).open(&partial).map_err(unwritable)?;
            self.client.download(&self.commit, name, remote.size, &mut file, progress).map_err(unwritable)??;
            file.sync_all().and_then(|()| fs::rename(&partial, &blob)).map_err(unwritable)?;
        }
        let target = format!("{}blobs/{}", "../".repeat(1 + Path::new(name).components().count()), remote.etag);
        replace(&self.folder().join(name), |staged| {
            std::os::unix::fs::symlink(&target, staged).or_else(|_| fs::copy(&blob, staged).map(drop))
        })
        .map_err(unwritable)
    }
}

/// Makes a file under another name and moves it into place, so that no reader sees half of it.
fn replace(path: &Path, make: impl FnMut(&Path) -> io::Result<()>) -> io::Result<()> {
    let folder = path.parent().ok_or(ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    Ok(tempfile::Builder::new().make_in(folder, make)?.persist(path)?)
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|digit| digit.is_ascii_hexdigit())
}
