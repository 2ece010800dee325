//! `ftc merge`.

use std::num::NonZero;
use std::path::PathBuf;

use crate::{Gguf, MergeOptions};
use clap::{Args, ValueEnum};

use super::input::Input;
use super::progress::Progress;
use super::trial::{Choice, for_the_host};
use super::{Result, signals, terminal};

#[derive(Args)]
pub struct Merge {
    #[command(flatten)]
    input: Input,
    /// The folder to write, which must be new or empty; or with --gguf, the file
    #[arg(short, long, value_name = "PATH")]
    output: PathBuf,
    /// Write one GGUF file of this type for llama.cpp, and a Modelfile for Ollama: f16, bf16 or q8_0
    #[arg(long, value_name = "TYPE", value_parser = gguf, conflicts_with_all = ["f32", "shard_size"])]
    gguf: Option<Gguf>,
    #[command(flatten)]
    choice: Choice,
    /// Replace the earlier merge that is there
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

fn gguf(name: &str) -> std::result::Result<Gguf, String> {
    name.parse().map_err(|error: crate::Error| error.remedy)
}

pub fn merge(arguments: &Merge, progress: &Progress) -> Result {
    let observer = &|event| progress.show(event);
    signals::survive_file_limit();
    let plan = for_the_host(&arguments.input, arguments.choice.checkpoint, observer)?;
    let mut options = MergeOptions::default();
    options.checkpoint = arguments.choice.checkpoint;
    (options.overwrite, options.f32, options.gguf) = (arguments.overwrite, arguments.f32, arguments.gguf);
    options.onto_original = arguments.onto == Some(Onto::Original);
    options.threads = arguments.threads.map(NonZero::get);
    options.shard_bytes = arguments.shard_size.unwrap_or(options.shard_bytes);
    signals::stop_on_signals(
        &options.stop,
        "if you interrupt the merge, remove the `.ftc-merging` folder that it leaves",
    );
    plan.merge(&arguments.output, &options, observer)?;
    progress.clear();
    terminal::note(&format!("the merged model is in {}", arguments.output.display()));
    Ok(())
}
