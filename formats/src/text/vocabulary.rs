//! A model's tokenizer as its files give it, and with the tokens that a job adds.

use std::ops::Range;

use ftc_ir::{Diagnostic, Result};
use serde_json::Value;
use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::{AddedToken, PreTokenizerWrapper, Tokenizer};

use super::convert::{self, Conversion};
use super::{charsmap, unusable};
use crate::file_names::{SETTINGS_FILE, SPECIAL_TOKENS_FILE, TOKENIZER_FILE};
use crate::files;
use crate::model::ModelFiles;
use crate::panics::tokenizing;

/// The key under which a tokenizer's settings list its added tokens.
pub const LISTED: &str = "added_tokens_decoder";
const FIELD: &str = "model.add_tokens";

/// Names such as `eos_token` with their text. Of two entries with one name, the later counts.
pub type Roles = Vec<(String, String)>;

pub struct Vocabulary {
    pub tokenizer: Tokenizer,
    pub roles: Roles,
    /// Whether `tokenizer.json` alone gives this tokenizer.
    pub is_as_stored: bool,
}

/// `None` if the model has no tokenizer.
pub fn read(model: &ModelFiles) -> Result<Option<Vocabulary>> {
    let (settings, map) = (model.settings(SETTINGS_FILE)?, model.settings(SPECIAL_TOKENS_FILE)?);
    // As in transformers, the older file wins unless the settings list the added tokens.
    let in_order = if settings.contains_key(LISTED) { [&map, &settings] } else { [&settings, &map] };
    let role = |(key, value): (&String, &Value)| {
        let text = value.as_str().or(value["content"].as_str()).filter(|_| key.ends_with("_token"))?;
        Some((key.clone(), text.to_owned()))
    };
    let mut roles: Roles = in_order.into_iter().flatten().filter_map(role).collect();
    let Some(path) = model.file(TOKENIZER_FILE)? else {
        let Some(conversion) = Conversion::of(model)? else { return Ok(None) };
        let tokenizer = conversion.build()?;
        roles.extend(conversion.roles.into_iter().chain(model.roles.clone()));
        return Ok(Some(Vocabulary { tokenizer, roles, is_as_stored: false }));
    };
    roles.extend(model.roles.clone());
    let json = files::read_text(&path)?;
    if !charsmap::all_plausible(&json) {
        return Err(unusable(&path, charsmap::DAMAGED));
    }
    let mut tokenizer: Tokenizer = tokenizing(|| json.parse()).map_err(|error| unusable(&path, error))?;
    let known = tokenizer.get_added_vocabulary().get_vocab();
    let mut lacking = convert::listed_tokens(model)?;
    lacking.retain(|token| !known.contains_key(&token.content));
    let spacing = settings.get("add_prefix_space").and_then(Value::as_bool);
    let is_as_stored = !spacing.is_some_and(|wanted| set_prefix_space(&mut tokenizer, wanted)) && lacking.is_empty();
    tokenizing(|| tokenizer.add_tokens(lacking)).map_err(|error| unusable(&path, error))?;
    Ok(Some(Vocabulary { tokenizer, roles, is_as_stored }))
}

/// Whether the tokenizer starts a text with a space, if it has that setting.
pub fn prefix_space(tokenizer: &Tokenizer) -> Option<bool> {
    match tokenizer.get_pre_tokenizer()? {
        PreTokenizerWrapper::ByteLevel(bytes) => Some(bytes.add_prefix_space),
        PreTokenizerWrapper::Metaspace(spaces) => Some(spaces.get_prepend_scheme() != PrependScheme::Never),
        _ => None,
    }
}

/// Says whether that changed anything.
fn set_prefix_space(tokenizer: &mut Tokenizer, wanted: bool) -> bool {
    let mut changed = tokenizer.get_pre_tokenizer().filter(|_| prefix_space(tokenizer) == Some(!wanted)).cloned();
    match &mut changed {
        Some(PreTokenizerWrapper::ByteLevel(bytes)) => bytes.add_prefix_space = wanted,
        Some(PreTokenizerWrapper::Metaspace(spaces)) => {
            spaces.set_prepend_scheme(if wanted { PrependScheme::First } else { PrependScheme::Never });
        }
        _ => return false,
    }
    tokenizer.with_pre_tokenizer(changed);
    true
}

/// The rows, of the first `rows`, that no ordinary text reaches: those of added tokens, and those of no token.
pub fn special_rows(model: &ModelFiles, rows: usize) -> Result<Vec<usize>> {
    let Some(Vocabulary { tokenizer, .. }) = read(model)? else { return Ok(Vec::new()) };
    let added = tokenizer.get_added_tokens_decoder().into_keys().map(|id| id as usize).filter(|id| *id < rows);
    let mut special = Vec::from_iter(added.chain(tokenizer.get_vocab_size(true)..rows));
    special.sort_unstable();
    Ok(special)
}

/// Makes special tokens of `tokens`. One that the vocabulary has keeps its id, and an added one its settings too.
pub fn add(tokenizer: &mut Tokenizer, tokens: &[String]) -> Result<()> {
    let added = tokenizer.get_added_vocabulary().get_vocab();
    let new = tokens.iter().filter(|token| !added.contains_key(*token)).map(|token| AddedToken::from(token, true));
    let new: Vec<_> = new.collect();
    tokenizing(|| tokenizer.add_special_tokens(new)).map(drop).map_err(|error| {
        Diagnostic::new(format!("the tokenizer cannot take these tokens: {error}"), "add fewer").in_field(FIELD)
    })
}

/// What the model's added tokens ask of its embedding.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NewRows {
    pub ids: Range<usize>,
    /// About the tokens that have a row already.
    pub warning: Option<Diagnostic>,
}

/// For an embedding of `stored_rows`. With no tokenizer, the added tokens take the ids after those, and the roles none.
pub fn new_rows(model: &ModelFiles, stored_rows: usize) -> Result<NewRows> {
    let (listed, tokens) = (&model.added_tokens, &model.special_tokens());
    if tokens.is_empty() {
        return Ok(NewRows::default());
    }
    let Some(Vocabulary { mut tokenizer, .. }) = read(model)? else {
        return Ok(NewRows {
            ids: if listed.is_empty() { 0..0 } else { stored_rows..stored_rows + listed.len() },
            warning: None,
        });
    };
    let in_use = tokenizer.get_vocab(true).into_values().max().map_or(0, |last| last as usize + 1);
    // The rows of a padded vocabulary that no token has used are as good as new, and so are rows that are missing.
    let first = in_use.clamp(1, stored_rows);
    add(&mut tokenizer, tokens)?;
    let id = |token: &String| tokenizer.token_to_id(token).map_or(0, |id| id as usize);
    let known: Vec<_> = listed.iter().filter(|token| id(token) < first).map(|token| format!("`{token}`")).collect();
    let warning = (!known.is_empty()).then(|| {
        let cause = format!("the tokenizer already has {}, for which no row is added", known.join(", "));
        Diagnostic::new(cause, "under LoRA, only `train_also` trains the rows that a model has").in_field(FIELD)
    });
    let last = tokens.iter().map(id).max().filter(|last| *last >= first);
    Ok(NewRows { ids: last.map_or(0..0, |last| first..last + 1), warning })
}
