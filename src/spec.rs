//! A spec with its place on disk, and the reading that the compiler needs done for it.

use std::path::{Path, PathBuf};

use ftc_compiler::spec::{Device, locate};
use ftc_compiler::{Config, Gpu, Gpus, Job, Machine};
use ftc_cuda::{Cuda, Unavailable};
use ftc_formats::data::{Dataset, default_cache_dir};
use ftc_formats::model::ModelFiles;
use ftc_formats::{read_at_most, text};
use ftc_runtime::Observer;

use crate::import::Import;
use crate::{Error, Event, Plan, Result, Setting, folder_of};

/// A job, as its user describes it.
#[derive(Clone, Debug)]
pub struct Spec {
    pub(crate) settings: ftc_compiler::Spec,
    /// Where relative paths start.
    pub(crate) root: PathBuf,
    /// Empty once `text` has been changed in code, so that no error points at a line that says otherwise.
    file: String,
    text: String,
    /// The YAML config that it stands for, if any.
    import: Option<Import>,
}

/// Choices made beside the spec.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CompileOptions {
    /// Leave the data unread, and size the plan for `data.max_len`. The spec then need name no data.
    pub no_data: bool,
    /// Overrides the spec's target, as do the next two: `cpu`, `gpu`, `auto`, or a card such as `A100-80GB`.
    #[doc(hidden)]
    pub device: Option<String>,
    /// Ranks on all nodes together.
    #[doc(hidden)]
    pub ranks: Option<usize>,
    /// One rank's budget, such as `20GiB`.
    #[doc(hidden)]
    pub memory: Option<String>,
    /// Compute threads for the whole process, if not this machine's cores.
    pub threads: Option<usize>,
    /// Where tokenized data is kept, if not in `FTC_CACHE` or the user's cache folder.
    pub cache_dir: Option<PathBuf>,
}

impl Spec {
    /// A spec with every default, for a model's folder or hub id. Relative paths start at `root`.
    pub fn new(model: &str, root: impl AsRef<Path>) -> Result<Self> {
        let mut spec = Self::parse("Spec(model: (), data: ())", root)?;
        spec.set("model.source", model)?;
        Ok(spec)
    }

    /// Reads the text of a spec file. Relative paths start at `root`.
    ///
    /// ```
    /// let error = ftc::Spec::parse(r#"Spec(modle: (source: "org/model"))"#, ".").unwrap_err();
    /// assert!(error.remedy.starts_with("did you mean `model`?"));
    /// ```
    pub fn parse(text: &str, root: impl AsRef<Path>) -> Result<Self> {
        let (file, root) = ("<spec>".to_owned(), root.as_ref().to_owned());
        Ok(Self { settings: ftc_compiler::Spec::parse(text, &file)?, root, file, text: text.to_owned(), import: None })
    }

    /// Sets the field at a path such as `train.optimizer.lr`. An unknown field or a value of the wrong type is refused
    /// here, and leaves the spec as it was. Values are checked against each other when the spec is used.
    ///
    /// ```
    /// use ftc::{Setting, Spec};
    ///
    /// let mut spec = Spec::new("org/model", ".")?;
    /// spec.set("quantize", Setting::ron("Nf4()"))?
    ///     .set("adapter.targets", ["q_proj", "v_proj"])?
    ///     .set("train.optimizer.lr", 1e-4)?
    ///     .set("data.source", "train.jsonl")?;
    /// assert!(spec.set("adapter.rnak", 8).unwrap_err().remedy.starts_with("did you mean `rank`?"));
    /// # Ok::<(), ftc::Error>(())
    /// ```
    pub fn set(&mut self, field: &str, value: impl Into<Setting>) -> Result<&mut Self> {
        (self.text, self.settings) = ftc_compiler::spec::set(&self.text, field, &value.into().0)?;
        self.file.clear();
        Ok(self)
    }

    /// Reads a spec file. Its paths are relative to its folder. A `.yml` or `.yaml` file is imported first.
    pub fn load(file: impl AsRef<Path>) -> Result<Self> {
        let file = file.as_ref();
        if let Some(import) = Import::of_yaml(file)? {
            let (settings, text, root) = (import.0.spec.clone(), import.spec().to_owned(), folder_of(file).to_owned());
            return Ok(Self { settings, root, file: file.display().to_string(), text, import: Some(import) });
        }
        let bytes = read_at_most("read the spec", file, ftc_compiler::Spec::MAX_BYTES)?;
        let not_text = |_| Error::new("the spec is not UTF-8 text", "save it as UTF-8").at(file.display());
        let (text, name) = (String::from_utf8(bytes).map_err(not_text)?, file.display().to_string());
        let settings = ftc_compiler::Spec::parse(&text, &name)?;
        Ok(Self { settings, root: folder_of(file).to_owned(), file: name, text, import: None })
    }

    /// Reads the model's config and tensor metadata and the data, but no weights, and makes a verified plan.
    pub fn compile(&self, options: &CompileOptions, observer: impl Fn(Event) + Sync) -> Result<Plan> {
        let plan = self.compile_without_start(options, &observer)?;
        ftc_runtime::check_adapter(&plan.verified, &self.root).map_err(|error| self.place(error))?;
        Ok(plan)
    }

    /// As [`Spec::compile`], with no look at the adapter that training starts from, which its result does not need.
    pub(crate) fn compile_without_start(&self, options: &CompileOptions, observer: Observer) -> Result<Plan> {
        let placed = |event| match event {
            Event::Warning(warning) => observer(Event::Warning(self.place(warning))),
            other => observer(other),
        };
        self.import.iter().filter_map(Import::replacements).for_each(|warning| observer(Event::Warning(warning)));
        let mut spec = self.overridden(options);
        let machine = this_machine(&spec.settings.target.device, options.threads);
        machine.default_ranks(&mut spec.settings);
        spec.compile_as_is(machine, options, &placed).map_err(|error| self.place(error))
    }

    fn overridden(&self, options: &CompileOptions) -> Self {
        let mut spec = self.clone();
        let target = &mut spec.settings.target;
        if let Some(name) = &options.device {
            target.device = match name.to_lowercase().as_str() {
                "auto" => Device::Auto,
                "cpu" => Device::Cpu,
                "gpu" => Device::Gpu,
                _ => Device::Cuda(name.clone()),
            };
        }
        target.ranks = options.ranks.or(target.ranks);
        target.memory = options.memory.clone().or(target.memory.take());
        spec
    }

    fn compile_as_is(&self, machine: Machine, options: &CompileOptions, observer: Observer) -> Result<Plan> {
        let (model, config, fingerprint) = self.model()?;
        let (stored_rows, recipe) = (ftc_compiler::vocabulary(&config)?, self.settings.data_recipe(&config)?);
        let new_rows = text::new_rows(&model, stored_rows)?;
        let vocabulary = stored_rows.max(new_rows.ids.end);
        let mut job = Job {
            spec: &self.settings,
            spec_text: &ftc_formats::card::without_tokens(&self.text),
            source: model.source(),
            config: &config,
            config_fingerprint: &fingerprint,
            tokenizer_bytes: text::memory_bound(&model),
            new_rows: new_rows.ids,
            data: None,
            machine,
        };
        // Tokenizing can take minutes, and a misspelt target should not wait for it.
        ftc_compiler::check(&job)?;
        let progress = |progress: ftc_formats::Progress| observer(progress.into());
        let cache_dir = options.cache_dir.clone().unwrap_or_else(default_cache_dir);
        let read = || Dataset::prepare(&self.root, &recipe, &model, vocabulary, &cache_dir, &progress);
        let dataset = (!options.no_data).then(read).transpose()?;
        job.data = dataset.as_ref().map(Dataset::facts);

        let verified = ftc_compiler::compile(&job)?;
        if let Some(table) = model.tensor_table(&verified.model.dialect)? {
            ftc_runtime::check_weights(&verified, &table)?;
        }
        if !options.no_data {
            ftc_runtime::check_samples(&verified, &model, &self.root)?;
        }
        let warnings =
            dataset.iter().flat_map(Dataset::warnings).chain(&new_rows.warning).chain(&verified.explanation.warnings);
        warnings.for_each(|warning| observer(Event::Warning(warning.clone())));
        Ok(Plan { verified, root: self.root.clone() })
    }

    /// The model's files, its config and the config's fingerprint, once the spec's own values have passed.
    pub(crate) fn model(&self) -> Result<(ModelFiles, Config, String)> {
        self.settings.check()?;
        let wanted = &self.settings.model;
        let model =
            ModelFiles::locate(&self.root, &wanted.source, wanted.revision.as_deref())?.with_tokens(&wanted.add_tokens);
        let file = model.config()?;
        Ok((model, Config::parse(&file.text, &file.place)?, file.fingerprint))
    }

    /// Points an error about a field at the line that sets it.
    pub(crate) fn place(&self, error: Error) -> Error {
        let (None, Some(field), false) = (&error.place, &error.field, self.file.is_empty()) else { return error };
        if let Some(import) = &self.import {
            let place = import.0.place(field).map_or_else(|| format!("{}, {field}", self.file), str::to_owned);
            return error.at(place);
        }
        let line = locate(&self.text, field).map(|line| format!(":{line}")).unwrap_or_default();
        let place = format!("{}{line}, {field}", self.file);
        error.at(place)
    }
}

fn this_machine(device: &Device, threads: Option<usize>) -> Machine {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let gpus = if matches!(device, Device::Auto | Device::Gpu) { gpus() } else { Gpus::default() };
    // Where the system does not say, only `target.memory` limits a plan.
    Machine { memory: ftc_runtime::machine_memory().unwrap_or(1 << 50), cores: threads.unwrap_or(cores), gpus }
}

/// This machine's GPUs, as the compiler takes them.
fn gpus() -> Gpus {
    let cuda = match Cuda::find() {
        Ok(cuda) => cuda,
        Err(Unavailable::Absent(reason)) => return Gpus::Absent(Some(reason)),
        Err(Unavailable::Broken(reason)) => return Gpus::Unusable(reason),
    };
    match cuda.admit(1, 1) {
        Ok(()) => {
            Gpus::Found(cuda.cards.into_iter().map(|card| Gpu { name: card.name, memory: card.memory }).collect())
        }
        Err(reason) => Gpus::Unusable(reason),
    }
}
