//! Runs that are killed, hung up on or short of disk at random moments, among files that are not theirs.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Child;
use std::time::Duration;

use crate::support::{Folder, Output, Random, Run, read_tensors};

const STEPS: usize = 40;
const JOB: [&str; 7] = [
    "adapter: Lora(rank: 4, dropout: 0.1)",
    "data.shuffle: true",
    "train.steps: 40",
    "train.optimizer: AdamW(lr: 0.01)",
    "train.schedule: Cosine",
    r#"data.eval_source: "records.jsonl""#,
    "train.eval_every: 6",
];
const FOREIGN: [&str; 7] = [
    "notes.txt",
    "trace.json",
    "adapter/adapter.gguf",
    "adapter/.git/HEAD",
    "checkpoints/notes.txt",
    "checkpoints/step-1000/weights.pt",
    "tensorboard/events.out.tfevents.7.laptop",
];

/// Starts `ftc` with `arguments`, after `setup` in a shell.
fn start(folder: &Folder, setup: &str, arguments: &str) -> Child {
    let line = format!("{setup} exec '{}' {arguments}", env!("CARGO_BIN_EXE_ftc"));
    let mut command = folder.command("env");
    command.args(["--default-signal=HUP", "sh", "-c", &line]).spawn().unwrap()
}

/// Returns once the run has begun to train and reported `lines` more lines, or has ended.
fn wait_for(child: &mut Child, lines: usize) {
    let reports = BufReader::new(child.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
    reports.skip_while(|line| !line.starts_with("training with")).take(1 + lines).for_each(drop);
}

fn signal(child: &Child, signal: i32) {
    // SAFETY: the child has not been waited for, so its id is still its own.
    assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
}

/// Runs with one fault, after about so many `lines` if it is a signal. Says what it did.
fn interrupt(folder: &Folder, arguments: &str, lines: usize, random: &mut Random) -> String {
    let fault = random.pick(&["kill", "kill", "hangup", "full disk"]);
    if fault == "full disk" {
        // From less than a manifest to more than the log, in blocks of 512 bytes.
        let limit = format!("ulimit -f {};", 1 << random.below(8));
        let output = Output::of(start(folder, &limit, arguments).wait_with_output().unwrap());
        assert!(output.status == 0 || output.refusal().contains("too large"));
        return format!("{limit} {arguments}");
    }
    let mut child = start(folder, "", arguments);
    wait_for(&mut child, lines);
    std::thread::sleep(Duration::from_micros(random.below(8000) as u64));
    if fault == "hangup" {
        // The terminal goes with the signal.
        drop((child.stdout.take(), child.stderr.take()));
    }
    signal(&child, if fault == "hangup" { libc::SIGHUP } else { libc::SIGKILL });
    let status = child.wait().unwrap();
    assert!(fault == "kill" || status.success(), "{status}");
    format!("{fault} after {lines} lines of {arguments}")
}

fn newest_checkpoint(folder: &Folder) -> Option<usize> {
    let log = folder.ftc(&["export", "job.plan", "-o", "exported", "--overwrite"]).succeeded().stderr;
    assert!(!log.contains("warning"), "{log}");
    log.split_whitespace().find_map(|word| word.parse().ok())
}

#[test]
fn no_fault_at_any_moment_loses_a_result_or_a_foreign_file_or_changes_the_outcome() {
    for (seed, split) in (1..=9).zip(["output.save_every: 2", "target.ranks: 2", "output.keep: 1"].into_iter().cycle())
    {
        let (folder, mut random, settings) = (Folder::with_job(6), Random(seed), [&JOB[..], &[split]].concat());
        let whole = folder.train("whole", &settings);
        let earlier = folder.train("job", &["train.steps: 1"]).tensors;
        FOREIGN.iter().for_each(|name| folder.write(&format!("job/{name}"), name));
        folder.ftc(&["compile", &folder.write_spec("job", &settings)]).succeeded();

        let (mut history, mut saved) = (Vec::new(), 0);
        for _ in 0..12 {
            // The earlier run is replaced only once the new one has saved.
            let is_replaced = folder.ftc(&["export", "job.plan", "-o", "exported", "--overwrite"]).status == 0
                && read_tensors(&folder.path("exported/adapter_model.safetensors")) != earlier;
            let arguments =
                format!("run job.plan --save-period 0 --{}", if is_replaced { "resume" } else { "overwrite" });
            // The end of a run, with its evaluation and its export, gets its share of the faults.
            let lines = random.below(if saved == STEPS { 3 } else { 16 });
            history.push(interrupt(&folder, &arguments, lines, &mut random));

            let newest = newest_checkpoint(&folder).unwrap();
            assert!(newest >= saved, "step {newest} after {saved}: {history:#?}");
            saved = newest;
            let result = read_tensors(&folder.path("job/adapter/adapter_model.safetensors"));
            assert!(result == earlier || result == whole.tensors, "{history:#?}");
            for name in FOREIGN {
                assert_eq!(fs::read_to_string(folder.path("job").join(name)).unwrap(), name, "{history:#?}");
            }
        }
        folder.ftc(&["run", "job.plan", "--resume"]).succeeded();
        let result = read_tensors(&folder.path("job/adapter/adapter_model.safetensors"));
        assert!(result == whole.tensors, "{history:#?}");
        // A full disk may have cost lines, but none is there twice or differs.
        let log = fs::read_to_string(folder.path("job/metrics.jsonl")).unwrap();
        let figures = |line: &str| line.split(",\"seconds\"").next().unwrap().to_owned();
        let unbroken = fs::read_to_string(folder.path("whole/metrics.jsonl")).unwrap();
        let mut unbroken = unbroken.lines().map(figures);
        assert!(log.lines().all(|line| unbroken.any(|it| it == figures(line))), "{log} {history:#?}");
        for place in ["job", "job/adapter", "job/checkpoints"] {
            assert!(!folder.list(place).iter().any(|name| name.contains(".kept")), "{place}: {history:#?}");
        }
    }
}

#[test]
fn a_run_with_no_cadence_saves_by_the_clock_on_all_ranks_and_one_with_a_cadence_does_not() {
    let (folder, ranks) = (Folder::with_job(6), ["target.ranks: 3", "sharding.strategy: Full", "train.steps: 3"]);
    let saved = |name, extra: &[&str], flags: &[&str]| {
        let run = folder.train_with(name, &[&ranks, extra].concat(), flags);
        (folder.list(&format!("{name}/checkpoints")), run)
    };
    let (at_end, whole) = saved("whole", &[], &[]);
    let (timed, run) = saved("timed", &["output.keep: 3"], &["--save-period", "0"]);
    assert!(at_end == ["step-3"] && timed[0] == "step-1", "{at_end:?} {timed:?}");
    whole.assert_identical(&run, "saving changes nothing");
    assert_eq!(saved("cadence", &["output.save_every: 2"], &["--save-period", "0"]).0, ["step-2", "step-3"]);
}

#[test]
fn a_hangup_saves_and_stops_unless_it_is_ignored_as_under_nohup() {
    let folder = Folder::with_job(6);
    folder.write_spec("job", &["train.steps: 100000"]);
    let mut child = start(&folder, "", "run job.ron");
    wait_for(&mut child, 1);
    signal(&child, libc::SIGHUP);
    assert!(Output::of(child.wait_with_output().unwrap()).succeeded().stderr.contains("stopped after step"));
    let done = Run::read(&folder.path("job")).steps.len();
    assert_eq!(folder.list("job/checkpoints"), [format!("step-{done}")]);

    let mut child = start(&folder, "trap '' HUP;", &format!("run job.ron --resume --stop-after {}", done + 30));
    wait_for(&mut child, 1);
    signal(&child, libc::SIGHUP);
    Output::of(child.wait_with_output().unwrap()).succeeded();
    assert_eq!(Run::read(&folder.path("job")).steps.len(), done + 30);
}
