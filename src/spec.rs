//! A spec with its place on disk.

use std::path::{Path, PathBuf};

use ftc_compiler::Config;
use ftc_compiler::spec::locate;
use ftc_formats::model::ModelFiles;
use ftc_formats::read_at_most;
use ftc_ir::plan::SpecFile;

use crate::{Error, Result, Setting, folder_of};
use ftc_import::Import;

/// A job, as its user describes it.
#[derive(Clone, Debug)]
pub struct Spec {
    pub(crate) settings: ftc_compiler::Spec,
    /// Where relative paths start.
    pub(crate) root: PathBuf,
    /// What errors call it. Empty once `text` has been changed, so that none points at a line that says otherwise.
    file: String,
    pub(crate) text: String,
    /// The YAML config that it stands for, if any.
    pub(crate) import: Option<Import>,
    /// The regular file that it was read from, as that was then.
    pub(crate) origin: Option<SpecFile>,
    /// The unlearned tokens, where a result that was trained already settles them.
    pub(crate) unlearned: Option<Vec<u32>>,
}

/// The model that a spec names.
pub(crate) struct BaseModel {
    pub files: ModelFiles,
    pub config: Config,
    /// Of the config.
    pub fingerprint: String,
}

impl Spec {
    /// A spec with every default, for a model's folder or hub id. Relative paths start at `root`.
    pub fn new(model: &str, root: impl AsRef<Path>) -> Result<Self> {
        let mut spec = Self::parse("Spec(model: (), data: ())", root)?;
        spec.set("model.source", model)?;
        Ok(spec)
    }

    /// Reads the text of a spec file. Relative paths start at `root`.
    ///
    /// ```
    /// let error = ftc::Spec::parse(r#"Spec(modle: (source: "org/model"))"#, ".").unwrap_err();
    /// assert!(error.remedy.starts_with("did you mean `model`?"));
    /// ```
    pub fn parse(text: &str, root: impl AsRef<Path>) -> Result<Self> {
        Self::named("<spec>".to_owned(), text, root.as_ref())
    }

    fn named(file: String, text: &str, root: &Path) -> Result<Self> {
        let (settings, text, root) = (ftc_compiler::Spec::parse(text, &file)?, text.to_owned(), root.to_owned());
        Ok(Self { settings, root, file, text, import: None, origin: None, unlearned: None })
    }

    /// Sets the field at a path such as `train.optimizer.lr`. An unknown field or a value of the wrong type is refused
    /// here, and leaves the spec as it was. Values are checked against each other when the spec is used.
    ///
    /// ```
    /// use ftc::{Setting, Spec};
    ///
    /// let mut spec = Spec::new("org/model", ".")?;
    /// spec.set("quantize", Setting::ron("Nf4()"))?
    ///     .set("adapter.targets", ["q_proj", "v_proj"])?
    ///     .set("train.optimizer.lr", 1e-4)?
    ///     .set("data.source", "train.jsonl")?;
    /// assert!(spec.set("adapter.rnak", 8).unwrap_err().remedy.starts_with("did you mean `rank`?"));
    /// # Ok::<(), ftc::Error>(())
    /// ```
    pub fn set(&mut self, field: &str, value: impl Into<Setting>) -> Result<&mut Self> {
        (self.text, self.settings) = ftc_compiler::spec::set(&self.text, field, &value.into().0)?;
        self.file.clear();
        Ok(self)
    }

    /// Reads a spec file. Its paths are relative to its folder, or for a pipe to the current one. A `.yml` or `.yaml`
    /// file is imported first.
    pub fn load(file: impl AsRef<Path>) -> Result<Self> {
        let (file, name) = (file.as_ref(), file.as_ref().display().to_string());
        // A shell may give a redirected file, or a here-document, under the name of a descriptor.
        let is_stream = !file.is_file() || file == Path::new("/dev/stdin") || file.starts_with("/dev/fd");
        let root = if is_stream { Path::new("") } else { folder_of(file) };
        let mut spec = if let Some(import) = Import::of_yaml(file)? {
            let (settings, text, root) = (import.0.spec.clone(), import.spec().to_owned(), root.to_owned());
            Self { settings, root, file: name, text, import: Some(import), origin: None, unlearned: None }
        } else {
            let bytes = read_at_most("read the spec", file, ftc_compiler::Spec::MAX_BYTES)?;
            let not_text = |_| Error::new("the spec is not UTF-8 text", "save it as UTF-8").at(file.display());
            Self::named(name, &String::from_utf8(bytes).map_err(not_text)?, root)?
        };
        let name = file.file_name().filter(|_| !is_stream).map(|name| name.to_string_lossy().into_owned());
        spec.origin = name.map(|name| SpecFile { name, fields: spec.field_fingerprints() });
        Ok(spec)
    }

    /// As a spec file would have it.
    #[doc(hidden)]
    pub fn text(&self) -> &str {
        &self.text
    }

    #[doc(hidden)]
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Whether `train.steps` is set, which overrules `train.epochs`.
    #[doc(hidden)]
    pub const fn counts_steps(&self) -> bool {
        self.settings.train.steps.is_some()
    }

    /// The regular file that it was read from.
    #[doc(hidden)]
    pub fn file(&self) -> Option<PathBuf> {
        self.origin.as_ref().map(|origin| self.root.join(&origin.name))
    }

    /// Checks the spec's own values first.
    pub(crate) fn model(&self) -> Result<BaseModel> {
        self.settings.check()?;
        let wanted = &self.settings.model;
        let files = ModelFiles::locate(&self.root, &wanted.source, wanted.revision.as_deref())?;
        let files = files.with_tokens(&wanted.add_tokens).with_roles(&wanted.special_tokens);
        let file = files.config()?;
        let config = Config::parse(&file.text, &file.place)?.with_stored_head(|head| files.holds(head))?;
        Ok(BaseModel { files, config, fingerprint: file.fingerprint })
    }

    /// Points an error about a field at the line that sets it.
    pub(crate) fn place(&self, error: Error) -> Error {
        let (None, Some(field), false) = (&error.place, &error.field, self.file.is_empty()) else { return error };
        if let Some(import) = &self.import {
            let place = import.0.place(field).map_or_else(|| format!("{}, {field}", self.file), str::to_owned);
            return error.at(place);
        }
        match (locate(&self.text, field), field.clone()) {
            (Some((line, span)), field) => error.at(format!("{}:{line}, {field}", self.file)).showing(&self.text, span),
            (None, field) => error.at(format!("{}, {field}", self.file)),
        }
    }
}
