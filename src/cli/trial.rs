//! What `ftc eval` and `ftc generate` share: the plan whose result they try, and where.

use clap::Args;
use ftc::internal::Observer;
use ftc::{CompileOptions, Error, Plan, RunOptions};

use super::Result;
use super::input::{Input, Job};
use super::machine::Machine;

#[derive(Args)]
pub struct Trial {
    #[command(flatten)]
    input: Input,
    /// Run on one device of this machine, whatever the job's target
    #[arg(long, value_parser = ["cpu", "gpu"], ignore_case = true)]
    device: Option<String>,
    #[command(flatten)]
    machine: Machine,
}

impl Trial {
    pub fn run<T>(
        &self,
        needs_data: bool,
        observer: Observer,
        work: impl FnOnce(&Plan, &RunOptions) -> Result<T>,
    ) -> Result<T> {
        let (job, threads, options) = (self.input.read()?, self.machine.threads(), self.machine.options());
        if self.device.is_none() {
            return job.into_plan(threads, observer).and_then(|plan| work(&plan, &options)).map_err(offer_device);
        }
        let mut here = CompileOptions::default();
        (here.device, here.no_data, here.threads) = (self.device.clone(), !needs_data, threads);
        let plan = match job {
            Job::Plan(plan) => plan.retarget(&here, observer)?,
            Job::Spec(spec) => spec.for_its_result().retarget(&here, observer)?,
        };
        work(&plan, &options)
    }
}

/// For a target that this machine is not.
fn offer_device(mut error: Error) -> Error {
    if error.field.as_deref().is_some_and(|field| field.starts_with("target.")) {
        let offer = "add `--device cpu` or `--device gpu` to run on one device of this machine";
        error.remedy = format!("{offer}\nfor the job's own target, {}", error.remedy);
    }
    error
}
