//! Finds the safetensors files of a model.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use ftc_ir::job::ModelSource;
use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use super::export::tokenizer_files;
use super::{GENERATION_CONFIG, ModelFiles, WEIGHTS_FILE, experts};
use crate::tensors::{TensorFiles, TensorInfo};
use crate::{Progress, files};

const INDEX_FILE: &str = "model.safetensors.index.json";
const PICKLES: [&str; 2] = ["pytorch_model.bin", "pytorch_model.bin.index.json"];

impl ModelFiles {
    /// Every tensor's shape and type, from the headers of the weights on this machine; `None` if they are not here.
    pub fn tensor_table(&self) -> Result<Option<BTreeMap<String, TensorInfo>>> {
        if self.at_hand(WEIGHTS_FILE).is_none() {
            let Some(index) = self.at_hand(INDEX_FILE) else { return Ok(None) };
            let shards = shards(&index)?;
            let here = shards.iter().filter(|shard| self.at_hand(shard).is_some()).count();
            // The hub can supply the rest of a download, whereas a folder with only some shards is broken.
            let can_fetch = matches!(self.source, ModelSource::Hub { .. });
            if here == 0 || (can_fetch && here < shards.len()) {
                return Ok(None);
            }
        }
        Ok(Some(self.open_weights(&|_| ())?.into_table()))
    }

    /// The weights, downloaded if need be. The files that an export copies come with them, so that the end of a run
    /// needs no network.
    pub fn weights(&self, progress: &dyn Fn(Progress)) -> Result<TensorFiles> {
        let weights = self.open_weights(progress)?;
        tokenizer_files().chain([GENERATION_CONFIG]).try_for_each(|name| self.file(name).map(drop))?;
        Ok(weights)
    }

    fn open_weights(&self, progress: &dyn Fn(Progress)) -> Result<TensorFiles> {
        let (mut weights, config) = (self.open_files(progress)?, files::read_object(&self.config_path()?)?);
        let model_type = config.get("model_type").and_then(Value::as_str);
        // GPT-2's layers hold floats as `[in, out]`, and codes, like all others, as `[out, in]`.
        weights.join_four_bit(|name| model_type == Some("gpt2") && name != "lm_head.weight")?;
        experts::unfuse(&mut weights, model_type);
        Ok(weights)
    }

    fn open_files(&self, progress: &dyn Fn(Progress)) -> Result<TensorFiles> {
        let known_sharded = self.at_hand(WEIGHTS_FILE).is_none() && self.at_hand(INDEX_FILE).is_some();
        if !known_sharded && let Some(path) = self.fetch(WEIGHTS_FILE, progress)? {
            return TensorFiles::open([path]);
        }
        let Some(index) = self.file(INDEX_FILE)? else { return Err(self.no_weights()) };
        let mut paths = Vec::new();
        for shard in shards(&index)? {
            let remedy = format!("{INDEX_FILE} lists it; copy or download all of the model's shards");
            paths.push(self.fetch(&shard, progress)?.ok_or_else(|| self.lacks(&shard, &remedy))?);
        }
        TensorFiles::open(paths)
    }

    fn no_weights(&self) -> Diagnostic {
        match PICKLES.iter().find(|name| self.has(name)) {
            Some(pickle) => self.lacks(
                &format!("{WEIGHTS_FILE}, only {pickle}"),
                "ftc does not read pickles: load the model in transformers, and `save_pretrained` writes safetensors",
            ),
            None => self.lacks(
                &format!("weights ({WEIGHTS_FILE} or {INDEX_FILE})"),
                "config.json alone is enough to compile; to run, put the weights beside it",
            ),
        }
    }
}

/// The files that an index names.
fn shards(index: &Path) -> Result<BTreeSet<String>> {
    let broken = |cause: String| Diagnostic::new(cause, "copy or download the model again").at(index.display());
    let object = files::read_object(index)?;
    let map = object.get("weight_map").and_then(Value::as_object).filter(|map| !map.is_empty());
    map.ok_or_else(|| broken("the index of the shards has no `weight_map`".into()))?
        .iter()
        .map(|(tensor, file)| match file.as_str() {
            Some(name) if files::stays_inside(name) => Ok(name.to_owned()),
            _ => Err(broken(format!("the index puts `{tensor}` in {file}, which is not a file of the model's folder"))),
        })
        .collect()
}
