//! The library's results, with the fields of the Python classes that they become.

use ftc::{Evaluation, Event, Figures, Outcome, Reply};
use serde_json::{Value, json};

/// An object of these fields of a struct.
macro_rules! fields {
    ($value:expr; $($field:ident)*) => { json!({ $(stringify!($field): $value.$field),* }) };
}

pub fn evaluation(it: &Evaluation) -> Value {
    fields!(it; step loss perplexity token_accuracy reward_margin ranking_accuracy reward kl records trained_tokens)
}

pub fn figures(it: &Figures) -> Value {
    fields!(it; parameters trainable_parameters vocabulary steps sequences_per_step tokens_per_record tokens_per_sequence
        ranks nodes peak_bytes_per_rank budget_bytes_per_rank host_bytes_per_rank sent_bytes_per_step
        estimated_step_seconds)
}

pub fn reply(it: &Reply) -> Value {
    fields!(it; text tokens is_finished record)
}

pub fn outcome(outcome: &Outcome) -> Value {
    match outcome {
        Outcome::Finished { export, steps, exported_step, .. } => {
            json!({"steps": steps, "export": export.to_string_lossy(), "exported_step": exported_step})
        }
        Outcome::Stopped { step, .. } => json!({"steps": step, "export": null, "exported_step": null}),
        _ => Value::Null,
    }
}

/// The name of its class, and its fields.
pub fn event(event: &Event) -> Option<Value> {
    Some(match event {
        Event::Progress { what, done, total, .. } => json!(["Progress", {"what": what, "done": done, "total": total}]),
        Event::Started { done_steps, steps, threads, kernels, .. } => {
            json!(["Started", {"done_steps": done_steps, "steps": steps, "threads": threads, "kernels": kernels}])
        }
        Event::Step(it) => {
            json!(["Step", fields!(it; step loss grad_norm lr tokens seconds reward_margin ranking_accuracy reward)])
        }
        Event::Evaluated(it) => json!(["Evaluation", evaluation(it)]),
        Event::Saved { step, .. } => json!(["Saved", {"step": step}]),
        Event::Sample { prompt, reply, trained, .. } => {
            json!(["Sample", {"prompt": prompt, "reply": reply, "trained": trained}])
        }
        Event::Note(text) => json!(["Note", {"text": text}]),
        Event::Warning(warning) => json!(["Warning", {"text": warning.to_string()}]),
        _ => return None,
    })
}
