//! Brings a record's sequences within the recipe's length.

use ftc_ir::job::{DataRecipe, Overlong};
use ftc_ir::{Diagnostic, Result, units};

use super::Encoded;

/// What became of a record that may have been too long.
#[derive(Clone, Copy, Default)]
pub struct Cut {
    pub is_dropped: bool,
    /// Those cut off, or all of a record that is dropped.
    pub lost_tokens: usize,
}

/// For any record but a text that is split.
pub fn fit(sequences: &mut [Encoded], recipe: &DataRecipe) -> Result<Cut> {
    let (limit, lengths) = (recipe.record_limit(), sequences.iter().map(|sequence| sequence.ids.len()));
    let (longest, total) = (lengths.clone().max().unwrap_or(0), lengths.clone().sum());
    let excess = lengths.map(|length| length.saturating_sub(limit)).sum();
    let tokens = || units::plural(longest, "token");
    match (recipe.overlong, recipe.whole_up_to) {
        _ if excess == 0 => Ok(Cut::default()),
        (Overlong::Drop, _) => Ok(Cut { is_dropped: true, lost_tokens: total }),
        (Overlong::Truncate, _) | (Overlong::Split, None) => {
            for Encoded { ids, labels } in sequences {
                [ids, labels].into_iter().for_each(|values| values.truncate(limit));
            }
            Ok(Cut { is_dropped: false, lost_tokens: excess })
        }
        _ if recipe.responses.sampled_tokens() > 0 => Err(Diagnostic::new(
            format!("the prompt has {}, and the job has room for {} beside a reply", tokens(), units::count(limit)),
            "set `data.overlong` to `Drop`, or `data.max_len` to the longest prompt that you want",
        )),
        (Overlong::Error, None) => Err(Diagnostic::new(
            format!("the record has {}, and `data.max_len` is {limit}", tokens()),
            "raise `data.max_len`, or set `data.overlong` to `Truncate` or `Drop`",
        )),
        (Overlong::Error | Overlong::Split, Some(_)) => Err(Diagnostic::new(
            format!("the record has {}, and the job has room for {}", tokens(), units::count(limit)),
            "set `data.overlong` to `Truncate` or `Drop`, or `data.max_len` to the length that you want\n\
             without `max_len` the room is the model's limit, or at most 2,048 in a plan compiled with `--no-data`",
        )),
    }
}
