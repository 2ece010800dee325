//! A program with a plan built in, which teaches a tiny model to count. It makes its own batches, and needs neither
//! the compiler nor a data file:
//!
//! ```text
//! cargo run --example embed --no-default-features
//! ```

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use ftc::{Error, Event, Example, Plan, RunOptions};

/// Compiled from `embed/job.ron`, which says how.
pub const PLAN: &[u8] = include_bytes!("embed/job.plan");

/// Two numbers as the prompt, and the six that follow them as the response.
fn count_from(first: usize, vocabulary: usize) -> Example {
    let ids = Vec::from_iter((first..first + 8).map(|number| (number % vocabulary) as u32));
    Example::completion(&ids[..2], &ids[2..])
}

/// Gives the loss before and after training, and the adapter's folder. `root` stands for the folder of `job.ron`.
pub fn train(root: &Path) -> Result<(f64, f64, PathBuf), Error> {
    let plan = Plan::from_bytes(PLAN, root)?;
    let figures = plan.figures();
    println!("training {} parameters in {} bytes", figures.trainable_parameters, figures.peak_bytes_per_rank);

    let mut options = RunOptions::default();
    options.overwrite = true;
    let mut session = plan.start(&options, |event| match event {
        Event::Step(step) if step.step % 10 == 0 => println!("step {}: loss {:.3}", step.step, step.loss),
        Event::Warning(warning) => eprintln!("warning: {warning}"),
        _ => {}
    })?;

    let all = Vec::from_iter((0..figures.vocabulary).map(|first| count_from(first, figures.vocabulary)));
    let before = session.evaluate(&all)?.loss;
    let mut examples = (0..).map(|number| count_from(number * 7, figures.vocabulary));
    while session.done_steps() < session.steps() {
        session.step(&Vec::from_iter(examples.by_ref().take(figures.sequences_per_step)))?;
    }
    Ok((before, session.evaluate(&all)?.loss, session.export()?))
}

fn main() -> ExitCode {
    match train(&Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/embed")) {
        Ok((before, after, adapter)) => {
            println!("the loss fell from {before:.3} to {after:.3}; the adapter is in {}", adapter.display());
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
