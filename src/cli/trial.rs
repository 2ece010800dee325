//! What the commands that use a run's result share: the plan whose result it is, and which checkpoint.

use clap::Args;
use ftc::internal::Observer;
use ftc::{Checkpoint, CompileOptions, Error, Plan, RunOptions};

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
    /// `base` says that `work` uses the model as it was before training.
    pub fn run<T>(
        &self,
        needs_data: bool,
        base: bool,
        observer: Observer,
        work: impl FnOnce(&Plan, &RunOptions) -> Result<T>,
    ) -> Result<T> {
        let (mut options, mut here) = (self.machine.options(), CompileOptions::default());
        options.checkpoint = self.choice.checkpoint;
        (here.device, here.threads) = (self.device.clone(), self.machine.threads());
        let job = match self.input.read()? {
            Job::Spec(spec) if !base => Job::Spec(Box::new(spec.for_its_result(options.checkpoint))),
            job => job,
        };
        if self.device.is_some() {
            here.no_data = !needs_data;
            let plan = match job {
                Job::Plan(plan) => plan.retarget(&here, observer)?,
                Job::Spec(spec) => spec.retarget(&here, observer)?,
            };
            return work(&plan, &options);
        }
        let plan = match job {
            Job::Plan(plan) => Ok(*plan),
            Job::Spec(spec) => spec.compile_trained(&here, observer).or_else(|error| {
                here.no_data = true;
                if needs_data { Err(error) } else { spec.compile_trained(&here, observer).map_err(|_| error) }
            }),
        };
        plan.and_then(|plan| work(&plan, &options)).map_err(offer_device)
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
