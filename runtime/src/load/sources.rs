//! The files that starting values come from.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bytemuck::cast_slice;
use ftc_formats::model::ModelFiles;
use ftc_formats::tensors::TensorFiles;
use ftc_formats::{peft, text};
use ftc_ir::plan::{Origin, Parameter};
use ftc_ir::{Diagnostic, Plan, Result};
use half::bf16;

use super::PIECE;
use super::added::{Growth, Table, trained_rows};
use super::names::{Kind, Names, TABLE_COPY};
use crate::event::Observer;
use crate::window::runs;

/// Files whose tensors fit the plan.
struct Source {
    files: TensorFiles,
    names: Names,
}

impl Source {
    fn new(plan: &Plan, kind: Kind, files: TensorFiles) -> Result<Self> {
        let table = files.names().filter_map(|name| Some((name.to_owned(), files.info(name)?.clone()))).collect();
        let source = Self { names: kind.resolve(&plan.model.dialect, &plan.tensors(), &table)?, files };
        for names in source.names.values() {
            names[1..].iter().try_for_each(|copy| source.check_tied(kind, &names[0], copy, table[copy].elements()))?;
        }
        Ok(source)
    }

    fn check_tied(&self, kind: Kind, name: &str, copy: &str, elements: usize) -> Result<()> {
        let (mut first, mut second) = (vec![0.0; PIECE], vec![0.0; PIECE]);
        for part in runs(0..elements, PIECE) {
            self.files.read_f32(name, part.start, &mut first[..part.len()])?;
            self.files.read_f32(copy, part.start, &mut second[..part.len()])?;
            if cast_slice::<f32, u8>(&first) != cast_slice::<f32, u8>(&second) {
                let remedy = match kind {
                    Kind::Model | Kind::Export => {
                        "set `tie_word_embeddings` to false in config.json, and compile again"
                    }
                    Kind::Adapter => "start from an adapter that was trained with `ensure_weight_tying`",
                };
                let cause = format!("config.json ties `{copy}` to `{name}`, but the two hold different values");
                let place = self.files.path_of(copy).map(|path| path.display().to_string());
                let mut error = Diagnostic::new(cause, remedy);
                error.place = place;
                return Err(error);
            }
        }
        Ok(())
    }

    fn find(&self, parameter: &str) -> Option<(&TensorFiles, &str)> {
        Some((&self.files, self.names.get(parameter)?[0].as_str()))
    }

    fn model(plan: &Plan, kind: Kind, model: &ModelFiles, observer: Observer) -> Result<Self> {
        Self::new(plan, kind, model.weights(&plan.model.dialect, &|progress| observer(progress.into()))?)
    }

    fn adapter(plan: &Plan, folder: Option<&Path>) -> Result<Option<Self>> {
        let open = |(adapter, folder)| {
            Self::new(plan, Kind::Adapter, peft::open(folder, &plan.model.dialect, adapter, &trained_rows(plan))?)
        };
        plan.adapter.as_ref().zip(folder).map(open).transpose()
    }
}

pub struct Sources {
    base: Source,
    /// It takes precedence.
    adapter: Option<Source>,
    /// By name, the parameters that have grown beyond what `base` holds.
    growths: BTreeMap<String, Growth>,
}

impl Sources {
    /// Opens `model`'s weights, downloading them if need be, and the PEFT folder `adapter`.
    pub fn open(plan: &Plan, model: &ModelFiles, adapter: Option<&Path>, observer: Observer) -> Result<Self> {
        let adapter = Source::adapter(plan, adapter)?;
        let base = Source::model(plan, Kind::Model, model, observer)?;
        let growth = |parameter: &Parameter| Some((parameter.name.clone(), Growth::of(plan, parameter)?));
        let sources = Self { base, adapter, growths: plan.parameters.iter().filter_map(growth).collect() };
        sources.check_table_copies(plan)?;
        Ok(sources)
    }

    /// Opens the model that the plan's run has exported.
    pub fn of_export(plan: &Plan, model: &ModelFiles, observer: Observer) -> Result<Self> {
        let base = Source::model(plan, Kind::Export, model, observer)?;
        Ok(Self { base, adapter: None, growths: BTreeMap::new() })
    }

    /// An adapter's copies of frozen tables go unused, so their old rows must be the base model's, to within bf16.
    fn check_table_copies(&self, plan: &Plan) -> Result<()> {
        let Some(Source { files: copies, .. }) = &self.adapter else { return Ok(()) };
        for module in trained_rows(plan).modules {
            let (copy, table) =
                (peft::key(&plan.model.dialect, &format!("{module}.{TABLE_COPY}")), format!("{module}.weight"));
            let Some(((files, name), info)) = self.base.find(&table).zip(copies.info(&copy)) else { continue };
            let (mut ours, mut theirs) = (vec![bf16::ZERO; PIECE], vec![bf16::ZERO; PIECE]);
            for part in runs(0..plan.model.added.new_rows.start * info.shape.last().unwrap_or(&1), PIECE) {
                files.read_bf16(name, part.start, &mut ours[..part.len()])?;
                copies.read_bf16(&copy, part.start, &mut theirs[..part.len()])?;
                if ours != theirs {
                    let cause = format!("the adapter's `{copy}` is not the model's `{table}`");
                    let remedy = "name the model that the adapter was trained on";
                    return Err(Diagnostic::new(cause, remedy).in_field("adapter.init_from"));
                }
            }
        }
        Ok(())
    }

    /// Where a parameter's values are stored, if a file holds them all.
    pub fn find(&self, parameter: &Parameter) -> Option<(&TensorFiles, &str)> {
        let base = Some(&self.base).filter(|_| !self.growths.contains_key(&parameter.name));
        self.adapter.iter().chain(base).find_map(|source| source.find(&parameter.name))
    }

    /// The table of the checkpoint that a parameter has grown from, or holds the new rows of.
    pub fn grown(&self, parameter: &Parameter) -> Option<Table<'_>> {
        let table = if let Origin::NewRows { table } = &parameter.origin { table } else { &parameter.name };
        let (growth, (files, name)) = self.growths.get(table).zip(self.base.find(table))?;
        Some(Table { files, name, growth })
    }

    /// Of the base model's weights.
    pub fn fingerprint(&self) -> Result<String> {
        self.base.files.sample_fingerprint()
    }

    /// Empty if there is no adapter to start from.
    pub fn adapter_fingerprint(&self) -> Result<String> {
        self.adapter.as_ref().map_or(Ok(String::new()), |adapter| adapter.files.sample_fingerprint())
    }
}

/// The folder that the plan's adapter starts from.
pub fn starting_adapter(plan: &Plan, root: &Path) -> Option<PathBuf> {
    Some(root.join(plan.adapter.as_ref()?.init_from.as_ref()?))
}

/// Checks that the plan's `init_from`, if it has one, holds every LoRA factor and nothing that the plan cannot use.
pub fn check_adapter(plan: &Plan, root: &Path) -> Result<()> {
    Source::adapter(plan, starting_adapter(plan, root).as_deref()).map(drop)
}

/// The plan's base model, if its config and its added tokens' ids are still those that were compiled.
pub fn open_model(plan: &Plan, root: &Path) -> Result<ModelFiles> {
    let added = &plan.model.added;
    let model = ModelFiles::open(root, &plan.model.source)?.with_tokens(&added.tokens);
    let config = model.config()?;
    if config.fingerprint != plan.model.fingerprint {
        let cause = "the plan is stale: the model's config.json has changed since it was compiled";
        return Err(Diagnostic::new(cause, "compile the spec again").at(config.place));
    }
    if text::new_rows(&model, added.stored_rows)?.ids != added.new_rows {
        let cause = "the plan is stale: the tokenizer now gives the added tokens other ids";
        return Err(Diagnostic::new(cause, "compile the spec again"));
    }
    Ok(model)
}
