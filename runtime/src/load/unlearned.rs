//! Finds the special tokens that a base model never learned, such as the end of a turn in a chat format.
//!
//! A token that pre-training never saw is never an input, so its row of the embedding stays as it started, or decays.
//! It is never a target either, so its row of the head gets the same updates as every other such token's, and they all
//! end up pointing one way. An adapter on linear layers cannot tell such tokens apart.

use std::collections::BTreeSet;

use ftc_formats::model::ModelFiles;
use ftc_formats::text;
use ftc_ir::plan::Origin;
use ftc_ir::{Diagnostic, Plan, Result};

use super::names::Kind;

/// A row that starts at zero, or only ever decays, stays far below this. Trained ones are around 10⁻² and above.
const NEAR_ZERO: f32 = 1e-5;
/// The cosine from which two rows count as pointing one way.
const ALIKE: f64 = 0.998;
/// Of the other special tokens and the spare rows, which a token's row is compared with.
const MOST_COMPARED: usize = 256;

fn cosine(left: &[f32], right: &[f32]) -> f64 {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum::<f64>();
    dot(left, right) / (dot(left, left) * dot(right, right)).sqrt()
}

fn is_unlearned(rows: &[Vec<f32>], index: usize) -> bool {
    let mut others = rows.iter().enumerate().filter(|(other, _)| *other != index);
    rows[index].iter().all(|value| value.abs() < NEAR_ZERO) || others.any(|(_, row)| cosine(&rows[index], row) > ALIKE)
}

/// Those of `tokens` that the model never learned and that the plan leaves frozen, ascending. It reads a few rows of
/// the embedding and the head. `None` if the model has no weights.
pub fn unlearned_tokens(plan: &Plan, model: &ModelFiles, tokens: &[u32]) -> Result<Option<Vec<u32>>> {
    let added = &plan.model.added;
    let old = if added.new_rows.is_empty() { added.stored_rows } else { added.new_rows.start };
    let tokens = BTreeSet::from_iter(tokens.iter().map(|id| *id as usize).filter(|id| *id < old));
    // The embedding comes first in a model's order, and an untied head last.
    let mut tables = plan.parameters.iter().filter(|parameter| {
        parameter.origin == Origin::Checkpoint
            && matches!(parameter.shape[..], [rows, _] if rows == plan.model.vocabulary)
    });
    let mut tables = Vec::from_iter([tables.next(), tables.next_back()].into_iter().flatten());
    tables.retain(|table| !table.modules().any(|module| plan.adapts(module)));
    if tokens.is_empty() || tables.iter().all(|table| table.trainable) {
        return Ok(Some(Vec::new()));
    }
    let mut compared = text::special_rows(model, old)?;
    compared.sort_by_key(|row| tokens.iter().map(|id| id.abs_diff(*row)).min());
    let ids = Vec::from_iter(BTreeSet::from_iter(compared.into_iter().take(MOST_COMPARED).chain(tokens.clone())));
    let mut unlearned = BTreeSet::new();
    for table in tables {
        let (names, width) =
            (Kind::Model.spellings(&plan.model.dialect, table), table.plain_elements() / table.shape[0]);
        let Some(rows) = model.rows(&plan.model.dialect, &names, width, &ids)? else { return Ok(None) };
        let found = ids.iter().enumerate().filter(|(index, id)| tokens.contains(id) && is_unlearned(&rows, *index));
        unlearned.extend(found.map(|(_, id)| *id as u32));
    }
    Ok(Some(unlearned.into_iter().collect()))
}

/// Refuses a plan that was compiled without the data or the weights, if they now show rows that it should train.
pub fn check_unlearned(plan: &Plan, model: &ModelFiles, tokens: &[(u32, String)]) -> Result<()> {
    if !plan.model.added.unexamined {
        return Ok(());
    }
    let ids = Vec::from_iter(tokens.iter().map(|(id, _)| *id));
    let unlearned = unlearned_tokens(plan, model, &ids)?.unwrap_or_default();
    let texts =
        Vec::from_iter(tokens.iter().filter(|(id, _)| unlearned.contains(id)).map(|(_, text)| format!("`{text}`")));
    if texts.is_empty() {
        return Ok(());
    }
    Err(Diagnostic::new(
        format!("the model never learned {}, and the plan has no rows to train for that", texts.join(", ")),
        "it was compiled without the data or the weights: compile the spec again, now that both are here",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_that_are_empty_or_point_one_way_are_unlearned() {
        let rows = [vec![0.1, 0.0], vec![1e-21, -1e-21], vec![0.3, 0.2], vec![0.1, 0.2], vec![0.61, 0.4]];
        assert_eq!(Vec::from_iter((0..5).filter(|index| is_unlearned(&rows, *index))), [1, 2, 4]);
    }
}
