//! A verified plan with its place on disk.

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ftc_formats::read_at_most;
use ftc_ir::plan::PlanFile;
use ftc_ir::{Verified, units};
use serde::Deserialize;

use crate::{Error, Event, Outcome, Result, RunOptions, Session, Summary, folder_of};

/// Some ten times the plan of the deepest model, sharded and offloaded.
const MAX_FILE_BYTES: usize = 256 << 20;

/// A compiled job. Every `Plan` has passed the verifier.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) verified: Verified,
    /// The spec's folder, where the plan's paths start.
    pub(crate) root: PathBuf,
}

/// The one field that plans of every version have.
#[derive(Deserialize)]
struct Location {
    root: String,
}

impl Plan {
    /// Reads and verifies a plan file. One of an earlier format version is compiled again, which takes the `compiler`
    /// feature and the model's config.
    pub fn load(file: impl AsRef<Path>) -> Result<Self> {
        let file = file.as_ref();
        let bytes = read_at_most("read the plan", file, MAX_FILE_BYTES)?;
        let read = || {
            let (contents, folder) = (PlanFile::open(&bytes)?, folder_of(file));
            let Location { root } = contents.read()?;
            Self::from_file(&contents, if root == "." { folder.to_owned() } else { folder.join(root) })
        };
        read().map_err(|error| error.at(file.display()))
    }

    /// Verifies the bytes of a plan file, such as those of `include_bytes!`. `root` takes the place of the spec's
    /// folder: the plan's relative paths start there.
    ///
    /// ```
    /// let plan = ftc::Plan::from_bytes(include_bytes!("../examples/embed/job.plan"), "examples/embed")?;
    /// assert_eq!(plan.figures().steps, Some(60));
    /// assert!(ftc::Plan::from_bytes(&plan.to_bytes()[..1000], "").is_err());
    /// # Ok::<(), ftc::Error>(())
    /// ```
    pub fn from_bytes(bytes: &[u8], root: impl AsRef<Path>) -> Result<Self> {
        Self::from_file(&PlanFile::open(bytes)?, root.as_ref().to_owned())
    }

    fn from_file(file: &PlanFile, root: PathBuf) -> Result<Self> {
        #[cfg(feature = "compiler")]
        if file.version < ftc_ir::plan::FORMAT_VERSION {
            return Ok(Self { verified: crate::migrate::migrate(file, &root)?, root });
        }
        Ok(Self { verified: Verified::new(file.plan()?)?, root })
    }

    /// What [`Self::save`] would write into the spec's folder.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.bytes_from(".".to_owned())
    }

    /// `root` leads from the plan file's folder to the spec's.
    fn bytes_from(&self, root: String) -> Vec<u8> {
        ftc_ir::Plan { root, ..(*self.verified).clone() }.to_bytes()
    }

    /// Writes the plan, whole or not at all. It finds its files as long as it keeps its place relative to the spec's
    /// folder.
    pub fn save(&self, file: impl AsRef<Path>) -> Result<()> {
        let file = file.as_ref();
        let folder = &Path::new(".").join(folder_of(file));
        let unwritable = |error| Error::io("write the plan", file, &error);
        let way_to_root = || {
            std::fs::create_dir_all(folder)?;
            let root = Path::new(".").join(&self.root).canonicalize()?;
            let relative = pathdiff::diff_paths(&root, folder.canonicalize()?).unwrap_or(root);
            Ok(if relative.as_os_str().is_empty() { ".".into() } else { relative.to_string_lossy().into_owned() })
        };
        let bytes = self.bytes_from(way_to_root().map_err(unwritable)?);
        if bytes.len() > MAX_FILE_BYTES {
            let cause = format!("the plan is larger than the limit of {}", units::bytes(MAX_FILE_BYTES));
            return Err(Error::new(cause, "adapt and quantize the layers alike, so that they share their code"));
        }
        let write = || {
            let mut draft = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
            draft.write_all(&bytes)?;
            draft.persist(file).map(drop).map_err(std::io::Error::from)
        };
        write().map_err(unwritable)
    }

    /// What the plan trains, on what, and in how much memory, for a person to read.
    pub fn summary(&self) -> Summary<'_> {
        Summary(&self.verified)
    }

    /// The plan's text form, with the rule behind each type, cast and group. `full` spells out what repeats from layer
    /// to layer, and adds every address.
    #[doc(hidden)]
    pub fn explain(&self, full: bool) -> String {
        if full { format!("{:#}", *self.verified) } else { self.verified.to_string() }
    }

    #[cfg(feature = "compiler")]
    #[doc(hidden)]
    pub fn explain_html(&self) -> String {
        ftc_report::web_page(&self.verified)
    }

    #[cfg(feature = "compiler")]
    #[doc(hidden)]
    pub fn explain_kernels(&self) -> Result<String> {
        ftc_report::kernel_table(&self.verified)
    }

    #[doc(hidden)]
    pub fn diff(&self, other: &Self) -> ftc_report::Diff {
        ftc_report::Diff::new([self, other].map(|plan| (&*plan.verified, plan.root.as_path())))
    }

    /// Loads the weights and trains this machine's ranks on the spec's data, as `ftc run` does.
    ///
    /// `observer` may be called from any thread.
    pub fn train(&self, options: &RunOptions, observer: impl Fn(Event) + Sync) -> Result<Outcome> {
        #[cfg(feature = "compiler")]
        self.check_spec_file()?;
        ftc_runtime::train(&self.verified, &self.root, options, &observer)
    }

    /// Loads the weights, for training on the caller's own batches. No data file is read. The plan may have any number
    /// of ranks, but only one node.
    ///
    /// `observer` is called on the caller's thread, during this call and those of the session.
    ///
    /// ```
    /// # let folder = tempfile::tempdir()?;
    /// # let root = folder.path().join("examples/embed");
    /// # std::fs::create_dir_all(&root)?;
    /// # std::os::unix::fs::symlink(std::path::absolute("tests")?, folder.path().join("tests"))?;
    /// # let plan = ftc::Plan::from_bytes(include_bytes!("../examples/embed/job.plan"), root)?;
    /// use std::sync::atomic::Ordering;
    ///
    /// let batch = [ftc::Example::completion(&[3, 4], &[5, 6, 7])];
    /// let mut options = ftc::RunOptions::default();
    /// let mut session = plan.start(&options, |_| ())?;
    /// while let Some(step) = session.step(&batch)? {
    ///     if step.step == 3 {
    ///         // Any thread may do this, and so may a signal handler.
    ///         options.stop.store(true, Ordering::Relaxed);
    ///     }
    /// }
    /// drop(session);
    ///
    /// options.resume = true;
    /// assert_eq!(plan.start(&options, |_| ())?.done_steps(), 3);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn start<'a>(&self, options: &RunOptions, observer: impl FnMut(Event) + Send + 'a) -> Result<Session<'a>> {
        ftc_runtime::start(&self.verified, &self.root, options, Box::new(observer))
    }
}
