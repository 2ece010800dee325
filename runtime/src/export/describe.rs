//! The small files that tell other tools how to load exported weights, and how to talk to the model.

use std::path::Path;

use ftc_formats::model::ModelFiles;
use ftc_formats::{description, peft, text};
use ftc_ir::job::Adapter;
use ftc_ir::{DType, Plan, Result};

use crate::load;

/// Writes all that goes beside a whole model's weights of type `dtype`, but its card.
pub fn describe_model(plan: &Plan, model: &ModelFiles, root: &Path, folder: &Path, dtype: DType) -> Result<()> {
    write_config(plan, model, folder, dtype)?;
    text::export(model, root, &plan.data, folder)
}

pub fn write_config(plan: &Plan, model: &ModelFiles, folder: &Path, dtype: DType) -> Result<()> {
    let grown = Some(plan.model.vocabulary).filter(|size| *size != plan.model.added.stored_rows);
    model.write_config(folder, &plan.model.dialect, dtype, grown)?;
    // A multimodal model's config may have left this to its files.
    if plan.model.dialect.language_model.is_some() && plan.parameters.iter().all(|it| it.aliases.is_empty()) {
        description::untie_head(folder)?;
    }
    Ok(())
}

/// Writes all that goes beside an adapter's weights, but its card.
pub fn describe_adapter(plan: &Plan, adapter: &Adapter, model: &ModelFiles, root: &Path, folder: &Path) -> Result<()> {
    let tied = plan.parameters.iter().any(|parameter| parameter.trainable && !parameter.aliases.is_empty());
    peft::write_config(folder, &plan.model.dialect, adapter, &load::trained_rows(plan), &plan.model.source, tied)?;
    text::export(model, root, &plan.data, folder)
}
