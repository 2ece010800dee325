//! `ftc merge`.

use std::num::NonZero;
use std::path::{Path, PathBuf};

use clap::Args;
use ftc::{CompileOptions, Error, MergeOptions, Plan, Spec};

use super::progress::Progress;
use super::run::stop_on_signals;
use super::{Result, is_plan, open, terminal};

#[derive(Args)]
pub struct Merge {
    /// A plan, or a spec to compile first
    plan: PathBuf,
    /// The folder to write, which must be new or empty
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Replace the earlier merge that is in the folder
    #[arg(long)]
    overwrite: bool,
    /// Write f32 instead of the spec's precision, which rounds the smallest changes away
    #[arg(long)]
    f32: bool,
    /// The most weights in one file [default: 5GB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    shard_size: Option<usize>,
    /// Compute threads [default: the cores]
    #[arg(long, value_name = "N")]
    threads: Option<NonZero<usize>>,
}

fn size(text: &str) -> std::result::Result<usize, &'static str> {
    ftc_compiler::spec::parse_size(text).ok_or("give a size with its unit, such as 2GB")
}

/// A merge reads only a plan's table of parameters, so a spec needs neither its target nor, as a rule, its data.
fn for_the_host(file: &Path) -> Option<Plan> {
    let spec = (!is_plan(file)).then(|| Spec::load(file).ok())??;
    [true, false].into_iter().find_map(|no_data| {
        let mut options = CompileOptions::default();
        (options.no_data, options.device, options.memory) = (no_data, Some("cpu".into()), Some("1024TiB".into()));
        spec.compile(&options, |_| ()).ok()
    })
}

pub fn merge(arguments: &Merge, progress: &Progress) -> Result {
    let observer = &|event| progress.show(event);
    let plan = for_the_host(&arguments.plan).map_or_else(|| open(&arguments.plan, None, observer), Ok)?;
    let mut options = MergeOptions::default();
    (options.overwrite, options.f32) = (arguments.overwrite, arguments.f32);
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
