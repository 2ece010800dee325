//! Finds the tokens of a chat template that a base model never learned, and that the plan cannot teach it.

use ftc_ir::plan::Origin;
use ftc_ir::{Diagnostic, Plan, Result};

use super::Sources;

/// A row that starts at zero, or only ever decays, stays far below this. Trained ones are around 10⁻² and above.
const NEAR_ZERO: f32 = 1e-5;

/// The rows that are near zero, or that cannot be told from another.
fn unlearned(rows: &[Vec<f32>]) -> impl Iterator<Item = usize> {
    (0..rows.len()).filter(|index| {
        let row = &rows[*index];
        row.iter().all(|value| value.abs() < NEAR_ZERO) || rows.iter().filter(|other| *other == row).count() > 1
    })
}

/// A warning, if the embedding is frozen and some of `tokens` look as if they were never trained.
pub fn unlearned_tokens(plan: &Plan, sources: &Sources, tokens: &[(u32, String)]) -> Result<Option<Diagnostic>> {
    // The embedding comes first in a model's order, and an untied head last.
    let mut tables = plan.parameters.iter().filter(|parameter| {
        parameter.origin == Origin::Checkpoint
            && matches!(parameter.shape[..], [rows, _] if rows == plan.model.vocabulary)
    });
    let Some(embedding) = tables.next().filter(|embedding| !embedding.trainable) else { return Ok(None) };
    let grown = sources.grown(embedding).map(|table| (table.files, table.name));
    let Some((files, name)) = sources.find(embedding).or(grown) else { return Ok(None) };
    let width = embedding.plain_elements() / plan.model.vocabulary;
    let tokens = Vec::from_iter(tokens.iter().filter(|(id, _)| !plan.model.added.new_rows.contains(&(*id as usize))));
    let mut rows = vec![vec![0.0; width]; tokens.len()];
    for (row, (id, _)) in rows.iter_mut().zip(&tokens) {
        files.read_f32(name, *id as usize * width, row)?;
    }
    let texts: Vec<_> = unlearned(&rows).map(|index| format!("`{}`", tokens[index].1)).collect();
    let names =
        std::iter::once(embedding).chain(tables.next_back()).map(|table| table.name.trim_end_matches(".weight"));
    let modules: Vec<_> = names.map(|module| module.rsplit_once('.').map_or(module, |(_, tail)| tail)).collect();
    Ok((!texts.is_empty()).then(|| {
        Diagnostic::new(
            format!("the chat template writes {}, which the model seems never to have learned", texts.join(", ")),
            format!("their embeddings are frozen: add `train_also: {modules:?}`, or use an instruction-tuned model"),
        )
        .in_field("adapter.train_also")
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn empty_and_repeated_rows_are_unlearned() {
        let rows = [vec![0.1, 0.0], vec![1e-21, -1e-21], vec![0.3, 0.2], vec![0.1, 0.2], vec![0.3, 0.2]];
        assert_eq!(unlearned(&rows).collect::<Vec<_>>(), [1, 2, 4]);
    }
}
