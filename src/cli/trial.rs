//! What the commands that use a run's result share: the plan whose result it is, and which checkpoint.

use std::time::Duration;

use crate::internal::Observer;
use crate::{Checkpoint, CompileOptions, Error, Plan, RunOptions};
use clap::Args;
use ftc_runtime::Generator;

use super::Result;
use super::input::{Input, Job};
use super::machine::Machine;

#[derive(Args)]
pub struct Choice {
    /// The checkpoint to use: a step's number, `best` by evaluation loss, or `last` [default: the newest result]
    #[arg(long, value_name = "N|best|last", value_parser = checkpoint)]
    pub checkpoint: Option<Checkpoint>,
}

fn checkpoint(text: &str) -> std::result::Result<Checkpoint, String> {
    text.parse().map_err(|error: Error| error.remedy)
}

#[derive(Args)]
pub struct Trial {
    #[command(flatten)]
    input: Input,
    #[command(flatten)]
    choice: Choice,
    /// Run on one device of this machine, whatever the job's target
    #[arg(long, value_parser = ["cpu", "gpu"], ignore_case = true)]
    device: Option<String>,
    #[command(flatten)]
    machine: Machine,
}

impl Trial {
    /// `base` says that the command uses the model as it was before training.
    fn open(&self, base: bool) -> Result<(Job, RunOptions, CompileOptions)> {
        let (mut options, mut here) = (self.machine.options(), CompileOptions::default());
        options.checkpoint = self.choice.checkpoint;
        (here.device, here.threads) = (self.device.clone(), self.machine.threads());
        let job = match self.input.read()? {
            Job::Spec(spec) if !base => Job::Spec(Box::new(spec.for_its_result(options.checkpoint))),
            job => job,
        };
        Ok((job, options, here))
    }

    fn with_offer<T>(&self, result: Result<T>) -> Result<T> {
        if self.device.is_some() { result } else { result.map_err(offer_device) }
    }

    pub fn evaluate<T>(
        &self,
        base: bool,
        observer: Observer,
        work: impl FnOnce(&Plan, &RunOptions) -> Result<T>,
    ) -> Result<T> {
        let (job, options, here) = self.open(base)?;
        let plan = match (job, &self.device) {
            (Job::Plan(plan), Some(_)) => plan.retarget(&here, observer),
            (Job::Spec(spec), Some(_)) => spec.retarget(&here, observer),
            (Job::Plan(plan), None) => Ok(*plan),
            (Job::Spec(spec), None) => spec.compile_trained(&here, observer),
        };
        self.with_offer(plan.and_then(|plan| work(&plan, &options)))
    }

    /// Lends `work` a generator of up to `sequences` replies at once.
    pub fn generate(
        &self,
        (base, sequences): (bool, usize),
        observer: Observer,
        work: impl FnOnce(&Generator, &RunOptions) -> Result,
    ) -> Result {
        let (job, mut options, mut here) = self.open(base)?;
        // The other ranks wait while a person types.
        (here.no_data, options.stall_timeout) = (self.device.is_some(), Duration::from_hours(24));
        let plan = match job {
            Job::Plan(plan) => plan.for_generation(sequences, &here),
            Job::Spec(spec) => spec.for_generation(sequences, &here, observer),
        };
        self.with_offer(plan.and_then(|plan| work(&plan.generator(base, &options, observer)?, &options)))
    }
}

/// A merge or an export reads only a plan's table of parameters, so a spec needs neither its target nor, as a rule, its
/// data.
pub fn for_the_host(input: &Input, checkpoint: Option<Checkpoint>, observer: Observer) -> Result<Plan> {
    let spec = match input.read()? {
        Job::Plan(plan) => return Ok(*plan),
        Job::Spec(spec) => spec.for_its_result(checkpoint),
    };
    let quick = [true, false].into_iter().find_map(|no_data| {
        let mut options = CompileOptions::default();
        (options.no_data, options.device, options.memory) = (no_data, Some("cpu".into()), Some("1024TiB".into()));
        spec.compile_trained(&options, &|_| ()).ok()
    });
    quick.map_or_else(|| spec.compile_trained(&CompileOptions::default(), observer), Ok)
}

/// For a target that this machine is not.
fn offer_device(mut error: Error) -> Error {
    if error.field.as_deref().is_some_and(|field| field.starts_with("target.")) {
        let offer = "add `--device cpu` or `--device gpu` to run on one device of this machine";
        error.remedy = format!("{offer}\nfor the job's own target, {}", error.remedy);
    }
    error
}
