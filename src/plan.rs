//! A verified plan with its place on disk.

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ftc_ir::{Result, Verified};

use crate::{Error, Observer, Outcome, Prompt, RunOptions, Summary, folder_of};

/// A compiled job. Every `Plan` has passed the verifier.
#[derive(Debug)]
pub struct Plan {
    pub(crate) verified: Verified,
    /// The spec's folder, where the plan's paths start.
    pub(crate) root: PathBuf,
}

impl Plan {
    /// Reads and verifies a plan file.
    pub fn load(file: &Path) -> Result<Self> {
        let bytes = std::fs::read(file).map_err(|error| Error::io("read the plan", file, &error))?;
        let verified =
            ftc_ir::Plan::from_bytes(&bytes).and_then(Verified::new).map_err(|error| error.at(file.display()))?;
        let root = if verified.root == "." { folder_of(file).to_owned() } else { folder_of(file).join(&verified.root) };
        Ok(Self { verified, root })
    }

    /// Writes the plan, whole or not at all. It finds its files as long as it keeps its place relative to the spec's
    /// folder.
    pub fn save(&self, file: &Path) -> Result<()> {
        let write = || {
            let folder = &Path::new(".").join(folder_of(file));
            std::fs::create_dir_all(folder)?;
            let root = Path::new(".").join(&self.root).canonicalize()?;
            let relative = pathdiff::diff_paths(&root, folder.canonicalize()?).unwrap_or(root);
            let root =
                if relative.as_os_str().is_empty() { ".".into() } else { relative.to_string_lossy().into_owned() };
            let mut draft = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
            draft.write_all(&ftc_ir::Plan { root, ..(*self.verified).clone() }.to_bytes())?;
            draft.persist(file).map(drop).map_err(std::io::Error::from)
        };
        write().map_err(|error| Error::io("write the plan", file, &error))
    }

    /// What the plan trains, on what, and in how much memory.
    pub fn summary(&self) -> Summary<'_> {
        Summary(&self.verified)
    }

    /// The plan's text form, with the rule behind each type, cast and group. `full` spells out what repeats from layer
    /// to layer, and adds every address.
    pub fn explain(&self, full: bool) -> String {
        if full { format!("{:#}", *self.verified) } else { self.verified.to_string() }
    }

    /// The machines that the plan runs on, each as one process.
    pub fn nodes(&self) -> usize {
        self.verified.target.nodes
    }

    /// Loads the weights and trains this machine's ranks.
    pub fn train(&self, options: &RunOptions, observer: Observer) -> Result<Outcome> {
        ftc_runtime::train(&self.verified, &self.root, options, observer)
    }

    /// The reply of the model that the plan's run left in its output folder.
    pub fn generate(&self, prompt: &Prompt, options: &RunOptions, observer: Observer) -> Result<String> {
        ftc_runtime::generate(&self.verified, &self.root, prompt, options, observer)
    }
}
