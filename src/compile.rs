//! Does the reading that the compiler needs done for a spec.

use std::collections::BTreeSet;
use std::path::PathBuf;

use ftc_compiler::spec::Device;
use ftc_compiler::{Gpu, Gpus, Job, Limits, Machine};
use ftc_cuda::{Cuda, Unavailable};
use ftc_formats::data::{Dataset, default_cache_dir};
use ftc_formats::model::ModelFiles;
use ftc_formats::{peft, text};
use ftc_ir::Verified;
use ftc_runtime::Observer;

use crate::spec::BaseModel;
use crate::{Error, Event, Plan, Result, Spec};
use ftc_import::Import;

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
    /// Reads the model's config and tensor metadata and the data, but no weights, and makes a verified plan.
    pub fn compile(&self, options: &CompileOptions, observer: impl Fn(Event) + Sync) -> Result<Plan> {
        let plan = self.compile_without_start(options, &observer)?;
        ftc_runtime::check_adapter(&plan.verified, &self.root).map_err(|error| self.place(error))?;
        Ok(plan)
    }

    /// As [`Spec::compile`], with no look at the adapter that training starts from, which its result does not need.
    pub(crate) fn compile_without_start(&self, options: &CompileOptions, observer: Observer) -> Result<Plan> {
        self.on_this_machine(options, observer, |spec, machine, observer| {
            spec.compile_as_is(machine, options, observer, &ftc_compiler::compile)
        })
    }

    /// A plan that only writes replies, up to `sequences` at once: on the spec's target, or else on `options.device` alone.
    #[doc(hidden)]
    pub fn for_generation(mut self, sequences: usize, options: &CompileOptions, observer: Observer) -> Result<Plan> {
        if options.device.is_some() {
            self.on_one_device();
        }
        self.on_this_machine(options, observer, |spec, machine, observer| {
            let base = spec.model()?;
            // A record that stays whole can be longer than `max_len`, and some models turn by other angles then.
            let data =
                spec.dataset(&spec.job("", &base, machine.clone())?.0, &base.files, options, &|_| ()).ok().flatten();
            let trained_len = spec.settings.data_recipe(&base.config)?.positions(data.as_ref().map(Dataset::facts));
            spec.compile_generation(machine, (trained_len, sequences), observer)
        })
    }

    pub(crate) fn compile_generation(
        &self,
        machine: Machine,
        (trained_len, sequences): (usize, usize),
        observer: Observer,
    ) -> Result<Plan> {
        let options = &CompileOptions { no_data: true, ..CompileOptions::default() };
        self.compile_as_is(machine, options, observer, &|job| {
            ftc_compiler::compile_generation(job, trained_len, sequences)
        })
    }

    /// The longest sequence and the largest micro-batch that fit the target.
    #[doc(hidden)]
    pub fn limits(&self, options: &CompileOptions, observer: Observer) -> Result<Limits> {
        self.on_this_machine(options, observer, |spec, machine, observer| {
            let base = spec.model()?;
            let (job, _) = spec.job("", &base, machine)?;
            let dataset = spec.dataset(&job, &base.files, options, observer)?;
            ftc_compiler::limits(&Job { data: dataset.as_ref().map(Dataset::facts), ..job })
        })
    }

    /// Gives `work` the spec with its target settled, and says where in the spec each error and warning belongs.
    pub(crate) fn on_this_machine<T>(
        &self,
        options: &CompileOptions,
        observer: Observer,
        work: impl FnOnce(&Self, Machine, Observer) -> Result<T>,
    ) -> Result<T> {
        let placed = |event| match event {
            Event::Warning(warning) => observer(Event::Warning(self.place(warning))),
            other => observer(other),
        };
        self.import.iter().filter_map(Import::replacements).for_each(|warning| observer(Event::Warning(warning)));
        let mut spec = self.with_relative_paths()?.overridden(options);
        let machine = this_machine(&spec.settings.target.device, options.threads);
        machine.default_ranks(&mut spec.settings);
        work(&spec, machine, &placed).map_err(|error| self.place(error))
    }

    /// Downloads all that a run of this spec reads, and tokenizes its data.
    #[doc(hidden)]
    pub fn fetch(&self, observer: Observer) -> Result<()> {
        let progress = |progress: ftc_formats::Progress| observer(progress.into());
        let fetched = self.model().and_then(|BaseModel { files: model, config, .. }| {
            model.weights(&ftc_compiler::dialect(&config)?, &progress)?;
            let (stored_rows, recipe) = (ftc_compiler::vocabulary(&config)?, self.settings.data_recipe(&config)?);
            let vocabulary = stored_rows.max(text::new_rows(&model, stored_rows)?.ids.end);
            let read = || Dataset::prepare(&self.root, &recipe, &model, vocabulary, &default_cache_dir(), &progress);
            (!recipe.sources.is_empty()).then(read).transpose()
        });
        fetched.map(drop).map_err(|error| self.place(error))
    }

    fn overridden(mut self, options: &CompileOptions) -> Self {
        let target = &mut self.settings.target;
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
        self
    }

    /// What the compiler is given before the data is read, and any warning about the added tokens.
    pub(crate) fn job<'a>(
        &'a self,
        spec_text: &'a str,
        model: &'a BaseModel,
        machine: Machine,
    ) -> Result<(Job<'a>, Option<Error>)> {
        let new_rows = text::new_rows(&model.files, ftc_compiler::vocabulary(&model.config)?)?;
        let job = Job {
            spec: &self.settings,
            spec_text,
            source: model.files.source(),
            config: &model.config,
            config_fingerprint: &model.fingerprint,
            tokenizer_bytes: text::memory_bound(&model.files),
            new_rows: new_rows.ids,
            unlearned: Some(Vec::new()),
            data: None,
            machine,
        };
        Ok((job, new_rows.warning))
    }

    fn dataset(
        &self,
        job: &Job,
        model: &ModelFiles,
        options: &CompileOptions,
        observer: Observer,
    ) -> Result<Option<Dataset>> {
        let recipe = self.settings.data_recipe(job.config)?;
        let vocabulary = ftc_compiler::vocabulary(job.config)?.max(job.new_rows.end);
        // Tokenizing can take minutes, and a misspelt target should not wait for it.
        ftc_compiler::check(job)?;
        let progress = |progress: ftc_formats::Progress| observer(progress.into());
        let cache_dir = options.cache_dir.clone().unwrap_or_else(default_cache_dir);
        (!options.no_data)
            .then(|| Dataset::prepare(&self.root, &recipe, model, vocabulary, &cache_dir, &progress))
            .transpose()
    }

    fn compile_as_is(
        &self,
        machine: Machine,
        options: &CompileOptions,
        observer: Observer,
        compile: &dyn Fn(&Job) -> Result<Verified>,
    ) -> Result<Plan> {
        let (base, text) = (self.model()?, self.carried_text());
        let (mut job, added_tokens) = self.job(&text, &base, machine)?;
        let (model, dataset) = (&base.files, self.dataset(&job, &base.files, options, observer)?);
        job.data = dataset.as_ref().map(Dataset::facts);

        let mut verified = compile(&job)?;
        ftc_runtime::check_rewards(&verified)?;
        let table = model.tensor_table(&verified.model.dialect)?;
        let surplus = table.map(|table| ftc_runtime::check_weights(&verified, &table)).transpose()?.flatten();
        // Only a plan names the embedding and the head, and says whether they are frozen.
        let unlearned = self.unlearned_tokens(&verified, model, dataset.as_ref())?;
        if unlearned != job.unlearned {
            verified = compile(&Job { unlearned, ..job })?;
        }
        if !options.no_data {
            ftc_runtime::check_samples(&verified, model, &self.root)?;
        }
        let warnings = dataset
            .iter()
            .flat_map(Dataset::warnings)
            .chain(&added_tokens)
            .chain(&surplus)
            .chain(&verified.explanation.warnings);
        warnings.for_each(|warning| observer(Event::Warning(warning.clone())));
        Ok(Plan { verified: verified.read_from(self.origin.clone()), root: self.root.clone() })
    }

    /// The old rows that train: those of the data's special tokens that the base never learned, and those that the
    /// adapter to start from has trained. `None` if that cannot be told yet.
    fn unlearned_tokens(
        &self,
        plan: &Verified,
        model: &ModelFiles,
        data: Option<&Dataset>,
    ) -> Result<Option<Vec<u32>>> {
        let Some(adapter) = &plan.adapter else { return Ok(Some(Vec::new())) };
        if let Some(settled) = self.unlearned.clone() {
            return Ok(Some(old_ids(settled, plan)));
        }
        let start = adapter.init_from.as_ref().map(|folder| self.root.join(folder)).and_then(|folder| {
            peft::trained_ids(&folder).filter(|ids| !ids.is_empty()).or_else(|| ftc_runtime::unlearned_in(&folder))
        });
        // An adapter or a checkpoint that has rows holds all of them, so no more can join.
        if let Some(start) = start {
            return Ok(Some(old_ids(start, plan)));
        }
        let used = data.map(|data| Vec::from_iter(data.special_tokens().iter().map(|(id, _)| *id)));
        used.map_or(Ok(None), |used| ftc_runtime::unlearned_tokens(plan, model, &used))
    }
}

/// Those of `ids` that the checkpoint has a row for and that no added token takes, ascending.
fn old_ids(ids: Vec<u32>, plan: &Verified) -> Vec<u32> {
    let added = &plan.model.added;
    let is_old = |id: &u32| (*id as usize) < added.stored_rows && !added.new_rows.contains(&(*id as usize));
    BTreeSet::from_iter(ids.into_iter().filter(is_old)).into_iter().collect()
}

fn this_machine(device: &Device, threads: Option<usize>) -> Machine {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let gpus = if matches!(device, Device::Auto | Device::Gpu) { gpus() } else { Gpus::default() };
    let (memory, free_memory) = (ftc_runtime::machine_memory(), ftc_runtime::free_memory());
    Machine { memory, free_memory, cores: threads.unwrap_or(cores), gpus }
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
