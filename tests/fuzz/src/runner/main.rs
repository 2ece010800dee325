//! `fuzz [TARGET [INPUT...]]`: fuzzes every target or one, or runs saved inputs again. See `docs/fuzzing.md`.
//!
//! A target runs in a process of its own, which notes each input before it reads it. So a crash loses no input.

mod guard;
mod mutate;
mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::atomic::Ordering::Relaxed;
use std::{env, fs};

use ftc_fuzz::{Bench, Seed, TARGETS, Target};
use mutate::Mutator;

/// Set in a target's own process, to its temporary folder.
const SCRATCH: &str = "FTC_FUZZ_SCRATCH";
const IN_HAND: &str = "input";

fn main() -> ExitCode {
    let arguments = Vec::from_iter(env::args().skip(1));
    let (name, inputs) =
        arguments.split_first().map_or((None, &[][..]), |(name, inputs)| (Some(name.as_str()), inputs));
    if let Some(side @ ("--read-before-arena" | "--read-past-arena")) = name {
        return guard::trespass(side.contains("past")).into();
    }
    let targets = Vec::from_iter(TARGETS.iter().filter(|target| name.is_none_or(|name| name == target.name)));
    let passed = match (&targets[..], env::var_os(SCRATCH)) {
        ([], _) => {
            eprintln!("the targets are {}", Vec::from_iter(TARGETS.iter().map(|target| target.name)).join(", "));
            false
        }
        ([target], Some(scratch)) => {
            watch::start();
            let bench = Bench::new(target);
            if inputs.is_empty() { fuzz(target, &bench, scratch.as_ref()) } else { replay(&bench, inputs) }
        }
        _ => targets.iter().filter(|target| !supervise(target, inputs)).count() == 0,
    };
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn supervise(target: &Target, inputs: &[String]) -> bool {
    let scratch = tempfile::tempdir().unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    command.arg(target.name).args(inputs).env("HF_HUB_OFFLINE", "1");
    command.envs([SCRATCH, "TMPDIR", "HF_HOME", "HF_HUB_CACHE", "FTC_CACHE"].map(|name| (name, scratch.path())));
    let status = command.status().unwrap();
    if let (None, Ok(input)) = (status.code(), fs::read(scratch.path().join(IN_HAND))) {
        report(target, &input, &format!("the process ended with {status}"));
    }
    status.success()
}

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

fn run(bench: &Bench, input: &[u8]) -> Result<ftc_ir::Result<()>, watch::Fault> {
    watch::watched(|| bench.run(input).expect("the input's first line names no seed"))
}

fn fuzz(target: &Target, bench: &Bench, scratch: &Path) -> bool {
    let mut kinds = BTreeMap::<_, Vec<&Seed>>::new();
    bench.seeds.iter().for_each(|seed| kinds.entry(seed.label.split(' ').next()).or_default().push(seed));
    // If a seed itself were refused, its mutants would show little.
    for seed in kinds.values().map(|seeds| seeds[0]) {
        bench.run(&seed.input(&seed.content)).unwrap().unwrap_or_else(|error| panic!("{}: {error}", seed.label));
    }
    let (cases, random) = (setting("FTC_FUZZ_CASES").unwrap_or(target.cases), setting("FTC_FUZZ_SEED").unwrap_or(0));
    let mut mutator = Mutator { random: fastrand::Rng::with_seed(random), seeds: &bench.seeds, words: target.words };
    let (mut accepted, mut executed, mut faults, mut seen) = (0, 0, 0, BTreeSet::new());
    for seeds in kinds.values().cycle().take(cases as usize) {
        let seed = seeds[mutator.random.usize(..seeds.len())];
        let (input, arenas) = (seed.input(&mutator.mutant(seed)), guard::ARENAS.load(Relaxed));
        fs::write(scratch.join(IN_HAND), &input).unwrap();
        match run(bench, &input) {
            Ok(outcome) => accepted += u64::from(outcome.is_ok()),
            Err(fault) => {
                faults += 1;
                if seen.insert(fault.key) {
                    report(target, &input, &fault.text);
                }
            }
        }
        executed += u64::from(guard::ARENAS.load(Relaxed) > arenas);
    }
    let (name, seconds) = (target.name, watch::work().as_secs_f64());
    println!(
        "{name}: {cases} cases, {accepted} accepted, {executed} between guards, {faults} faults, {seconds:.1} CPU-s"
    );
    faults == 0
}

fn replay(bench: &Bench, files: &[String]) -> bool {
    let is_faulty = |file: &&String| {
        let outcome = run(bench, &fs::read(file).unwrap());
        match &outcome {
            Ok(Ok(())) => println!("{file}: accepted"),
            Ok(Err(error)) => println!("{file}: refused: {}", error.cause),
            Err(fault) => println!("{file}: FAULT: {}", fault.text),
        }
        outcome.is_err()
    };
    files.iter().filter(is_faulty).count() == 0
}

/// Saves the input in `faults/`, beside this program.
fn report(target: &Target, input: &[u8], fault: &str) {
    let folder: PathBuf = env::current_exe().unwrap().with_file_name("faults");
    let file = folder.join(format!("{}-{}", target.name, &blake3::hash(input).to_hex()[..8]));
    fs::create_dir_all(folder).and_then(|()| fs::write(&file, input)).unwrap();
    println!("FAULT: {fault}\n  again: fuzz {} {}", target.name, file.display());
}
