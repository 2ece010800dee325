//! The files that starting values come from.

use std::path::{Path, PathBuf};

use bytemuck::cast_slice;
use ftc_formats::model::ModelFiles;
use ftc_formats::peft;
use ftc_formats::tensors::TensorFiles;
use ftc_ir::plan::Parameter;
use ftc_ir::{Diagnostic, Plan, Result};

use super::PIECE;
use super::names::{Kind, Names};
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
        let source = Self { names: kind.resolve(&plan.tensors(), &table)?, files };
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
                    Kind::Model => "set `tie_word_embeddings` to false in config.json, and compile again",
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

    fn adapter(plan: &Plan, folder: Option<&Path>) -> Result<Option<Self>> {
        let open = |(adapter, folder)| Self::new(plan, Kind::Adapter, peft::open(folder, adapter)?);
        plan.adapter.as_ref().zip(folder).map(open).transpose()
    }
}

pub struct Sources {
    base: Source,
    /// It takes precedence.
    adapter: Option<Source>,
}

impl Sources {
    /// Opens `model`'s weights, downloading them if need be, and the PEFT folder `adapter`.
    pub fn open(plan: &Plan, model: &ModelFiles, adapter: Option<&Path>, observer: Observer) -> Result<Self> {
        let adapter = Source::adapter(plan, adapter)?;
        let base = Source::new(plan, Kind::Model, model.weights(&|progress| observer(progress.into()))?)?;
        Ok(Self { base, adapter })
    }

    /// Where a parameter's values are stored, unless they are computed.
    pub fn find(&self, parameter: &Parameter) -> Option<(&TensorFiles, &str)> {
        let mut sources = self.adapter.iter().chain([&self.base]);
        sources.find_map(|source| Some((&source.files, source.names.get(&parameter.name)?[0].as_str())))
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

/// The plan's base model, if its config is still the one that was compiled.
pub fn open_model(plan: &Plan, root: &Path) -> Result<ModelFiles> {
    let model = ModelFiles::open(root, &plan.model.source)?;
    let config = model.config()?;
    if config.fingerprint != plan.model.fingerprint {
        let cause = "the plan is stale: the model's config.json has changed since it was compiled";
        return Err(Diagnostic::new(cause, "compile the spec again").at(config.place));
    }
    Ok(model)
}
