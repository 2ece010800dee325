//! A plan's job compiled again: for one device of this machine, to generate with, on the unquantized base, or as far as one pass.

use ftc_compiler::spec::{self, Optimizer, Quantize, Recompute};
use ftc_compiler::{Gpu, Gpus, GraphPass, Job, Machine};
use ftc_ir::job::{EvalRecords, ModelSource};
use ftc_ir::plan::Device;

use crate::internal::Observer;
use crate::{Checkpoint, CompileOptions, Error, Plan, Result, Setting, Spec};

impl Spec {
    /// With the rows that its export or `checkpoint` has trained, so that the plan fits that whatever the data.
    #[doc(hidden)]
    #[must_use]
    pub fn for_its_result(mut self, checkpoint: Option<Checkpoint>) -> Self {
        self.unlearned = ftc_runtime::unlearned_in_result(&self.root.join(&self.settings.output.dir), checkpoint);
        self
    }

    /// Holds the spec to a plan's target, and returns a machine that has it. So every node compiles it alike.
    pub(crate) fn pin_target(&mut self, device: &Device, ranks: usize, threads: usize, budget: usize) -> Machine {
        let (device, gpus) = match device {
            Device::Cpu => (spec::Device::Cpu, Gpus::default()),
            Device::Cuda { card } => (spec::Device::Gpu, Gpus::Found(vec![Gpu { name: card.clone(), memory: budget }])),
        };
        let target = &mut self.settings.target;
        (target.device, target.ranks) = (device, Some(ranks));
        (target.threads, target.memory) = (Some(threads), Some(format!("{budget}B")));
        Machine { memory: None, free_memory: None, cores: threads, gpus }
    }

    /// A plan has room to train in, so that is made as small as it can be.
    fn least_training(&mut self) {
        let settings = &mut self.settings;
        (settings.train.micro_batch, settings.train.recompute) = (1, Recompute::Auto);
        settings.train.optimizer = Optimizer::Sgd { lr: settings.learning_rate() };
    }

    pub(crate) fn on_one_device(&mut self) {
        (self.settings.target, self.settings.sharding) = Default::default();
        self.settings.target.ranks = Some(1);
    }

    /// A plan for one rank on `options.device`, which is only to evaluate.
    #[doc(hidden)]
    pub fn retarget(mut self, options: &CompileOptions, observer: Observer) -> Result<Plan> {
        self.least_training();
        self.on_one_device();
        self.compile_without_start(options, observer).map_err(|mut error| {
            if error.field.as_deref() == Some("target.memory") {
                error.remedy = "use a machine with more memory, or `ftc merge` and another runtime".to_owned();
            }
            error
        })
    }
}

impl Plan {
    /// As [`Spec::retarget`], of the spec that the plan carries, and on the same model and data.
    #[doc(hidden)]
    pub fn retarget(&self, options: &CompileOptions, observer: Observer) -> Result<Self> {
        self.check_same_job(self.spec()?.retarget(options, observer)?)
    }

    /// As [`Spec::for_generation`], of the spec that the plan carries, and on the same model.
    #[doc(hidden)]
    pub fn for_generation(&self, sequences: usize, options: &CompileOptions) -> Result<Self> {
        let (old, mut spec) = (&*self.verified, self.spec()?);
        let (sizes, target) = ((old.data.recipe.positions(old.data.facts.as_ref()), sequences), &old.target);
        self.check_same_job(if options.device.is_some() {
            spec.on_one_device();
            spec.on_this_machine(options, &|_| (), |spec, machine, quiet| {
                spec.compile_generation(machine, sizes, quiet)
            })?
        } else {
            let here = ftc_runtime::machine_memory().filter(|_| target.device == Device::Cpu);
            let budget = here.map_or(target.budget, |memory| target.budget.min(memory / target.ranks));
            let machine = spec.pin_target(&target.device, target.ranks, target.thread_cap, budget);
            spec.compile_generation(machine, sizes, &|_| ())?
        })
    }

    /// A plan for the same devices that keeps the model's original weights, which is only to evaluate.
    #[doc(hidden)]
    pub fn unquantized(&self) -> Result<Self> {
        let (old, mut spec) = (&*self.verified, self.spec()?);
        ftc_runtime::check_has_original(old, &spec.model()?.files)?;
        let (settings, mut options) = (&mut spec.settings, CompileOptions::default());
        (settings.quantize, settings.target.nodes) = (Quantize::Off, old.target.nodes);
        (options.ranks, options.no_data) = (Some(old.target.ranks), old.data.facts.is_none());
        if old.target.device == Device::Cpu {
            (options.device, settings.target.memory) = (Some("cpu".to_owned()), None);
        }
        if old.target.ranks == 1 {
            settings.sharding = Default::default();
        }
        spec.least_training();
        self.check_same_job(spec.compile_without_start(&options, &|_| ())?)
    }

    /// The graph of each kind of block once `pass` has run.
    #[doc(hidden)]
    pub fn explain_after(&self, pass: GraphPass) -> Result<String> {
        let (old, mut spec) = (&*self.verified, self.spec()?);
        let machine = spec.pin_target(&old.target.device, old.target.ranks, old.target.thread_cap, old.target.budget);
        spec.settings.target.host_memory = old.target.host_budget.map(|budget| format!("{budget}B"));
        let model = spec.model()?;
        let (job, _) = spec.job("", &model, machine)?;
        ftc_compiler::graphs_after(
            &Job { data: old.data.facts.as_ref(), unlearned: spec.unlearned.clone(), ..job },
            pass,
        )
    }

    /// The spec that the plan carries, held to the files that it read and to the defaults that it was compiled with.
    fn spec(&self) -> Result<Spec> {
        let (old, mut spec) = (&*self.verified, Spec::parse(&self.verified.spec, &self.root)?);
        if let ModelSource::Hub { revision, .. } = &old.model.source {
            spec.set("model.revision", revision)?;
        }
        let recipe = old.data.pinned_recipe();
        spec.set("data.source", Setting::ron(spec::Sources(recipe.sources).to_ron()))?;
        if let (Some(_), EvalRecords::Sources(sources)) = (&spec.settings.data.eval_source, recipe.eval) {
            spec.set("data.eval_source", Setting::ron(spec::Sources(sources).to_ron()))?;
        }
        let data = &mut spec.settings.data;
        (data.overlong, data.text_files, data.prompt_format) =
            (recipe.overlong, recipe.text_files, recipe.prompt_format);
        data.max_len = recipe.whole_up_to.is_none().then_some(recipe.max_len);
        spec.unlearned = Some(old.model.added.unlearned.clone());
        Ok(spec)
    }

    fn check_same_job(&self, plan: Self) -> Result<Self> {
        let (old, new) = (&self.verified, &plan.verified);
        let stale = |what: &str| {
            let cause = format!("the plan is stale: {what} has changed since it was compiled");
            Err(Error::new(cause, "pass the spec instead of the plan"))
        };
        match (&old.data.facts, &new.data.facts) {
            _ if old.model.fingerprint != new.model.fingerprint => stale("the model's config.json"),
            _ if old.model.added.new_rows != new.model.added.new_rows => Err(Error::new(
                "the plan is stale: the tokenizer now gives the added tokens other ids",
                "compile the spec again",
            )),
            (Some(then), Some(now)) if then.fingerprint != now.fingerprint && !old.migrated => {
                stale("the data, tokenizer or chat template")
            }
            _ => Ok(plan),
        }
    }
}
