//! Builds a tokenizer from the files that came before `tokenizer.json`, so that it gives the ids of transformers 5.
//!
//! Those files hold little more than a vocabulary. The rest follows from the tokenizer's class and settings.

mod byte_level;
mod proto;
mod sentencepiece;

use std::path::PathBuf;

use ftc_ir::{Diagnostic, Result};
use serde_json::{Value, json};
use tokenizers::{AddedToken, PostProcessorWrapper, Tokenizer};

use super::unusable;
use crate::file_names::{
    ADDED_TOKENS_FILE, CONFIG, MERGES_FILE, SENTENCEPIECE_FILE, SETTINGS_FILE, SPECIAL_TOKENS_FILE, VOCABULARY_FILE,
};
use crate::files::Object;
use crate::model::ModelFiles;
use crate::panics::tokenizing;

/// In the order in which those that the vocabulary lacks get their ids.
const ROLES: [&str; 7] = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// What the model's small files say of its tokenizer.
struct Settings {
    keys: Object,
    /// Without `Fast`.
    class: Option<String>,
    model_type: String,
    /// The added tokens that are listed with their ids, ascending.
    listed: Vec<(usize, AddedToken)>,
}

impl Settings {
    fn read(model: &ModelFiles) -> Result<Self> {
        let (mut keys, config) = (model.settings(SETTINGS_FILE)?, model.settings(CONFIG)?);
        let text =
            |value: Option<&Value>| value.and_then(Value::as_str).map(|text| text.trim_end_matches("Fast").into());
        let class = text(keys.get("tokenizer_class")).or_else(|| text(config.get("tokenizer_class")));
        let mut listed: Vec<_> = if let Some(Value::Object(tokens)) = keys.get("added_tokens_decoder") {
            tokens.iter().filter_map(|(id, value)| Some((id.parse().ok()?, token(value, false)?))).collect()
        } else {
            keys.extend(model.settings(SPECIAL_TOKENS_FILE)?);
            let named: Vec<_> =
                ROLES.iter().filter_map(|role| token(keys.get(*role)?, true)).chain(extras(&keys)).collect();
            let entry = |(content, id): (String, Value)| {
                let special = named.iter().any(|token| token.content == content);
                Some((id.as_u64()? as usize, AddedToken::from(content, special)))
            };
            model.settings(ADDED_TOKENS_FILE)?.into_iter().filter_map(entry).collect()
        };
        listed.sort_by_key(|(id, _)| *id);
        Ok(Self { keys, class, model_type: text(config.get("model_type")).unwrap_or_default(), listed })
    }

    fn flag(&self, key: &str) -> Option<bool> {
        self.keys.get(key).and_then(Value::as_bool)
    }

    fn unknown_class(&self, file: &str) -> Diagnostic {
        Diagnostic::new(
            format!("ftc cannot build a `{}` from {file}", self.class.as_deref().unwrap_or_default()),
            "load the tokenizer in transformers, whose `save_pretrained` writes a tokenizer.json",
        )
        .in_field("model.source")
    }
}

/// The added tokens that the model's small files name, in the order in which transformers gives them ids.
pub fn listed_tokens(model: &ModelFiles) -> Result<Vec<AddedToken>> {
    let settings = Settings::read(model)?;
    Ok(settings.listed.into_iter().map(|(_, token)| token).chain(extras(&settings.keys)).collect())
}

/// From its text, or from an object with its flags. Early LLaMA conversions have empty ones, which count as none.
fn token(value: &Value, special: bool) -> Option<AddedToken> {
    let content = value.as_str().or(value["content"].as_str()).filter(|content| !content.is_empty())?;
    let flag = |key: &str| value[key].as_bool();
    let special = special || flag("special") == Some(true);
    let [single_word, lstrip, rstrip] = ["single_word", "lstrip", "rstrip"].map(|key| flag(key) == Some(true));
    let normalized = flag("normalized").unwrap_or(!special);
    Some(AddedToken { content: content.to_owned(), single_word, lstrip, rstrip, normalized, special })
}

/// The special tokens that have no role.
fn extras(keys: &Object) -> impl Iterator<Item = AddedToken> {
    let lists = ["extra_special_tokens", "additional_special_tokens"].map(|key| keys.get(key)?.as_array());
    lists.into_iter().flatten().flatten().filter_map(|value| token(value, true))
}

/// What one kind of vocabulary file gives.
struct Parts {
    /// As `tokenizer.json` would have it, but for the added tokens and the post-processor.
    pipeline: Value,
    /// The class's tokens for the roles that the settings leave open.
    roles: Vec<(&'static str, String)>,
    /// Tokens of the vocabulary that are matched whole.
    whole: Vec<AddedToken>,
}

/// A tokenizer, ready to be built.
pub struct Conversion {
    path: PathBuf,
    /// The text of `Parts::pipeline`.
    pub pipeline: String,
    added: Vec<AddedToken>,
    /// Names such as `eos_token`, with their text.
    pub roles: Vec<(String, String)>,
    /// What goes before and after every text.
    ends: [Option<String>; 2],
}

impl Conversion {
    /// `None` if the model has none of the files.
    pub fn of(model: &ModelFiles) -> Result<Option<Self>> {
        let (path, mut settings, parts);
        if let Some(found) = model.file(SENTENCEPIECE_FILE)? {
            (path, settings) = (found, Settings::read(model)?);
            parts = sentencepiece::parts(&path, &mut settings)?;
        } else if let Some(found) = model.file(VOCABULARY_FILE)? {
            let lacking = || model.lacks(MERGES_FILE, "vocab.json needs it: copy or download the whole tokenizer");
            (path, settings) = (found, Settings::read(model)?);
            parts = byte_level::parts(&path, &model.file(MERGES_FILE)?.ok_or_else(lacking)?, &settings)?;
        } else {
            return Ok(None);
        }

        let named = |role: &'static str| {
            let usual = parts.roles.iter().find(|(known, _)| *known == role).map(|(_, it)| AddedToken::from(it, true));
            let given = settings.keys.get(role);
            let token = given.and_then(|value| token(value, true)).or(usual.filter(|_| given != Some(&Value::Null)));
            Some((role, token?))
        };
        let named: Vec<_> = ROLES.into_iter().filter_map(named).collect();
        let end = |role: &str| {
            let wanted = settings.flag(&format!("add_{role}")) == Some(true);
            named.iter().find(|(known, _)| wanted && *known == role).map(|(_, token)| token.content.clone())
        };
        let ends = ["bos_token", "eos_token"].map(end);
        let roles: Vec<_> = named.iter().map(|(role, token)| ((*role).to_owned(), token.content.clone())).collect();

        let listed = settings.listed.into_iter().map(|(_, token)| token);
        let all =
            listed.chain(named.into_iter().map(|(_, token)| token)).chain(extras(&settings.keys)).chain(parts.whole);
        let mut seen = std::collections::HashSet::new();
        let mut added: Vec<_> = all.filter(|token| seen.insert(token.content.clone())).collect();
        added.iter_mut().for_each(|token| token.special |= roles.iter().any(|(_, text)| *text == token.content));
        Ok(Some(Self { path, pipeline: parts.pipeline.to_string(), added, roles, ends }))
    }

    pub fn build(&self) -> Result<Tokenizer> {
        let broken = |error: tokenizers::Error| unusable(&self.path, error);
        let mut tokenizer: Tokenizer = tokenizing(|| self.pipeline.parse()).map_err(broken)?;
        tokenizing(|| tokenizer.add_tokens(self.added.clone())).map_err(broken)?;

        let template = |sequence: &str| {
            let [before, after] = (self.ends.each_ref())
                .map(|end| end.as_ref().map(|token| json!({"SpecialToken": {"id": token, "type_id": 0}})));
            [before, Some(json!({"Sequence": {"id": sequence, "type_id": 0}})), after].into_iter().flatten()
        };
        let entry = |token: &String| {
            (token.clone(), json!({"id": token, "ids": [tokenizer.token_to_id(token)], "tokens": [token]}))
        };
        let processor = json!({
            "type": "TemplateProcessing",
            "single": Value::from_iter(template("A")),
            "pair": Value::from_iter(template("A").chain(template("B"))),
            "special_tokens": Value::from_iter(self.ends.iter().flatten().map(entry)),
        });
        let processor: PostProcessorWrapper = serde_json::from_value(processor).map_err(Diagnostic::bug)?;
        tokenizer.with_post_processor(Some(processor));
        Ok(tokenizer)
    }
}
