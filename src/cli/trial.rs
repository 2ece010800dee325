//! What `ftc eval` and `ftc generate` share: the plan whose result they try, and where.

use std::path::PathBuf;

use clap::Args;
use ftc::internal::Observer;
use ftc::{CompileOptions, Error, Plan, RunOptions, Spec};

use super::machine::Machine;
use super::{Result, is_plan, open};

#[derive(Args)]
pub struct Trial {
    /// A plan, or a spec to compile first
    plan: PathBuf,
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
        let (file, threads, options) = (&self.plan, self.machine.threads(), self.machine.options());
        if self.device.is_none() {
            return open(file, threads, observer).and_then(|plan| work(&plan, &options)).map_err(offer_device);
        }
        let mut here = CompileOptions::default();
        (here.device, here.no_data, here.threads) = (self.device.clone(), !needs_data, threads);
        let plan = match is_plan(file) {
            true => Plan::load(file)?.retarget(&here, observer)?,
            false => Spec::load(file)?.retarget(&here, observer)?,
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
