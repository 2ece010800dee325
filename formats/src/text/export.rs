//! The tokenizer, the chat template and the stop tokens that go beside exported weights, so that other tools ask the
//! model as it was trained.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use ftc_ir::job::Data;
use ftc_ir::{Diagnostic, Result};
use serde_json::{Value, json};

use super::vocabulary::{LISTED, Vocabulary, add, prefix_space, read};
use super::{TextCodec, source, token_ids};
use crate::file_names::{
    CONFIG, GENERATION_CONFIG, PROCESSOR_TEMPLATE_FILE, SETTINGS_FILE, SPECIAL_TOKENS_FILE, TEMPLATE_FILE,
    TOKENIZER_FILE, TOOL_TEMPLATE_FILE, text_files,
};
use crate::files::{self, Object};
use crate::model::ModelFiles;

const EOS_ID: &str = "eos_token_id";
/// With this set, transformers takes a generation config for a mere copy of config.json, and may prefer that.
const FROM_CONFIG: &str = "_from_model_config";
/// Settings that name a class's code, or files on the machine that saved the tokenizer.
const NOT_PORTABLE: [&str; 6] =
    ["auto_map", "name_or_path", "special_tokens_map_file", "tokenizer_file", "vocab_file", "merges_file"];

impl ModelFiles {
    /// Copies whichever tokenizer and chat template files the model has into the folder `dest`, so that they give the
    /// ids that ftc does.
    pub fn copy_tokenizer(&self, dest: &Path) -> Result<()> {
        text_files().try_for_each(|name| self.copy(name, dest))?;
        // Training on token ids reads no tokenizer, so one that cannot be built must not cost its result.
        let added = self.special_tokens();
        let found = if added.is_empty() { read(self).ok().flatten() } else { read(self)? };
        let Some(Vocabulary { mut tokenizer, roles, is_as_stored }) = found else { return Ok(()) };
        if !is_as_stored || !added.is_empty() {
            add(&mut tokenizer, &added)?;
            files::write(&dest.join(TOKENIZER_FILE), tokenizer.to_string(false).map_err(Diagnostic::bug)?.as_bytes())?;
        }
        let mut settings = self.settings(SETTINGS_FILE)?;
        settings.retain(|key, _| !NOT_PORTABLE.contains(&key.as_str()));
        // Any other class builds a tokenizer of its own from the vocabulary. This one takes tokenizer.json as it is.
        settings.insert("tokenizer_class".into(), "PreTrainedTokenizerFast".into());
        settings.entry("model_input_names").or_insert(json!(["input_ids", "attention_mask"]));
        settings.extend(prefix_space(&tokenizer).map(|is_added| ("add_prefix_space".to_owned(), is_added.into())));
        // What the model's own class took for granted, or what only config.json says.
        let config = self.language_settings()?;
        for role in ["bos_token", "eos_token"] {
            let text = token_ids(&config, &format!("{role}_id")).first().and_then(|id| tokenizer.id_to_token(*id));
            let is_special = |text: &String| tokenizer.get_added_vocabulary().is_special_token(text);
            settings.extend(text.filter(is_special).map(|text| (role.to_owned(), text.into())));
        }
        let is_known = |(_, text): &(String, String)| tokenizer.token_to_id(text).is_some();
        settings.extend(roles.into_iter().filter(is_known).map(|(role, text)| (role, text.into())));
        // Where the settings list added tokens, transformers looks for them nowhere else.
        let listed = BTreeMap::from_iter(tokenizer.get_added_tokens_decoder());
        settings.insert(LISTED.into(), serde_json::to_value(listed).map_err(Diagnostic::bug)?);
        files::write_json(&dest.join(SETTINGS_FILE), &settings.into())
    }
}

/// Writes the tokenizer, the job's one chat template and the generation config into the folder `dest`. A model's
/// `config.json` must be there already.
pub fn export(model: &ModelFiles, root: &Path, data: &Data, dest: &Path) -> Result<()> {
    let recipe = &data.recipe;
    model.copy_tokenizer(dest)?;
    model.copy_generation_config(dest)?;
    write_roles(model, dest)?;
    model.processor_files()?.iter().try_for_each(|name| model.copy(name, dest))?;
    let sources = source::templates(model, root, recipe.chat_template.as_deref())?;
    let mut sources = sources.map(|source| Some(source::with_defaults(&source?, &recipe.template_arguments)));
    let mut is_changed = recipe.chat_template.is_some() || !recipe.template_arguments.is_empty();

    let chats = recipe.chat_template.is_some() || data.facts.as_ref().is_some_and(|facts| facts.chats);
    if let Some(codec) = chats.then(|| TextCodec::of(model, root, recipe).ok()).flatten()
        && let Some(former) = stop_at_end_of_turn(&codec, model, dest)?
    {
        // The template must go on writing the token that it wrote in training.
        for source in sources.iter_mut().flatten().filter(|source| source.contains("eos_token")) {
            source.insert_str(0, &format!("{{% set eos_token = {} %}}\n", source::literal(&former.as_str().into())));
            is_changed = true;
        }
    }
    if is_changed { replace_templates(sources, dest) } else { Ok(()) }
}

/// Tells the configs, and the tokenizer's older file, of the roles that the job has given.
fn write_roles(model: &ModelFiles, dest: &Path) -> Result<()> {
    let found = if model.roles.is_empty() { None } else { read(model)? };
    let Some(Vocabulary { mut tokenizer, .. }) = found else { return Ok(()) };
    add(&mut tokenizer, &model.special_tokens())?;
    let (config, mut generation) = (model.language_settings()?, model.settings(GENERATION_CONFIG)?);
    generation.shift_remove(FROM_CONFIG);
    for (role, text) in &model.roles {
        edit(&dest.join(SPECIAL_TOKENS_FILE), |map| drop(map.insert(role.clone(), text.as_str().into())))?;
        let (key, Some(id)) = (format!("{role}_id"), tokenizer.token_to_id(text).filter(|_| role != "unk_token"))
        else {
            continue;
        };
        edit(&dest.join(CONFIG), |config| drop(config.insert(key.clone(), id.into())))?;
        // The model may still write its former EOS.
        let former = token_ids(if generation.contains_key(&key) { &generation } else { &config }, &key);
        let stops = std::iter::once(id).chain(former.into_iter().filter(|other| *other != id));
        generation.insert(key.clone(), if key == EOS_ID { stops.collect() } else { id.into() });
    }
    // A generation config takes the place of all that config.json says of generation.
    for key in ["bos_token_id", EOS_ID] {
        generation.extend(config.get(key).filter(|_| !generation.contains_key(key)).map(|id| (key.into(), id.clone())));
    }
    files::write_json(&dest.join(GENERATION_CONFIG), &generation.into())
}

/// Makes the token that ends a reply end generation. Gives the tokenizer's former EOS, if that token has replaced it.
fn stop_at_end_of_turn(codec: &TextCodec, model: &ModelFiles, dest: &Path) -> Result<Option<String>> {
    let Some((end, text)) = codec.end_of_turn().and_then(|id| Some((id, codec.marker(id)?))) else { return Ok(None) };
    let (config, path) = (model.language_settings()?, dest.join(GENERATION_CONFIG));
    let mut generation = if path.exists() { files::read_object(&path)? } else { Object::new() };
    let own = token_ids(if generation.contains_key(EOS_ID) { &generation } else { &config }, EOS_ID);
    if own.contains(&end) && !generation.is_empty() {
        return Ok(None);
    }
    let stops =
        Value::from_iter(std::iter::once(end).chain(codec.stop_tokens().iter().copied().filter(|id| *id != end)));
    generation.shift_remove(FROM_CONFIG);
    for key in ["bos_token_id", "pad_token_id"] {
        generation.extend(config.get(key).filter(|_| !generation.contains_key(key)).map(|id| (key.into(), id.clone())));
    }
    generation.insert(EOS_ID.into(), stops);
    files::write_json(&path, &generation.into())?;
    if own.contains(&end) || codec.eos == Some(end) {
        return Ok(None);
    }
    // llama.cpp and Ollama read no generation config: they take one EOS, from the tokenizer or the model's config.
    edit(&dest.join(CONFIG), |config| drop(config.insert(EOS_ID.into(), end.into())))?;
    for name in [SETTINGS_FILE, SPECIAL_TOKENS_FILE] {
        edit(&dest.join(name), |settings| drop(settings.insert("eos_token".into(), text.into())))?;
    }
    Ok(codec.eos.and_then(|id| codec.tokenizer.id_to_token(id)))
}

/// Tools differ in which of a folder's templates they take, so no other stays.
fn replace_templates(sources: source::Templates, dest: &Path) -> Result<()> {
    edit(&dest.join(SETTINGS_FILE), |settings| drop(settings.shift_remove("chat_template")))?;
    crate::owned::remove_file(&dest.join(PROCESSOR_TEMPLATE_FILE))?;
    for (source, name) in sources.into_iter().zip([TEMPLATE_FILE, TOOL_TEMPLATE_FILE]) {
        let path = dest.join(name);
        match source {
            Some(source) => files::write(&path, source.as_bytes())?,
            None if path.exists() => fs::remove_file(&path).map_err(|error| Diagnostic::io("remove", &path, &error))?,
            None => {}
        }
    }
    Ok(())
}

/// Changes a JSON file, if it is there.
fn edit(path: &Path, change: impl FnOnce(&mut Object)) -> Result<()> {
    if !path.exists() {
        return Ok(());
    }
    let mut object = files::read_object(path)?;
    change(&mut object);
    files::write_json(path, &object.into())
}
