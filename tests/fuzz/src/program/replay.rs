//! The program without libFuzzer, which the tests run.

use std::hint::black_box;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, fs, thread};

use ftc_fuzz::Bench;

use crate::{BENCH, abort_on_panics, guard, heap};

pub fn main() {
    abort_on_panics();
    let arguments = Vec::from_iter(env::args().skip(1));
    match arguments.first().map(String::as_str) {
        // Faults on purpose, to show that they are noticed.
        Some("--read-before-arena") => read_beside_arena(false),
        Some("--read-past-arena") => read_beside_arena(true),
        Some("--panic-on-a-thread") => _ = thread::spawn(|| panic!("on purpose")).join(),
        Some("--take-too-much") => _ = black_box(Vec::<u8>::new().try_reserve(heap::MOST_BYTES + 1)),
        Some(_) => BENCH.with(|bench| arguments.iter().for_each(|file| run_file(bench, file))),
        None => BENCH.with(run_seeds),
    }
}

fn run_file(bench: &Bench, file: &str) {
    let input = fs::read(file).unwrap_or_else(|error| panic!("{file}: {error}"));
    match bench.run(&input).unwrap_or_else(|| panic!("the first line of {file} names no seed")) {
        Ok(()) => println!("{file}: accepted"),
        Err(error) => println!("{file}: refused: {}", error.cause),
    }
}

/// If a seed itself were refused, its mutants would show little.
fn run_seeds(bench: &Bench) {
    let (count, arenas) = (bench.seeds.len(), guard::ARENAS.load(Relaxed));
    for seed in &bench.seeds {
        bench.run(&seed.input()).unwrap().unwrap_or_else(|error| panic!("{}: {error}", seed.label));
    }
    println!("{count} seeds, {} arenas between guards", guard::ARENAS.load(Relaxed) - arenas);
}

/// Reads one byte beside a mapping that is made as an arena is.
fn read_beside_arena(past_end: bool) {
    let arena = memmap2::MmapMut::map_anon(ftc_fuzz::PAGE_BYTES).unwrap();
    // SAFETY: a volatile read may go outside all allocations. It is meant to trap.
    unsafe { arena.as_ptr().wrapping_offset(if past_end { arena.len() as isize } else { -1 }).read_volatile() };
}
