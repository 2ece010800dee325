//! What is known of kernels on one model of card, kept on disk so that later runs start at once.

use std::io::Write;
use std::path::PathBuf;

use crate::DeviceContext;

pub(super) struct Verdicts {
    folder: PathBuf,
    /// The card, the driver and the libraries.
    machine: String,
}

impl Verdicts {
    pub fn new(DeviceContext { card, compiler, blas, cuda, .. }: &DeviceContext) -> Self {
        let machine =
            format!("{} sm_{}, {cuda}, {}, {}", card.name, card.architecture, compiler.version, blas.version());
        Self { folder: compiler.folder.join("verdicts"), machine }
    }

    /// `subject` holds all else that the verdict depends on.
    fn path(&self, subject: &str) -> PathBuf {
        self.folder.join(&blake3::hash(format!("{}\n{subject}", self.machine).as_bytes()).to_hex()[..32])
    }

    pub fn get(&self, subject: &str) -> Option<String> {
        std::fs::read_to_string(self.path(subject)).ok()
    }

    /// A cache that cannot be written costs only time.
    pub fn put(&self, subject: &str, verdict: &str) {
        let store = || -> std::io::Result<()> {
            std::fs::create_dir_all(&self.folder)?;
            let mut draft = tempfile::NamedTempFile::new_in(&self.folder)?;
            draft.write_all(verdict.as_bytes())?;
            draft.persist(self.path(subject)).map(drop).map_err(Into::into)
        };
        _ = store();
    }
}
