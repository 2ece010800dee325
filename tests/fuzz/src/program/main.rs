//! Runs the target that `FTC_FUZZ_TARGET` names, and ends at its first fault. See `docs/fuzzing.md`.
//!
//! Built by `cargo fuzz`, it is a fuzzer. Built by `cargo build`, it runs the files that it is given, or else the seeds.

#![cfg_attr(fuzzing, no_main)]

mod corpus;
mod guard;
mod heap;
#[cfg(not(fuzzing))]
mod replay;

use std::{env, panic, process};

use ftc_fuzz::{Bench, TARGETS, Target};
use libfuzzer_sys::{Corpus, fuzz_target};

thread_local! {
    static BENCH: Bench = Bench::new(target());
}

fn target() -> &'static Target {
    let name = env::var("FTC_FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).unwrap_or_else(|| {
        let names = Vec::from_iter(TARGETS.iter().map(|target| target.name)).join(", ");
        eprintln!("error: there is no target `{name}`\n  help: set FTC_FUZZ_TARGET to one of {names}");
        process::exit(2)
    })
}

/// A panic that the command would have printed is a fault, on any thread, and even if ftc then catches it.
fn abort_on_panics() {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if !ftc_formats::panics::are_contained() {
            print(panic);
            process::abort();
        }
    }));
}

/// libFuzzer calls it before it reads its corpus and dictionary.
fn start() {
    abort_on_panics();
    BENCH.with(|bench| {
        if let Some(folder) = env::var_os("FTC_FUZZ_FOLDER") {
            corpus::write(folder.as_ref(), &bench.seeds, target().words).expect("FTC_FUZZ_FOLDER can be written");
        }
    });
}

fuzz_target!(init: start(), |input: &[u8]| -> Corpus {
    BENCH.with(|bench| bench.run(input)).map_or(Corpus::Reject, |_| Corpus::Keep)
});

#[cfg(not(fuzzing))]
fn main() {
    replay::main();
}
