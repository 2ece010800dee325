//! The files that starting values come from.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytemuck::cast_slice;
use ftc_formats::model::ModelFiles;
use ftc_formats::tensors::TensorFiles;
use ftc_formats::{peft, text};
use ftc_ir::plan::{Origin, Parameter};
use ftc_ir::{Diagnostic, Plan, Result};
use half::bf16;

use super::PIECE;
use super::added::{Growth, Table, trained_rows};
use super::carried::Carried;
use super::names::{Kind, Names, TABLE_COPY};
use super::reader::Reader;
use crate::checkpoint::{self, Identity, Saved, Store};
use crate::event::Observer;
use crate::window::runs;

/// Files whose tensors fit the plan.
struct Source {
    files: TensorFiles,
    names: Names,
    /// The tensors that no run changes, nor holds as parameters: those outside the language model, and its buffers.
    carried: Vec<String>,
    /// The files' sizes and times when they were opened.
    modified: Vec<(u64, i64, i64)>,
}

impl Source {
    fn new(plan: &Plan, kind: Kind, files: TensorFiles) -> Result<Self> {
        let table = files.names().filter_map(|name| Some((name.to_owned(), files.info(name)?.clone()))).collect();
        let (names, outside) = kind.resolve(&plan.model.dialect, &plan.tensors(), &table)?;
        let buffers = plan.parameters.iter().filter(|parameter| parameter.origin == Origin::Buffer);
        let buffers = buffers.filter_map(|buffer| names.get(&buffer.name)?.first().cloned());
        let carried = outside.into_iter().map(str::to_owned).chain(buffers).collect();
        let source = Self { names, carried, modified: files.modified()?, files };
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

    fn whole_fingerprint(&self, cache_dir: &Path, observer: Observer) -> Result<String> {
        self.files.fingerprint(cache_dir, &|progress| observer(progress.into()))
    }
}

/// Trained values, which take precedence over the base's.
enum Overlay {
    None,
    Adapter(Source),
    Checkpoint(Arc<Saved>),
}

impl Overlay {
    /// `folder` is PEFT's, or a checkpoint.
    fn open(plan: &Plan, folder: Option<&Path>) -> Result<Self> {
        let Some((adapter, folder)) = plan.adapter.as_ref().zip(folder) else { return Ok(Self::None) };
        if checkpoint::is_checkpoint(folder) && !folder.join(peft::CONFIG_FILE).exists() {
            return Ok(Self::Checkpoint(Arc::new(Saved::as_start(folder, plan)?)));
        }
        let files = peft::open(folder, &plan.model.dialect, adapter, &trained_rows(plan))?;
        Source::new(plan, Kind::Adapter, files).map(Self::Adapter)
    }

    const fn adapter(&self) -> Option<&Source> {
        if let Self::Adapter(source) = self { Some(source) } else { None }
    }
}

/// A parameter whose values no one tensor of a file holds.
pub enum Assembled<'a> {
    Table(Table<'a>),
    Checkpoint(&'a Saved),
}

impl Assembled<'_> {
    pub fn read(self, parameter: &Parameter, seed: u64, first: usize, values: &mut [f32]) -> Result<()> {
        match self {
            Self::Table(table) => table.read(parameter, seed, first, values),
            Self::Checkpoint(saved) => saved.read(parameter, first, values),
        }
    }
}

pub struct Sources {
    /// `None` where a checkpoint holds the whole model.
    base: Option<Source>,
    overlay: Overlay,
    /// By name, the parameters that have grown beyond what `base` holds.
    growths: BTreeMap<String, Growth>,
}

impl Sources {
    /// Opens `model`'s weights, downloading them if need be, and `adapter`, which is a PEFT folder or a checkpoint.
    pub fn open(plan: &Plan, model: &ModelFiles, adapter: Option<&Path>, observer: Observer) -> Result<Self> {
        Self::under(Overlay::open(plan, adapter)?, plan, model, observer)
    }

    /// Opens a checkpoint of the plan's run, with `model`'s weights if it needs them.
    pub fn of_checkpoint(plan: &Plan, model: &ModelFiles, saved: Arc<Saved>, observer: Observer) -> Result<Self> {
        let overlay = Overlay::Checkpoint(saved);
        match plan.adapter {
            Some(_) => Self::under(overlay, plan, model, observer),
            None => {
                let has_more = |table| {
                    Kind::Model.resolve(&plan.model.dialect, &plan.tensors(), &table).is_ok_and(|it| !it.1.is_empty())
                };
                let is_needed = needs_base(plan)
                    || model.tensor_table(&plan.model.dialect).is_ok_and(|table| table.is_some_and(has_more));
                let base = is_needed.then(|| Source::model(plan, Kind::Model, model, observer)).transpose()?;
                Ok(Self { base, overlay, growths: BTreeMap::new() })
            }
        }
    }

    fn under(overlay: Overlay, plan: &Plan, model: &ModelFiles, observer: Observer) -> Result<Self> {
        let base = Some(Source::model(plan, Kind::Model, model, observer)?);
        let growth = |parameter: &Parameter| Some((parameter.name.clone(), Growth::of(plan, parameter)?));
        let sources = Self { base, overlay, growths: plan.parameters.iter().filter_map(growth).collect() };
        sources.check_table_copies(plan)?;
        Ok(sources)
    }

    /// Opens the model that the plan's run has exported.
    pub fn of_export(plan: &Plan, model: &ModelFiles, observer: Observer) -> Result<Self> {
        let base = Source::model(plan, Kind::Export, model, observer)?;
        Ok(Self { base: Some(base), overlay: Overlay::None, growths: BTreeMap::new() })
    }

    /// An adapter's copies of frozen tables go unused, so their old rows must be the base model's, to within bf16.
    fn check_table_copies(&self, plan: &Plan) -> Result<()> {
        let (Some(base), Some(Source { files: copies, .. })) = (&self.base, self.overlay.adapter()) else {
            return Ok(());
        };
        let added = &plan.model.added;
        let old_rows = if added.new_rows.is_empty() { added.stored_rows } else { added.new_rows.start };
        let users = plan.parameters.iter().flat_map(|table| table.modules().map(move |module| (module, &table.name)));
        let names = users.flat_map(|(module, table)| {
            ["", ".token_adapter"].map(|wrapper| (format!("{module}{wrapper}.{TABLE_COPY}"), table))
        });
        for (copy, table) in names.map(|(copy, table)| (peft::key(&plan.model.dialect, &copy), table)) {
            let Some(((files, name), info)) = base.find(table).zip(copies.info(&copy)) else { continue };
            let (mut ours, mut theirs) = (vec![bf16::ZERO; PIECE], vec![bf16::ZERO; PIECE]);
            for part in runs(0..old_rows * info.shape.last().unwrap_or(&1), PIECE) {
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

    fn checkpoint_with(&self, parameter: &Parameter) -> Option<&Saved> {
        let Overlay::Checkpoint(saved) = &self.overlay else { return None };
        saved.holds(parameter).then_some(saved)
    }

    /// Where a parameter's values are stored, if a file holds them all.
    pub fn find(&self, parameter: &Parameter) -> Option<(&TensorFiles, &str)> {
        let is_plain = !self.growths.contains_key(&parameter.name) && self.checkpoint_with(parameter).is_none();
        let base = self.base.as_ref().filter(|_| is_plain);
        self.overlay.adapter().into_iter().chain(base).find_map(|source| source.find(&parameter.name))
    }

    /// Where they come from otherwise: the shards of a run's checkpoint, or the base's table that the parameter has
    /// grown from or holds the new rows of.
    pub fn assembled(&self, parameter: &Parameter) -> Option<Assembled<'_>> {
        if let Some(saved) = self.checkpoint_with(parameter) {
            return Some(Assembled::Checkpoint(saved));
        }
        let table = if let Origin::NewRows { table } = &parameter.origin { table } else { &parameter.name };
        let (growth, (files, name)) = self.growths.get(table).zip(self.base.as_ref()?.find(table))?;
        Some(Assembled::Table(Table { files, name, growth }))
    }

    /// The values of a parameter of the base model that does not train, from element `first` on.
    pub fn read_frozen(&self, parameter: &Parameter, first: usize, values: &mut [f32]) -> Result<()> {
        Reader { sources: self, parameter, seed: 0, band: None }.read_f32(first, values)
    }

    /// What a whole trained model takes over from the base as it is.
    pub fn carried(&self) -> Carried<'_> {
        Carried(self.base.as_ref().map(|base| (&base.files, &base.carried[..])))
    }

    /// Of a sample of the base model's weights.
    pub fn fingerprint(&self) -> Result<String> {
        self.base.as_ref().map_or(Ok(String::new()), |base| base.files.sample_fingerprint())
    }

    /// Of all of them.
    pub fn whole_fingerprint(&self, cache_dir: &Path, observer: Observer) -> Result<String> {
        self.base.as_ref().map_or(Ok(String::new()), |base| base.whole_fingerprint(cache_dir, observer))
    }

    /// Empty if there is no adapter to start from. Of a PEFT folder, it takes a sample.
    pub fn adapter_fingerprint(&self) -> Result<String> {
        match &self.overlay {
            Overlay::None => Ok(String::new()),
            Overlay::Adapter(adapter) => adapter.files.sample_fingerprint(),
            Overlay::Checkpoint(saved) => Ok(saved.fingerprint()),
        }
    }

    pub fn whole_adapter_fingerprint(&self, cache_dir: &Path, observer: Observer) -> Result<String> {
        let adapter = self.overlay.adapter();
        adapter.map_or_else(|| self.adapter_fingerprint(), |adapter| adapter.whole_fingerprint(cache_dir, observer))
    }

    /// Call it after reading weights: those of a file that was written to meanwhile are not the fingerprint's.
    pub fn check_unchanged(&self) -> Result<()> {
        for source in self.base.iter().chain(self.overlay.adapter()) {
            if source.files.modified()? != source.modified {
                let cause = "a file of the starting weights was written to while ftc used it";
                return Err(Diagnostic::new(cause, "wait until the file is complete, then try again"));
            }
        }
        Ok(())
    }
}

/// Whether the model has more than what trains, so that a checkpoint is not the whole of it.
pub fn needs_base(plan: &Plan) -> bool {
    plan.model.dialect.language_model.is_some()
        || plan.parameters.iter().any(|it| it.origin.is_stored() && !it.trainable)
}

/// Whether a job with no adapter leaves some of the model's weights as they are.
pub fn has_frozen_weights(plan: &Plan) -> bool {
    plan.adapter.is_none() && plan.parameters.iter().any(|it| it.origin == Origin::Checkpoint && !it.trainable)
}

/// The folder that the plan's adapter starts from.
pub fn starting_adapter(plan: &Plan, root: &Path) -> Option<PathBuf> {
    Some(root.join(plan.adapter.as_ref()?.init_from.as_ref()?))
}

/// The job of the run's last checkpoint, if its `init_from` is gone, as a checkpoint of another run is once pruned.
pub fn outlived_start(plan: &Plan, root: &Path) -> Option<Identity> {
    starting_adapter(plan, root).filter(|folder| !folder.exists())?;
    Store::new(&root.join(&plan.output.dir), plan.output.keep).identity().filter(|saved| !saved.start()[0].is_empty())
}

/// Checks that the plan's `init_from`, if it has one, holds every LoRA factor and nothing that the plan cannot use.
pub fn check_adapter(plan: &Plan, root: &Path) -> Result<()> {
    let start = starting_adapter(plan, root).filter(|_| outlived_start(plan, root).is_none());
    Overlay::open(plan, start.as_deref()).map(drop)
}

/// The plan's base model, if its config and its added tokens' ids are still those that were compiled.
pub fn open_model(plan: &Plan, root: &Path) -> Result<ModelFiles> {
    let added = &plan.model.added;
    let model = ModelFiles::open(root, &plan.model.source)?.with_tokens(&added.tokens).with_roles(&added.roles);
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
