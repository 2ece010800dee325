//! The promise: a spec is refused when it is compiled, or it trains to the end, inside its planned memory, with the
//! update of the plain single-rank plan. `docs/testing.md` says how to run more cases.

mod data;
mod job;
mod model;
pub mod resident;
mod split;
mod tally;
mod update;

use std::ffi::OsString;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use ftc_ir::op::Dropout;
use serde_json::Value;

use self::job::Job;
use self::model::Model;
use self::split::Split;
use self::tally::Tally;
use self::update::{Plain, Trained};
use crate::support::{Folder, Output, Random, copy_tree, masters};

/// Neighbouring seeds split one job in different ways, and so share its plain run.
const SPLITS_PER_JOB: u32 = 3;
/// One job of each family whose sizes are drawn.
const CASES: u32 = 17 * SPLITS_PER_JOB;
/// Each job has kernels of its own to compile.
const GPU_CASES: u32 = 12 * SPLITS_PER_JOB;

impl Random {
    fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    /// Up to `most` different choices, and at least one if there are any.
    fn some_of<T: Clone + Ord>(&mut self, choices: &[T], most: usize) -> Vec<T> {
        let count = choices.len().min(1 + self.below(most));
        let mut chosen = Vec::from_iter((0..count).map(|_| choices[self.below(choices.len())].clone()));
        chosen.sort();
        chosen.dedup();
        chosen
    }
}

/// The binary under test, in a job's folder.
struct Bench {
    binary: OsString,
    folder: Folder,
    on_gpu: bool,
}

impl Bench {
    fn command(&self) -> Command {
        let mut command = self.folder.command(&self.binary);
        if self.on_gpu {
            command.env("FTC_CUDA_PATH", ftc_sim_harness::library_path()).env("FTC_SIM_DEVICES", "12");
            command.env("FTC_CACHE", env!("CARGO_TARGET_TMPDIR"));
        }
        command
    }

    /// Compiles `NAME.plan`. Gives its summary, or the cause of its refusal.
    fn compile(&self, name: &str, settings: &[String], flags: &[&str]) -> Result<Value, String> {
        let spec = self.folder.write_spec(name, &Vec::from_iter(settings.iter().map(String::as_str)));
        let output = Output::of(self.command().args(["compile", &spec, "--json"]).args(flags).output().unwrap());
        if output.status == 0 {
            return Ok(output.stdout.parse().unwrap());
        }
        let error = output.refusal();
        assert!(!error.contains("internal error"), "{error}");
        Err(error.lines().next().unwrap().trim_start_matches("error: ").to_owned())
    }

    /// Runs `NAME.plan`, which has this summary.
    fn run(&self, name: &str, summary: &Value, flags: &[&str], tally: &mut Tally) -> Trained {
        let mut command = self.command();
        command.args(["run", &format!("{name}.plan"), "--threads", "1", "--timeout", "120"]).args(flags);
        let (output, resident) = resident::measure(command, &self.folder.path("stderr"));
        let stderr = output.succeeded().stderr;
        assert!(!stderr.contains("cuda-sim:"), "{stderr}");
        let [peak, budget] =
            ["peak_bytes_per_rank", "budget_bytes_per_rank"].map(|key| summary["memory"][key].as_u64().unwrap());
        let planned = peak * summary["sharding"]["ranks"].as_u64().unwrap();
        assert!(peak <= budget, "`{name}` plans {peak} bytes, of a budget of {budget}");
        // The stand-in's process holds its devices' memory too.
        if !self.on_gpu {
            assert!(resident <= planned, "`{name}` took {resident} bytes, and planned {planned}");
            tally.memory(resident as f64 / planned as f64);
        }
        Trained::read(&self.folder.path(name), summary["steps"].as_u64().unwrap() as usize)
    }

    fn plain(&self, job: &Job, tally: &mut Tally) -> Result<Plain, String> {
        let summary = self.compile("plain", &job.plain(), &[])?;
        let end = self.run("plain", &summary, &[], tally);
        Ok(Plain::new(&masters(&self.folder.path("plain"), 1), end, job.precision, job.optimizer))
    }

    fn check(&self, seed: u32, job: &Job, split: &Split, plain: &Result<Plain, String>, tally: &mut Tally) {
        let (name, mut settings) = (format!("case-{seed}"), [&job.settings[..], &split.settings].concat());
        let mut compiled = self.compile(&name, &settings, &[]);
        if let Some(budget) = compiled.as_ref().ok().and_then(|roomy| split.tight_budget(roomy)) {
            settings.push(budget);
            compiled = self.compile(&name, &settings, &[]);
        }
        match (compiled, plain) {
            (Err(cause), _) => tally.refused(&cause),
            (Ok(_), Err(cause)) => panic!("it compiles, but its plain form does not: {cause}"),
            (Ok(summary), Ok(plain)) => {
                let trained = self.run(&name, &summary, split.flags, tally);
                tally.trained(job.precision.name, plain.assert_same(&trained));
                tally.chose(&summary);
                if let Some(twin) = split.twin(&summary) {
                    let name = format!("twin-{seed}");
                    let summary = self.compile(&name, &[&job.settings[..], &twin].concat(), &[]).unwrap();
                    trained.assert_identical(&self.run(&name, &summary, &[], tally));
                    tally.twins += 1;
                }
            }
        }
    }

    /// Runs `check`. If that fails, prints and keeps all that it takes to see why.
    fn guarded<T>(&self, seed: u32, name: &str, check: impl FnOnce() -> T) -> Option<T> {
        let outcome = catch_unwind(AssertUnwindSafe(check)).ok();
        if outcome.is_none() {
            let [config, spec] = ["model/config.json", &format!("{name}.ron")]
                .map(|file| fs::read_to_string(self.folder.path(file)).unwrap_or_default());
            let kept = Path::new(env!("CARGO_TARGET_TMPDIR"))
                .join(format!("promise-{}{seed}", if self.on_gpu { "gpu-" } else { "" }));
            fs::remove_dir_all(&kept).ok();
            copy_tree(&self.folder.path(""), &kept);
            eprintln!("seed {seed} fails; its files are in {}\n{config}\n{spec}", kept.display());
        }
        outcome
    }
}

/// Checks seeds that are all of one job.
fn check_job(binary: OsString, on_gpu: bool, seeds: Range<u32>, tally: &mut Tally) {
    let (bench, number) = (Bench { binary, folder: Folder::empty(), on_gpu }, seeds.start / SPLITS_PER_JOB);
    let prepared = bench.guarded(seeds.start, "plain", || {
        let random = &mut Random(Dropout::mix(2 * number));
        let job = Job::draw(Model::write(&bench, number, random), &bench.folder, on_gpu, random);
        (bench.plain(&job, tally), job)
    });
    let Some((plain, job)) = prepared else { return tally.failures.extend(seeds) };
    for seed in seeds {
        let split = Split::draw(&job, &mut Random(Dropout::mix(2 * seed + 1)));
        if bench.guarded(seed, &format!("case-{seed}"), || bench.check(seed, &job, &split, &plain, tally)).is_none() {
            tally.failures.push(seed);
        }
    }
}

#[test]
fn a_random_spec_is_refused_or_trains_like_the_plain_plan_inside_its_memory() {
    check_seeds(false, CASES);
}

#[test]
fn so_does_one_on_the_stand_in_for_a_gpu() {
    check_seeds(true, GPU_CASES);
}

fn check_seeds(on_gpu: bool, usual: u32) {
    let number = |name, default| env::var(name).map_or(default, |text| text.parse().expect(name));
    let (first, cases) = (number("FTC_PROMISE_SEED", 0), number("FTC_PROMISE_CASES", usual));
    let binary = env::var_os("FTC_PROMISE_BINARY").unwrap_or_else(|| env!("CARGO_BIN_EXE_ftc").into());
    let binary = std::path::absolute(binary).unwrap().into_os_string();

    let mut tally = Tally::default();
    for seeds in Vec::from_iter(first..first + cases).chunk_by(|a, b| a / SPLITS_PER_JOB == b / SPLITS_PER_JOB) {
        check_job(binary.clone(), on_gpu, seeds[0]..seeds[0] + seeds.len() as u32, &mut tally);
    }
    println!("{tally}");
    assert!(tally.failures.is_empty(), "these seeds fail: {:?}", tally.failures);
    // A few seeds, run again by themselves, may well all be refused.
    if cases >= usual {
        assert!(3 * tally.refusals() < cases as usize, "too many are refused to show much");
        assert!(tally.twins > 0 && tally.choices.values().all(|cases| *cases > 0), "a choice is never drawn");
    }
}
