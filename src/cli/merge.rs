//! `ftc merge`.

use std::num::NonZero;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use ftc::{CompileOptions, Error, MergeOptions, Plan, Spec};

use super::input::{Input, Job};
use super::progress::Progress;
use super::run::stop_on_signals;
use super::{Result, terminal};

#[derive(Args)]
pub struct Merge {
    #[command(flatten)]
    input: Input,
    /// The folder to write, which must be new or empty
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Replace the earlier merge that is in the folder
    #[arg(long)]
    overwrite: bool,
    /// Write f32 instead of the spec's precision
    #[arg(long)]
    f32: bool,
    /// After 4-bit training, the weights that the adapter goes into [default: dequantized]
    #[arg(long, value_name = "WEIGHTS")]
    onto: Option<Onto>,
    /// The most weights in one file [default: 5GB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    shard_size: Option<usize>,
    /// Compute threads [default: the cores]
    #[arg(long, value_name = "N")]
    threads: Option<NonZero<usize>>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Onto {
    /// Those that it was trained against
    Dequantized,
    /// Those of the model's files
    Original,
}

fn size(text: &str) -> std::result::Result<usize, &'static str> {
    ftc_compiler::spec::parse_size(text).ok_or("give a size with its unit, such as 2GB")
}

/// A merge reads only a plan's table of parameters, so a spec needs neither its target nor, as a rule, its data.
fn for_the_host(spec: &Spec) -> Option<Plan> {
    let spec = spec.clone().for_its_result();
    [true, false].into_iter().find_map(|no_data| {
        let mut options = CompileOptions::default();
        (options.no_data, options.device, options.memory) = (no_data, Some("cpu".into()), Some("1024TiB".into()));
        spec.compile(&options, |_| ()).ok()
    })
}

pub fn merge(arguments: &Merge, progress: &Progress) -> Result {
    let observer = &|event| progress.show(event);
    let job = arguments.input.read()?;
    let quick = if let Job::Spec(spec) = &job { for_the_host(spec) } else { None };
    let plan = quick.map_or_else(|| job.into_plan(None, observer), Ok)?;
    let mut options = MergeOptions::default();
    (options.overwrite, options.f32) = (arguments.overwrite, arguments.f32);
    options.onto_original = arguments.onto == Some(Onto::Original);
    options.threads = arguments.threads.map(NonZero::get);
    options.shard_bytes = arguments.shard_size.unwrap_or(options.shard_bytes);
    if let Err(error) = stop_on_signals(&options.stop) {
        let remedy = "if you interrupt the merge, remove the `.ftc-merging` folder that it leaves";
        terminal::warn(&Error::new(format!("cannot catch signals: {error}"), remedy));
    }
    plan.merge(&arguments.output, &options, observer)?;
    progress.clear();
    terminal::note(&format!("the merged model is in {}", arguments.output.display()));
    Ok(())
}
