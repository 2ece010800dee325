//! `ftc run`.

use std::num::NonZero;
use std::time::{Duration, Instant};

use crate::{Event, Outcome};
use clap::Args;
use ftc_ir::units::{duration, plural};

use super::input::Input;
use super::machine::Machine;
use super::progress::Progress;
use super::{Result, curve, signals, terminal};

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    input: Input,
    /// Go on from the last whole checkpoint, also with more steps or epochs; start afresh if there is none
    #[arg(long)]
    resume: bool,
    /// Replace the run that is in the output folder, once this one has saved
    #[arg(long, conflicts_with = "resume")]
    overwrite: bool,
    /// Save and exit once step N is done
    #[arg(long, value_name = "N")]
    stop_after: Option<NonZero<usize>>,
    /// How long ranks wait for a silent one before all give up
    #[arg(long, value_name = "SECONDS", default_value = "1800")]
    timeout: NonZero<u32>,
    /// Show time, FLOP/s and bytes/s by op, and write a trace that Perfetto opens
    #[arg(long)]
    profile: bool,
    /// The least time between two saves, where the spec sets no cadence
    #[arg(long, value_name = "SECONDS", hide = true)]
    save_period: Option<u64>,
    #[command(flatten)]
    machine: Machine,
}

pub fn run(arguments: &Run, progress: &Progress) -> Result {
    let launched = Instant::now();
    signals::survive_file_limit();
    let plan = arguments.input.open(arguments.machine.threads(), &|event| progress.show(event))?;
    let mut options = arguments.machine.options();
    (options.resume, options.overwrite) = (arguments.resume, arguments.overwrite);
    options.profile = arguments.profile;
    options.stop_after = arguments.stop_after.map(NonZero::get);
    options.save_period = arguments.save_period.map_or(options.save_period, Duration::from_secs);
    options.stall_timeout = Duration::from_secs(arguments.timeout.get().into());

    // Of several nodes only the first gets events, and only it should speak.
    let (alone, started) = (plan.figures().nodes == 1, std::sync::Once::new());
    let introduce = || progress.suspend(|| terminal::note(&plan.summary().to_string()));
    let stop_on_signals =
        || signals::stop_on_signals(&options.stop, "a signal will lose the steps since the last checkpoint");
    if alone {
        introduce()
    } else {
        stop_on_signals()
    }
    let outcome = plan.train(&options, |event| {
        if let Event::Started { .. } = event {
            // Until now there was nothing to save, so a signal could simply end the process.
            started.call_once(|| if alone { stop_on_signals() } else { introduce() });
        }
        progress.show(event);
    })?;

    progress.clear();
    if !alone && !started.is_completed() {
        return Ok(());
    }
    match plan.losses() {
        Ok(losses) => {
            let rewards = curve::draw("reward", &losses.rewards[0], &losses.rewards[1]);
            rewards
                .or_else(|| curve::draw("loss", &losses.training, &losses.evaluation))
                .iter()
                .for_each(|chart| terminal::note(chart));
        }
        Err(error) => terminal::warn(&error),
    }
    match outcome {
        Outcome::Finished { export, steps, .. } => {
            let time = duration(launched.elapsed().as_secs_f64());
            terminal::note(&format!(
                "finished {} in {time}; the result is in {}",
                plural(steps, "step"),
                export.display()
            ));
            plan.serving().iter().for_each(|advice| terminal::note(advice));
        }
        Outcome::Stopped { step, .. } if !arguments.input.file.is_file() => {
            terminal::note(&format!("stopped after step {step}; to go on, give the same spec again with `--resume`"));
        }
        Outcome::Stopped { step, .. } => {
            terminal::note(&format!(
                "stopped after step {step}; go on with `ftc run {} --resume`",
                arguments.input.words()
            ));
        }
        _ => {}
    }
    Ok(())
}
