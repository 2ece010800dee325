//! A model's files, in a folder or on the hub.

pub(crate) mod experts;
mod export;
mod rows;
mod shards;
mod weights;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ftc_ir::job::{AddedTokens, ModelSource};
use ftc_ir::{Diagnostic, Result};

use crate::file_names::{ADAPTER_CONFIG, CONFIG};
#[cfg(feature = "hub")]
use crate::hub::{HubSettings, Snapshot};
use crate::{Progress, files};
pub use experts::{Stored, as_stored};
pub use shards::{SHARD_BYTES, ShardWriter, Shards};

const MOST_CONFIG_BYTES: usize = 4 << 20;
/// In a multimodal model's config, the key of its language model's.
const TEXT_CONFIG: &str = "text_config";
/// The name of a model's weights when they are in one file.
const WEIGHTS_FILE: &str = "model.safetensors";

#[derive(Debug)]
pub struct ModelFiles {
    source: ModelSource,
    /// The model's folder, or its snapshot in the hub's cache.
    folder: PathBuf,
    /// Special tokens that its tokenizer is to have.
    pub(crate) added_tokens: Vec<String>,
    /// Names such as `eos_token`, with the tokens that are to take those roles.
    pub(crate) roles: Vec<(String, String)>,
    #[cfg(feature = "hub")]
    snapshot: Option<Snapshot>,
}

/// A model's `config.json`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub text: String,
    /// Where it lies, for diagnostics.
    pub place: String,
    pub fingerprint: String,
}

impl ModelFiles {
    /// The model that a spec names: the folder `source` if there is one, else the hub's model with that id.
    pub fn locate(root: &Path, source: &str, revision: Option<&str>) -> Result<Self> {
        Self::find(root, source, revision, Self::on_default_hub)
    }

    /// Like [`Self::locate`], with the hub's settings given instead of read from the environment.
    #[cfg(feature = "hub")]
    pub fn locate_with(root: &Path, source: &str, revision: Option<&str>, hub: &HubSettings) -> Result<Self> {
        Self::find(root, source, revision, |id, revision| Self::on_hub(hub.clone(), id, revision))
    }

    /// The model that a plan names.
    pub fn open(root: &Path, source: &ModelSource) -> Result<Self> {
        match source {
            ModelSource::Folder(folder) => Self::in_folder(root, folder),
            ModelSource::Hub { id, revision } => Self::on_default_hub(id, revision),
        }
    }

    fn find(
        root: &Path,
        source: &str,
        revision: Option<&str>,
        on_hub: impl FnOnce(&str, &str) -> Result<Self>,
    ) -> Result<Self> {
        let path = root.join(source);
        let found = if path.exists() || !is_hub_id(source) {
            let model = Self::in_folder(root, source);
            if let (Ok(_), Some(revision)) = (&model, revision) {
                return Err(Diagnostic::new(
                    format!("`{source}` is a folder, so it has no revision `{revision}`"),
                    "remove `revision`, or name the model by its hub id",
                )
                .in_field("model.revision"));
            }
            model
        } else {
            on_hub(source, revision.unwrap_or("main")).map_err(|mut error| {
                if let Some(near) = nearest_model_folder(&path) {
                    let meant = Path::new(source).with_file_name(near);
                    error.remedy = format!("did you mean the folder `{}`? If not, {}", meant.display(), error.remedy);
                }
                error
            })
        };
        found.map_err(|error| if error.field.is_some() { error } else { error.in_field("model.source") })
    }

    fn in_folder(root: &Path, source: &str) -> Result<Self> {
        let folder = root.join(source);
        if folder.is_file() {
            return Err(Diagnostic::new(
                format!("{} is a file, not a model folder", folder.display()),
                "name the folder that holds config.json and the weights",
            ));
        }
        if !folder.is_dir() {
            let remedy = match nearest_model_folder(&folder) {
                Some(near) => format!("did you mean `{}`?", Path::new(source).with_file_name(near).display()),
                None => "name a folder, relative to the spec's, or a hub id of the form `owner/name`".to_owned(),
            };
            return Err(Diagnostic::new(format!("there is no model folder {}", folder.display()), remedy));
        }
        Ok(Self {
            source: ModelSource::Folder(source.to_owned()),
            folder,
            added_tokens: Vec::new(),
            roles: Vec::new(),
            #[cfg(feature = "hub")]
            snapshot: None,
        })
    }

    #[cfg(feature = "hub")]
    fn on_hub(settings: HubSettings, id: &str, revision: &str) -> Result<Self> {
        if !is_hub_id(id) {
            return Err(Diagnostic::new(format!("`{id}` is not a hub id"), "write it as `owner/name`"));
        }
        let snapshot = Snapshot::resolve(settings, id, revision)?;
        let source = ModelSource::Hub { id: id.to_owned(), revision: snapshot.commit().to_owned() };
        Ok(Self {
            source,
            folder: snapshot.folder(),
            added_tokens: Vec::new(),
            roles: Vec::new(),
            snapshot: Some(snapshot),
        })
    }

    #[cfg(feature = "hub")]
    fn on_default_hub(id: &str, revision: &str) -> Result<Self> {
        Self::on_hub(HubSettings::from_env(), id, revision)
    }

    #[cfg(not(feature = "hub"))]
    fn on_default_hub(id: &str, _revision: &str) -> Result<Self> {
        Err(Diagnostic::new(
            format!("there is no folder `{id}`, and this ftc was built without the hub"),
            "name a model folder, or build ftc with its `hub` feature",
        ))
    }

    /// The model with these special tokens in its tokenizer, as it encodes text and as it is exported.
    pub fn with_tokens(self, tokens: &[String]) -> Self {
        Self { added_tokens: tokens.to_vec(), ..self }
    }

    /// The same for tokens that take a role, such as `eos_token`.
    pub fn with_roles(self, roles: &BTreeMap<String, String>) -> Self {
        let role = |name: &str| Some((name.to_owned(), roles.get(name)?.clone()));
        Self { roles: AddedTokens::ROLES.into_iter().filter_map(role).collect(), ..self }
    }

    /// Those of the roles and then the others, which is the order in which new ones get their ids.
    pub(crate) fn special_tokens(&self) -> Vec<String> {
        self.roles.iter().map(|(_, token)| token).chain(&self.added_tokens).cloned().collect()
    }

    /// What a plan records. A hub model is pinned to its commit.
    pub fn source(&self) -> ModelSource {
        self.source.clone()
    }

    pub fn config(&self) -> Result<Config> {
        let path = self.config_path()?;
        let text = files::read_text_within(&path, MOST_CONFIG_BYTES)?;
        let fingerprint = files::fingerprint(blake3::hash(text.as_bytes()));
        Ok(Config { text, place: path.display().to_string(), fingerprint })
    }

    fn config_path(&self) -> Result<PathBuf> {
        self.file(CONFIG)?.ok_or_else(|| {
            let remedy = if self.at_hand(ADAPTER_CONFIG).is_some() {
                "this is an adapter: name its base model as the source, and this folder as `init_from`"
            } else {
                "name a model saved by transformers, with config.json beside its weights"
            };
            self.lacks(CONFIG, remedy)
        })
    }

    /// A small file, fetched if need be; `None` if the model has none.
    pub(crate) fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        self.fetch(name, &|_| ())
    }

    /// A small JSON file; empty if the model has none.
    pub(crate) fn settings(&self, name: &str) -> Result<files::Object> {
        self.file(name)?.map_or_else(|| Ok(files::Object::new()), |path| files::read_object(&path))
    }

    /// The settings in `config.json`, with those of a multimodal model's language model where it has none of its own.
    pub(crate) fn language_settings(&self) -> Result<files::Object> {
        let mut config = self.settings(CONFIG)?;
        let mut settings = config.get(TEXT_CONFIG).and_then(|text| text.as_object()).cloned().unwrap_or_default();
        config.retain(|key, value| !value.is_null() || !settings.contains_key(key));
        settings.extend(config);
        Ok(settings)
    }

    pub(crate) fn is_multimodal(&self) -> Result<bool> {
        Ok(self.settings(CONFIG)?.get(TEXT_CONFIG).is_some_and(|text| text.is_object()))
    }

    fn at_hand(&self, name: &str) -> Option<PathBuf> {
        Some(self.folder.join(name)).filter(|path| path.is_file())
    }

    #[cfg_attr(not(feature = "hub"), expect(unused_variables))]
    fn fetch(&self, name: &str, progress: &dyn Fn(Progress)) -> Result<Option<PathBuf>> {
        #[cfg(feature = "hub")]
        if let Some(snapshot) = &self.snapshot {
            snapshot.fetch(name, progress)?;
        }
        Ok(self.at_hand(name))
    }

    /// The diagnostic for a file that is needed and was not found.
    pub(crate) fn lacks(&self, what: &str, remedy: &str) -> Diagnostic {
        #[cfg(feature = "hub")]
        if let Some(outage) = self.snapshot.as_ref().and_then(|snapshot| snapshot.outage(what)) {
            return outage;
        }
        let model = match &self.source {
            ModelSource::Folder(_) => self.folder.display().to_string(),
            ModelSource::Hub { id, .. } => id.clone(),
        };
        Diagnostic::new(format!("the model {model} has no {what}"), remedy).in_field("model.source")
    }
}

/// `name` or `owner/name`, by the hub's rules for each part.
pub(crate) fn is_hub_id(source: &str) -> bool {
    let is_part = |part: &str| {
        !part.is_empty()
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
            && !part.starts_with(['.', '-'])
            && !part.ends_with(['.', '-'])
    };
    source.splitn(2, '/').all(is_part) && !source.contains("--") && !source.contains("..")
}

fn nearest_model_folder(path: &Path) -> Option<String> {
    files::nearest_sibling(path).filter(|near| path.with_file_name(near).join(CONFIG).is_file())
}
