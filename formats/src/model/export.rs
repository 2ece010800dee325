//! The files that go beside exported weights.

use std::path::Path;

use ftc_ir::dialect::{Dialect, RopeKeys};
use ftc_ir::{DType, Diagnostic, Result};
use serde_json::{Value, json};

use super::{ModelFiles, TEXT_CONFIG};
use crate::file_names::{CONFIG, GENERATION_CONFIG, PROCESSOR_FILES};
use crate::files::{self, Object};

/// Rope settings that transformers 4 reads from the top level, and 5 from `rope_parameters`.
const TOP_LEVEL_ROPE: [&str; 2] = ["rope_theta", "partial_rotary_factor"];

impl ModelFiles {
    /// Copies `generation_config.json`, if the model has one, into the folder `dest`.
    pub fn copy_generation_config(&self, dest: &Path) -> Result<()> {
        self.copy(GENERATION_CONFIG, dest)
    }

    /// Writes `config.json` into the folder `dest`, for plain weights of type `dtype`, so that transformers 4 and 5
    /// read the same model from it. `grown` is the size of the vocabulary, if it has changed.
    pub fn write_config(&self, dest: &Path, dialect: &Dialect, dtype: DType, grown: Option<usize>) -> Result<()> {
        let name = match dtype {
            DType::F32 => "float32",
            DType::Bf16 => "bfloat16",
            DType::F16 => "float16",
            DType::Index | DType::Route | DType::U8 => {
                return Err(Diagnostic::bug(format!("a model cannot be exported as {dtype}")));
            }
        };
        let mut config = files::read_object(&self.config_path()?)?;
        config.shift_remove("quantization_config");
        if let Some(text) = config.get_mut(TEXT_CONFIG).and_then(Value::as_object_mut) {
            ["dtype", "torch_dtype"].into_iter().for_each(|key| replace(text, key, name));
            grown.into_iter().for_each(|size| grow(text, size));
        } else {
            grown.into_iter().for_each(|size| grow(&mut config, size));
        }
        config.insert("dtype".into(), name.into());
        config.insert("torch_dtype".into(), name.into());
        spell_rope_both_ways(&mut config, dialect);
        // transformers 5 saves this family's count under a name that version 4 does not read.
        if config.get("model_type").is_some_and(|family| family == "qwen3_moe")
            && let Some(count) = config.get("num_local_experts").cloned()
        {
            config.entry("num_experts").or_insert(count);
        }
        // Older versions of transformers record the folder that the model was loaded from.
        config.shift_remove("_name_or_path");
        files::write_json(&dest.join(CONFIG), &config.into())
    }

    /// The names that the files of its processor may have, if it is multimodal.
    pub(crate) fn processor_files(&self) -> Result<&'static [&'static str]> {
        Ok(if self.is_multimodal()? { &PROCESSOR_FILES } else { &[] })
    }

    /// Copies content only: a file in the hub's cache is a link, and may be read-only.
    pub(crate) fn copy(&self, name: &str, dest: &Path) -> Result<()> {
        let Some(path) = self.file(name)? else { return Ok(()) };
        files::copy(&path, &dest.join(name))
    }
}

/// Changes a key only if it is there.
fn replace(config: &mut Object, key: &str, value: impl Into<Value>) {
    if let Some(old) = config.get_mut(key) {
        *old = value.into();
    }
}

fn grow(config: &mut Object, vocabulary: usize) {
    config.insert("vocab_size".to_owned(), vocabulary.into());
    replace(config, "vocab_size_per_layer_input", vocabulary);
}

fn spell_rope_both_ways(config: &mut Object, dialect: &Dialect) {
    let older_keys = match &dialect.rope_keys {
        RopeKeys::Usual => TOP_LEVEL_ROPE,
        RopeKeys::Renamed(keys) => keys.each_ref().map(String::as_str),
        RopeKeys::Unrelated => return,
    };
    let table = |key: &str| config.get(key).and_then(Value::as_object).filter(|table| !table.is_empty()).cloned();
    let mut rope = table("rope_scaling").or_else(|| table("rope_parameters")).unwrap_or_default();
    let spellings = TOP_LEVEL_ROPE.into_iter().zip(older_keys);
    for (key, older) in spellings.clone() {
        if let Some(value) = config.get(older).filter(|value| !value.is_null()) {
            rope.entry(key).or_insert_with(|| value.clone());
        }
    }
    // A table for each kind of layer has no older spelling.
    if rope.is_empty() || rope.values().any(Value::is_object) {
        return;
    }
    let kind = rope.shift_remove("type").unwrap_or_else(|| json!("default"));
    let scaled = *rope.entry("rope_type").or_insert(kind) != "default";
    config.insert("rope_parameters".into(), rope.clone().into());
    for (key, older) in spellings {
        if let Some(value) = rope.shift_remove(key) {
            config.insert(older.into(), value.clone());
            config.insert(key.into(), value);
        }
    }
    config.insert("rope_scaling".into(), if scaled { rope.into() } else { Value::Null });
}
