//! A model's tokenizer as its files give it, and with the tokens that a job adds.

use std::ops::Range;

use ftc_ir::{Diagnostic, Result};
use tokenizers::{AddedToken, Tokenizer};

use super::convert::Conversion;
use super::{charsmap, unusable};
use crate::file_names::TOKENIZER_FILE;
use crate::files;
use crate::model::ModelFiles;
use crate::panics::tokenizing;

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
