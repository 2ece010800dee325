//! A model's tokenizer as its files give it, and with the tokens that a job adds.

use std::ops::Range;
use std::path::Path;

use ftc_ir::{Diagnostic, Result};
use serde_json::Value;
use tokenizers::{AddedToken, Tokenizer};

use super::convert::Conversion;
use super::{SETTINGS_FILE, TOKENIZER_FILE, charsmap};
use crate::files;
use crate::model::ModelFiles;
use crate::panics::tokenizing;

const LISTED: &str = "added_tokens_decoder";
const FIELD: &str = "model.add_tokens";

/// For a tokenizer built from older files, names such as `eos_token` with their text.
pub type Roles = Option<Vec<(String, String)>>;

/// `None` if the model has no tokenizer.
pub fn read(model: &ModelFiles) -> Result<Option<(Tokenizer, Roles)>> {
    if let Some(path) = model.file(TOKENIZER_FILE)? {
        let json = files::read_text(&path)?;
        if !charsmap::all_plausible(&json) {
            return Err(unusable(&path, charsmap::DAMAGED));
        }
        return Ok(Some((tokenizing(|| json.parse()).map_err(|error| unusable(&path, error))?, None)));
    }
    Conversion::of(model)?.map(|conversion| Ok((conversion.build()?, Some(conversion.roles)))).transpose()
}

pub fn unusable(path: &Path, fault: impl std::fmt::Display) -> Diagnostic {
    Diagnostic::new(format!("{} is not a usable tokenizer: {fault}", path.display()), "copy or download it again")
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

/// For an embedding of `stored_rows`. With no tokenizer, the tokens take the ids after those.
pub fn new_rows(model: &ModelFiles, stored_rows: usize) -> Result<NewRows> {
    let tokens = &model.added_tokens;
    if tokens.is_empty() {
        return Ok(NewRows::default());
    }
    let Some((mut tokenizer, _)) = read(model)? else {
        return Ok(NewRows { ids: stored_rows..stored_rows + tokens.len(), warning: None });
    };
    let in_use = tokenizer.get_vocab(true).into_values().max().map_or(0, |last| last as usize + 1);
    // The rows of a padded vocabulary that no token has used are as good as new, and so are rows that are missing.
    let first = in_use.clamp(1, stored_rows);
    add(&mut tokenizer, tokens)?;
    let id = |token: &String| tokenizer.token_to_id(token).map_or(0, |id| id as usize);
    let known: Vec<_> = tokens.iter().filter(|token| id(token) < first).map(|token| format!("`{token}`")).collect();
    let warning = (!known.is_empty()).then(|| {
        let cause = format!("the tokenizer already has {}, for which no row is added", known.join(", "));
        Diagnostic::new(cause, "under LoRA, only `train_also` trains the rows that a model has").in_field(FIELD)
    });
    let last = tokens.iter().map(id).max().filter(|last| *last >= first);
    Ok(NewRows { ids: last.map_or(0..0, |last| first..last + 1), warning })
}

/// Gives the copy of the model's tokenizer in the folder `dest` its added tokens, and a `tokenizer.json` if it has none.
pub fn write_changes(model: &ModelFiles, dest: &Path) -> Result<()> {
    if model.added_tokens.is_empty() && model.file(TOKENIZER_FILE)?.is_some() {
        return Ok(());
    }
    // Training on token ids reads no tokenizer, so one that cannot be built must not cost its result.
    let found = if model.added_tokens.is_empty() { read(model).ok().flatten() } else { read(model)? };
    let Some((mut tokenizer, roles)) = found else { return Ok(()) };
    add(&mut tokenizer, &model.added_tokens)?;
    files::write(&dest.join(TOKENIZER_FILE), tokenizer.to_string(false).map_err(Diagnostic::bug)?.as_bytes())?;

    let mut settings = model.settings(SETTINGS_FILE)?;
    if let Some(roles) = roles {
        // This class takes tokenizer.json as it is, with no need of config.json, which an adapter's folder lacks.
        settings.insert("tokenizer_class".to_owned(), "PreTrainedTokenizerFast".into());
        settings.extend(roles.into_iter().map(|(role, text)| (role, text.into())));
        settings.entry(LISTED).or_insert_with(|| files::Object::new().into());
    }
    // Where the settings list added tokens, transformers looks for them nowhere else.
    let Some(Value::Object(listed)) = settings.get_mut(LISTED) else { return Ok(()) };
    let mut added = Vec::from_iter(tokenizer.get_added_tokens_decoder());
    added.sort_by_key(|(id, _)| *id);
    for (id, token) in added {
        listed.insert(id.to_string(), serde_json::to_value(token).map_err(Diagnostic::bug)?);
    }
    files::write_json(&dest.join(SETTINGS_FILE), &settings.into())
}
