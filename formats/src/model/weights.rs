//! Finds the files of a model's weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use ftc_ir::dialect::Dialect;
use ftc_ir::job::ModelSource;
use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use super::{ModelFiles, WEIGHTS_FILE, experts};
use crate::file_names::{CONFIG, GENERATION_CONFIG, text_files};
use crate::tensors::{TensorFiles, TensorInfo};
use crate::{Progress, files};

/// The file of all the weights or the index of their shards, in the order that transformers prefers.
const LAYOUTS: [&str; 4] =
    [WEIGHTS_FILE, "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];
const INDEX_ENDING: &str = ".index.json";

impl ModelFiles {
    /// Every tensor's shape and type, from the headers of the weights on this machine; `None` if they are not here.
    pub fn tensor_table(&self, dialect: &Dialect) -> Result<Option<BTreeMap<String, TensorInfo>>> {
        let Some(first) = self.weights_at_hand() else { return Ok(None) };
        if first.ends_with(INDEX_ENDING) {
            let shards = shards(&self.folder.join(first))?;
            let here = shards.iter().filter(|shard| self.at_hand(shard).is_some()).count();
            // The hub can supply the rest of a download, whereas a folder with only some shards is broken.
            let can_fetch = matches!(self.source, ModelSource::Hub { .. });
            if here == 0 || (can_fetch && here < shards.len()) {
                return Ok(None);
            }
        }
        Ok(Some(self.open_weights(dialect, &|_| ())?.into_table()))
    }

    /// Whether the weights have this tensor, as far as their index or the files on this machine tell.
    pub fn holds(&self, tensor: &str) -> Result<bool> {
        match self.settings(LAYOUTS[1])?.get("weight_map") {
            Some(places) => Ok(places.get(tensor).is_some()),
            None => Ok(self.tensor_table(&Dialect::default())?.is_some_and(|table| table.contains_key(tensor))),
        }
    }

    /// The weights, downloaded if need be. The files that an export copies come with them, so that the end of a run
    /// needs no network.
    pub fn weights(&self, dialect: &Dialect, progress: &dyn Fn(Progress)) -> Result<TensorFiles> {
        let weights = self.open_weights(dialect, progress)?;
        let small = text_files().chain([CONFIG, GENERATION_CONFIG]).chain(self.processor_files()?.iter().copied());
        self.fetch_all(&Vec::from_iter(small), &|_| ())?;
        Ok(weights)
    }

    fn open_weights(&self, dialect: &Dialect, progress: &dyn Fn(Progress)) -> Result<TensorFiles> {
        let mut weights = self.open_files(progress)?;
        weights.join_fp8(|| self.fp8_block())?;
        weights.join_four_bit(|name| dialect.transposes(name))?;
        weights.join_mxfp4()?;
        experts::unfuse(&mut weights, dialect);
        Ok(weights)
    }

    /// The rows and columns of FP8 weights that share a scale.
    fn fp8_block(&self) -> Result<[usize; 2]> {
        let config = Value::from(self.settings(CONFIG)?);
        let given = &config["quantization_config"]["weight_block_size"];
        match serde_json::from_value::<Option<[usize; 2]>>(given.clone()) {
            Ok(None) => Ok([128; 2]),
            Ok(Some(block)) if !block.contains(&0) => Ok(block),
            _ => {
                let cause = format!("`weight_block_size` is {given}, not two sizes");
                let remedy = "restore the model's original config.json";
                Err(Diagnostic::new(cause, remedy).at(self.folder.join(CONFIG).display()))
            }
        }
    }

    fn open_files(&self, progress: &dyn Fn(Progress)) -> Result<TensorFiles> {
        for name in self.weights_at_hand().into_iter().chain(LAYOUTS) {
            let Some(path) = self.fetch(name, progress)? else { continue };
            if !name.ends_with(INDEX_ENDING) {
                return TensorFiles::open([path]);
            }
            let remedy = format!("{name} lists it; copy or download all of the model's shards");
            let shards = shards(&path)?;
            self.fetch_all(&Vec::from_iter(shards.iter().map(String::as_str)), progress)?;
            let find = |shard: &String| self.at_hand(shard).ok_or_else(|| self.lacks(shard, &remedy));
            return TensorFiles::open(shards.iter().map(find).collect::<Result<Vec<_>>>()?);
        }
        Err(self.lacks(
            &format!("weights ({WEIGHTS_FILE}, pytorch_model.bin, or an index of their shards)"),
            "config.json alone is enough to compile; to run, put the weights beside it",
        ))
    }

    /// Downloads several files at once, if the model is on the hub.
    #[cfg_attr(not(feature = "hub"), expect(unused_variables))]
    fn fetch_all(&self, names: &[&str], progress: &dyn Fn(Progress)) -> Result<()> {
        #[cfg(feature = "hub")]
        if let Some(snapshot) = &self.snapshot {
            snapshot.fetch_all(names, progress)?;
        }
        Ok(())
    }

    fn weights_at_hand(&self) -> Option<&'static str> {
        LAYOUTS.into_iter().find(|name| self.at_hand(name).is_some())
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
