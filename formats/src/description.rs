//! A description is the small files beside trained weights: configs, tokenizer and chat template. A run writes one as
//! it starts, and its checkpoints, exports and merges all get copies of that.

use std::path::Path;

use ftc_ir::job::ModelSource;
use ftc_ir::{Diagnostic, Result};

use crate::file_names::{ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, PROCESSOR_FILES, TOKENIZER_FILE, text_files};
use crate::files;
use crate::model::ModelFiles;
use crate::text::TextCodec;

/// The `config.json` for an adapter's merges. Under that name, `transformers` would take the folder for a model.
const MODEL_CONFIG: &str = ".ftc-config.json";

pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    text_files().chain([CONFIG, MODEL_CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG]).chain(PROCESSOR_FILES)
}

/// Turns the folder of a model's and an adapter's files into an adapter's description.
pub fn hide_model_config(folder: &Path) -> Result<()> {
    crate::owned::rename(&folder.join(CONFIG), &folder.join(MODEL_CONFIG))
}

/// Whether `folder` has all that describes the whole model.
pub fn is_whole(folder: &Path) -> bool {
    folder.join(if folder.join(ADAPTER_CONFIG).exists() { MODEL_CONFIG } else { CONFIG }).is_file()
}

fn copy_as(from: &Path, to: &Path, new_name: impl Fn(&'static str) -> Option<&'static str>) -> Result<()> {
    let mut present = names().filter(|name| from.join(name).is_file());
    present.try_for_each(|name| new_name(name).map_or(Ok(()), |new| files::copy(&from.join(name), &to.join(new))))
}

pub fn copy(from: &Path, to: &Path) -> Result<()> {
    copy_as(from, to, Some)
}

/// Makes `to` a copy of `from`, but for the adapter's config, which says where the base lies now.
pub fn restore(from: &Path, to: &Path) -> Result<()> {
    let restored = |name| Some(name).filter(|name| *name != ADAPTER_CONFIG);
    names().filter_map(restored).try_for_each(|name| crate::owned::remove_file(&to.join(name)))?;
    copy_as(from, to, restored)
}

/// Copies what describes the whole model, even if `from` is an adapter's, and opens the copy.
pub fn copy_for_model(from: &Path, to: &Path) -> Result<ModelFiles> {
    copy_as(from, to, |name| match name {
        ADAPTER_CONFIG => None,
        MODEL_CONFIG => Some(CONFIG),
        other => Some(other),
    })?;
    ModelFiles::open(to, &ModelSource::Folder(".".to_owned()))
}

/// Makes the model in `folder` one whose head has a weight of its own.
pub fn untie_head(folder: &Path) -> Result<()> {
    let mut config = files::read_object(&folder.join(CONFIG))?;
    config.insert("tie_word_embeddings".to_owned(), false.into());
    // LFM2's own key takes precedence, and some readers of a multimodal model look in its language model's config.
    config.get_mut("tie_embedding").into_iter().for_each(|tied| *tied = false.into());
    if let Some(text) = config.get_mut("text_config").and_then(|text| text.as_object_mut()) {
        text.insert("tie_word_embeddings".to_owned(), false.into());
    }
    files::write_json(&folder.join(CONFIG), &config.into())
}

/// The tokenizer and chat template in `folder`, if it has a tokenizer.
pub fn codec(folder: &Path) -> Result<Option<TextCodec>> {
    if !folder.join(TOKENIZER_FILE).exists() {
        return Ok(None);
    }
    let scratch = tempfile::tempdir().map_err(|error| Diagnostic::io("write to", &std::env::temp_dir(), &error))?;
    let model = copy_for_model(folder, scratch.path())?;
    TextCodec::load(&model, folder, None).map(Some).map_err(|error| error.at(folder.display()))
}
