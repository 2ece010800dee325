//! `ftc eval`.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::internal::Observer;
use crate::{Evaluation, Event, Plan};
use clap::Args;
use serde_json::{Map, Value};

use super::merge::Onto;
use super::trial::Trial;
use super::{Result, terminal};

#[derive(Args)]
pub struct Eval {
    /// Score the model as it was before training
    #[arg(long)]
    base: bool,
    /// After 4-bit training, the weights that the adapter goes onto [default: dequantized]
    #[arg(long, value_name = "WEIGHTS")]
    onto: Option<Onto>,
    #[command(flatten)]
    trial: Trial,
}

pub fn eval(Eval { base, onto, trial }: &Eval, observer: Observer) -> Result {
    // Of several nodes only the first gets events, and only it should speak.
    let is_first = AtomicBool::new(false);
    let evaluate = if *base { Plan::evaluate_base } else { Plan::evaluate };
    let original = *onto == Some(Onto::Original);
    let listen = |event| match event {
        Event::Evaluated(_) => is_first.store(true, Ordering::Relaxed),
        // The base is not the one that trained, as was asked.
        Event::Warning(warning) if original && warning.field.as_deref() == Some("quantize") => {}
        other => observer(other),
    };
    let evaluation = trial.evaluate(*base, observer, |plan, options| match original {
        true => evaluate(&plan.unquantized()?, options, listen),
        false => evaluate(plan, options, listen),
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
        ("kl", evaluation.kl),
        ("reward", evaluation.reward),
    ];
    let counts = [("records", evaluation.records), ("trained_tokens", evaluation.trained_tokens)];
    let measures = measures.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?.into())));
    Map::from_iter(measures.chain(counts.map(|(key, count)| (key.to_owned(), count.into())))).into()
}
