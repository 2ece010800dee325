//! `ftc eval`.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::Args;
use ftc::internal::Observer;
use ftc::{Evaluation, Event, Plan};
use serde_json::{Map, Value};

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
    let evaluation = evaluate(&plan, &machine.options(), |event| match event {
        Event::Evaluated(_) => is_first.store(true, Ordering::Relaxed),
        other => observer(other),
    })?;
    if is_first.into_inner() { terminal::result(&format!("{}\n", json(&evaluation))) } else { Ok(()) }
}

/// Another objective's measures are left out.
fn json(evaluation: &Evaluation) -> Value {
    let measures = [
        ("loss", Some(evaluation.loss)),
        ("perplexity", evaluation.perplexity),
        ("token_accuracy", evaluation.token_accuracy),
        ("reward_margin", evaluation.reward_margin),
        ("ranking_accuracy", evaluation.ranking_accuracy),
    ];
    let counts = [("records", evaluation.records), ("trained_tokens", evaluation.trained_tokens)];
    let measures = measures.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?.into())));
    Map::from_iter(measures.chain(counts.map(|(key, count)| (key.to_owned(), count.into())))).into()
}
