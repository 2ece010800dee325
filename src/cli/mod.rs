//! The command line: its arguments, and each command's wiring to the library.

mod arguments;
mod chat;
mod compile;
mod completions;
mod curve;
mod data;
mod diff;
mod eval;
mod explain;
mod export;
mod generate;
mod import;
mod init;
mod input;
mod machine;
mod merge;
mod progress;
mod run;
mod signals;
mod terminal;
mod trial;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::Error;
use crate::internal::Observer;
use clap::Parser;

use arguments::{Arguments, Command};
pub use input::check_plan_file;
use progress::Progress;

type Result<T = ()> = std::result::Result<T, Error>;

/// Runs the command, which the file `program` starts, and gives its exit status. It takes over the process's signals,
/// and may exit.
pub fn command(program: Option<PathBuf>, arguments: Vec<OsString>) -> u8 {
    program.inspect(|program| _ = machine::PROGRAM.set(program.clone()));
    terminal::honour_no_color();
    let progress = Progress::default();
    let observer: Observer = &|event| progress.show(event);
    let result = match Arguments::parse_from(arguments).command {
        Command::Compile(arguments) => compile::compile(arguments, observer),
        Command::Run(arguments) => run::run(&arguments, &progress),
        Command::Explain(arguments) => arguments.run(observer),
        Command::Diff(arguments) => arguments.run(observer),
        Command::Data { input, json } => input.spec("`ftc data`").and_then(|spec| data::show(&spec, json, observer)),
        Command::Merge(arguments) => merge::merge(&arguments, &progress),
        Command::Export(arguments) => export::export(&arguments, &progress),
        Command::Eval(arguments) => eval::eval(&arguments, observer),
        Command::Generate(arguments) => arguments.run(observer),
        Command::Chat(arguments) => chat::chat(&arguments, observer),
        Command::Fetch(input) => fetch(&input, &progress),
        Command::Import(arguments) => import::import(arguments),
        Command::Init(arguments) => init::init(arguments),
        Command::Doctor => doctor(),
        Command::Probe { card, variant, cache } => probe(card, &variant, &cache),
        Command::Completions(arguments) => arguments.run(),
    };
    progress.clear();
    // Under Python, nothing flushes it at the exit.
    _ = std::io::Write::flush(&mut std::io::stdout());
    result.map_or_else(|error| terminal::fail(&error), |()| 0)
}

fn fetch(input: &input::Input, progress: &Progress) -> Result {
    input.spec("`ftc fetch`")?.fetch(&|event| progress.show(event))?;
    progress.clear();
    terminal::note("the model and the data are here; `HF_HUB_OFFLINE=1` keeps a run off the network");
    Ok(())
}

fn doctor() -> Result {
    let mut shown = Ok(());
    crate::internal::doctor(|line| shown = shown.clone().and_then(|()| terminal::result(line))).and(shown)
}

fn probe(card: usize, variant: &str, cache: &Path) -> Result {
    let plan = std::io::read_to_string(std::io::stdin()).map_err(Error::bug)?;
    let plan = ftc_ir::Verified::new(ftc_ir::Plan::from_bytes(plan.as_bytes())?)?;
    ftc_cuda::probe_for_parent(&plan, card, variant, cache, &|line| _ = terminal::result(&format!("{line}\n")))
}
