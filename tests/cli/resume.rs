//! Runs that are stopped, killed, damaged or short of disk, and go on.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Child;

use crate::support::{Folder, Output, Run};

const JOB: [&str; 8] = [
    "adapter: Lora(rank: 4, dropout: 0.1)",
    "data.shuffle: true",
    "train.steps: 9",
    "train.micro_batch: 4",
    "train.optimizer: AdamW(lr: 0.01, eps: 1e-3)",
    "train.schedule: Cosine",
    r#"data.eval_source: "records.jsonl""#,
    "train.eval_every: 3",
];

const OTHER_OPTIMIZERS: [&str; 2] = ["train.optimizer: AdamW(lr: 0.01, bits: 8)", "train.optimizer: Muon(lr: 0.01)"];

fn job<'a>(extra: &[&'a str]) -> Vec<&'a str> {
    [&JOB[..], extra].concat()
}

/// Starts `ftc run --resume`, and returns once it has reported `step`. Nothing reads its reports after that, so it can
/// run only a pipe's worth of steps further: the job must be longer than that.
fn run_until(folder: &Folder, spec: &str, step: usize) -> Child {
    let mut child = folder.ftc_command(&["run", spec, "--resume"]).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with(&format!("step {step}/"))), "the run ended before step {step}");
    child
}

#[test]
fn a_stopped_run_resumes_bit_for_bit() {
    let folder = Folder::with_job(10);
    let sharded = ["adapter: Full", "precision: Bf16", "target.ranks: 2", "sharding.strategy: Full"];
    let [eight_bit, muon] =
        OTHER_OPTIMIZERS.map(|optimizer| [&sharded[..], &[optimizer, "sharding.offload: Optimizer"]].concat());
    for (name, method) in
        [("qlora", &["quantize: Nf4()"][..]), ("full", &sharded), ("8-bit", &eight_bit), ("muon", &muon)]
    {
        let whole = folder.train(&format!("{name}-whole"), &job(method));
        for stop in ["2", "3", "7"] {
            let part = folder.train_with(name, &job(method), &["--resume", "--stop-after", stop]);
            assert!(part.steps.len().to_string() == stop && part.tensors.is_empty());
        }
        whole.assert_identical(&folder.train_with(name, &job(method), &["--resume"]), name);
    }
}

/// With one sequence in a step, the other ranks add zeros, so any change in a bit is one in the state.
#[test]
fn every_optimizers_state_moves_between_shards_and_memories_bit_for_bit() {
    let folder = Folder::with_job(1);
    for (number, optimizer) in OTHER_OPTIMIZERS.into_iter().enumerate() {
        let (name, method) =
            (format!("moved-{number}"), ["adapter: Full", "train.steps: 6", "train.clip: 0.0", optimizer]);
        let train = |name: &str, split: &[&str], stop| {
            folder.train_with(name, &[&method[..], split].concat(), &["--resume", "--stop-after", stop])
        };
        train(&name, &["target.ranks: 3", "train.accumulate: 2", "sharding.strategy: Full"], "2");
        train(
            &name,
            &["target.ranks: 2", "train.accumulate: 3", "sharding.strategy: GradOp", "sharding.offload: Optimizer"],
            "4",
        );
        let [moved, whole] =
            [name.clone(), format!("whole-{number}")].map(|name| train(&name, &["train.accumulate: 6"], "6"));
        assert!(!whole.tensors.is_empty() && whole.tensors == moved.tensors, "{optimizer}");

        let manifest = fs::read_to_string(folder.path(&format!("{name}/checkpoints/step-6/manifest"))).unwrap();
        assert!(manifest.starts_with("ftc-checkpoint 2 "));
        let spec = folder
            .write_spec(&name, &[&method[..3], &["train.accumulate: 6", "train.optimizer: AdamW(lr: 0.01)"]].concat());
        assert!(folder.ftc(&["run", &spec, "--resume"]).refusal().contains("train.optimizer"));
    }
}

#[test]
fn a_run_resumes_on_another_rank_count() {
    let folder = Folder::with_job(10);
    let whole = folder.train("whole", &job(&["adapter: Full"]));
    let layers = r#"sharding.wrap: Classes(["LlamaDecoderLayer"])"#;
    let legs: [(&[&str], &str); 3] = [
        (&["target.ranks: 4", "train.micro_batch: 1", "sharding.strategy: Full", layers], "3"),
        (&["target.ranks: 2", "train.micro_batch: 2", "sharding.strategy: GradOp"], "5"),
        (&["train.micro_batch: 1", "train.accumulate: 4"], "9"),
    ];
    for (split, stop) in legs {
        folder.train_with("moved", &job(&[&["adapter: Full"], split].concat()), &["--resume", "--stop-after", stop]);
    }
    whole.assert_close(&folder.train_with("moved", &job(&["adapter: Full"]), &["--resume"]), 2e-5, "4, 2, then 1 rank");
}

#[test]
fn a_damaged_checkpoint_is_passed_over_and_named() {
    let folder = Folder::with_job(10);
    let settings = job(&["output.save_every: 2"]);
    let whole = folder.train("whole", &settings);
    folder.train_with("run", &settings, &["--stop-after", "6"]);
    assert!(!folder.path("run/checkpoints/step-2").exists(), "only two are kept");
    folder.cut_short("run/checkpoints/step-6/shard-0.bin");
    folder.write("run/checkpoints/step-8.partial/shard-0.bin", "left by a killed save");

    let log = folder.ftc(&["run", "run.ron", "--resume"]).succeeded().stderr;
    assert!(log.contains("warning") && log.contains("step-6") && log.contains("step 5/9"), "{log}");
    whole.assert_identical(&Run::read(&folder.path("run")), "after falling back");
}

#[test]
fn another_job_is_refused_with_the_difference_and_nothing_is_lost() {
    let folder = Folder::with_job(10);
    folder.train_with("run", &JOB, &["--stop-after", "3"]);
    let metrics = fs::read(folder.path("run/metrics.jsonl")).unwrap();
    for (change, named) in [("train.seed: 7", "seed"), ("train.micro_batch: 2", "step"), ("quantize: Fp4()", "Fp4(")] {
        let error = folder.ftc(&["run", &folder.write_spec("run", &job(&[change])), "--resume"]).refusal();
        assert!(error.contains(named), "{error}");
    }
    let error = folder.ftc(&["run", &folder.write_spec("run", &JOB)]).refusal();
    assert!(error.contains("--resume") && error.contains("--overwrite"), "{error}");
    assert_eq!(fs::read(folder.path("run/metrics.jsonl")).unwrap(), metrics);
    assert_eq!(folder.train_with("run", &job(&["train.steps: 2"]), &["--overwrite"]).steps.len(), 2);
}

#[test]
fn the_order_of_skipped_layers_makes_no_other_job() {
    let folder = Folder::with_job(10);
    folder.train_with("run", &job(&[r#"quantize: Nf4(skip: ["q_proj", "v_proj"])"#]), &["--stop-after", "1"]);
    let resumed = folder.train_with("run", &job(&[r#"quantize: Nf4(skip: ["v_proj", "q_proj"])"#]), &["--resume"]);
    assert!(resumed.steps.len() > 1);
}

#[test]
fn another_starting_adapter_is_another_job() {
    let folder = Folder::with_job(10);
    folder.train("first", &JOB);
    folder.train_with(
        "run",
        &job(&[r#"adapter: Lora(rank: 4, dropout: 0.1, init_from: "first/adapter")"#]),
        &["--stop-after", "1"],
    );
    assert!(folder.ftc(&["run", &folder.write_spec("run", &JOB), "--resume"]).refusal().contains("init_from"));
}

#[test]
fn signals_save_and_exit_a_kill_loses_nothing_saved_and_a_second_run_is_kept_out() {
    let folder = Folder::with_job(10);
    let settings =
        job(&["train.steps: 100000", "train.micro_batch: 1", "train.eval_every: 1000", "output.save_every: 4"]);
    let (spec, mut done) = (folder.write_spec("run", &settings), 0);
    for signal in ["INT", "KILL", "TERM"] {
        let child = run_until(&folder, &spec, done + 5);
        if signal == "INT" {
            assert!(folder.ftc(&["run", &spec, "--resume"]).refusal().contains("another"));
        }
        let send = format!("kill -{signal} {}", child.id());
        assert!(folder.command("sh").args(["-c", &send]).status().unwrap().success());
        let output = child.wait_with_output().unwrap();
        done = fs::read_to_string(folder.path("run/metrics.jsonl")).unwrap().matches("\"loss\"").count();
        if signal != "KILL" {
            assert!(Output::of(output).succeeded().stderr.contains(&format!("stopped after step {done};")));
            assert!(folder.path(&format!("run/checkpoints/step-{done}")).exists());
        }
    }
    let stop = ["--resume", "--stop-after", &(done + 2).to_string()];
    let (broken, whole) = (folder.train_with("run", &settings, &stop), folder.train_with("whole", &settings, &stop));
    assert_eq!([broken.column("loss"), broken.column("grad_norm")], [whole.column("loss"), whole.column("grad_norm")]);
}

#[test]
fn a_full_disk_loses_no_earlier_checkpoint() {
    let folder = Folder::with_job(10);
    let settings = job(&["output.save_every: 2", "output.keep: 1"]);
    let whole = folder.train("whole", &settings);
    folder.train_with("run", &settings, &["--stop-after", "2"]);

    // Room for the metrics, but not for a checkpoint.
    let limited = format!("ulimit -f 16; exec '{}' run run.ron --resume", env!("CARGO_BIN_EXE_ftc"));
    let error = Output::of(folder.command("sh").args(["-c", &limited]).output().unwrap()).refusal();
    assert!(error.contains("step-3"), "{error}");
    let left =
        Vec::from_iter(fs::read_dir(folder.path("run/checkpoints")).unwrap().map(|entry| entry.unwrap().file_name()));
    assert_eq!(left, ["step-2"]);
    whole.assert_identical(&folder.train_with("run", &settings, &["--resume"]), "once there is room");
}
