//! The command line: its arguments, and each command's wiring to the library.

mod arguments;
mod completions;
mod curve;
mod data;
mod diff;
mod eval;
mod explain;
mod import;
mod init;
mod machine;
mod merge;
mod progress;
mod run;
mod terminal;
mod trial;

use std::io::Read;
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;
use ftc::internal::Observer;
use ftc::{CompileOptions, Error, Plan, Prompt, Spec};

use arguments::{Arguments, Command, Compile, Generate};
use progress::Progress;

type Result<T = ()> = std::result::Result<T, Error>;

pub fn main() -> ExitCode {
    terminal::honour_no_color();
    let progress = Progress::default();
    let observer: Observer = &|event| progress.show(event);
    let result = match Arguments::parse().command {
        Command::Compile(arguments) => compile(arguments, observer),
        Command::Run(arguments) => run::run(&arguments, &progress),
        Command::Explain(arguments) => arguments.run(observer),
        Command::Diff(arguments) => arguments.run(observer),
        Command::Data { spec, json } => load_spec(&spec, "data").and_then(|spec| data::show(&spec, json, observer)),
        Command::Merge(arguments) => merge::merge(&arguments, &progress),
        Command::Eval(arguments) => eval::eval(&arguments, observer),
        Command::Generate(arguments) => generate(arguments, observer),
        Command::Import(arguments) => import::import(arguments),
        Command::Init(arguments) => init::init(arguments),
        Command::Doctor => doctor(),
        Command::Completions(arguments) => arguments.run(),
    };
    progress.clear();
    result.map_or_else(|error| terminal::fail(&error), |()| ExitCode::SUCCESS)
}

/// Whether `file` is meant as a plan rather than a spec.
fn is_plan(file: &Path) -> bool {
    let mut start = Vec::new();
    _ = std::fs::File::open(file).and_then(|file| file.take(80).read_to_end(&mut start));
    // Where the first word is damaged, the checksum and the JSON after it still tell a plan from any spec.
    let has_checksum =
        start.windows(66).any(|text| text.ends_with(b"\n{") && text[..64].iter().all(u8::is_ascii_hexdigit));
    let begins_as_one = !start.is_empty() && ftc_ir::Plan::recognizes(&start);
    file.extension().is_some_and(|extension| extension == "plan") || begins_as_one || has_checksum
}

/// Loads the spec of a `command` that has no use for a plan.
fn load_spec(file: &Path, command: &str) -> Result<Spec> {
    if is_plan(file) {
        let remedy = format!("give `ftc {command}` the spec, a `.ron` file");
        return Err(Error::new("this is a plan, not a spec", remedy).at(file.display()));
    }
    Spec::load(file)
}

/// Loads a plan, or compiles a spec.
fn open(file: &Path, threads: Option<usize>, observer: Observer) -> Result<Plan> {
    if is_plan(file) {
        return Plan::load(file);
    }
    let mut options = CompileOptions::default();
    options.threads = threads;
    Spec::load(file)?.compile(&options, observer)
}

fn compile(arguments: Compile, observer: Observer) -> Result {
    let Compile { spec, output, json, no_data, device, ranks, memory } = arguments;
    let output = output.unwrap_or_else(|| spec.with_extension("plan"));
    let spec = load_spec(&spec, "compile")?;
    if output.exists() && !is_plan(&output) {
        let cause = format!("{} exists and is not a plan", output.display());
        return Err(Error::new(cause, "give `-o` the name of a new file, or of a plan to replace"));
    }
    let mut options = CompileOptions::default();
    (options.no_data, options.device, options.ranks, options.memory) = (no_data, device, ranks, memory);
    let plan = spec.compile(&options, observer)?;
    plan.save(&output)?;
    terminal::result(&match json {
        true => plan.summary().to_json() + "\n",
        false => format!("{}{:<12}{}\n", plan.summary(), "plan", output.display()),
    })
}

fn doctor() -> Result {
    let mut shown = Ok(());
    ftc::internal::doctor(|line| shown = shown.clone().and_then(|()| terminal::result(line))).and(shown)
}

fn generate(arguments: Generate, observer: Observer) -> Result {
    let Generate { trial, prompt, base, system, max_tokens, temperature } = arguments;
    let mut prompt = Prompt::new(prompt);
    (prompt.system, prompt.max_tokens, prompt.temperature) = (system, max_tokens, temperature);
    let generate = if base { Plan::generate_base } else { Plan::generate };
    let reply = trial.run(false, observer, |plan, options| generate(plan, &prompt, options, observer))?;
    terminal::result(&(reply + "\n"))
}
