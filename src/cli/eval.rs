//! `ftc eval`.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::Args;
use ftc::{Error, Event, Observer, Plan};

use super::arguments::Machine;
use super::{Result, open, terminal};

#[derive(Args)]
pub struct Eval {
    /// A plan, or a spec to compile first
    plan: PathBuf,
    /// Score the model as it was before training
    #[arg(long)]
    base: bool,
    #[command(flatten)]
    machine: Machine,
}

pub fn eval(Eval { plan, base, machine }: &Eval, observer: Observer) -> Result {
    let plan = open(plan, machine.threads(), observer)?;
    // Of several nodes only the first gets events, and only it should speak.
    let is_first = AtomicBool::new(false);
    let evaluate = if *base { Plan::evaluate_base } else { Plan::evaluate };
    let evaluation = evaluate(&plan, &machine.options(), &|event| match event {
        Event::Evaluated(_) => is_first.store(true, Ordering::Relaxed),
        other => observer(other),
    })?;
    let line = serde_json::to_string(&evaluation).map_err(Error::bug)? + "\n";
    if is_first.into_inner() { terminal::result(&line) } else { Ok(()) }
}
