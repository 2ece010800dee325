//! Two nodes under a real `mpiexec`, over TCP on loopback.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::json;

use crate::support::{Folder, Output, Run, repository};

static MPIEXEC: LazyLock<String> = LazyLock::new(|| {
    Output::of(Command::new(repository().join("scripts/install-mpi")).output().unwrap())
        .succeeded()
        .stdout
        .trim()
        .to_owned()
});

const TCP_ON_LOOPBACK: [(&str, &str); 4] =
    [("MPIR_CVAR_NOLOCAL", "1"), ("MPIR_CVAR_CH4_NETMOD", "ofi"), ("FI_PROVIDER", "tcp"), ("FI_TCP_IFACE", "lo")];

const JOB: [&str; 5] = [
    "quantize: Nf4()",
    "train.epochs: 2",
    "train.clip: 0.5",
    "train.optimizer: AdamW(lr: 0.01, eps: 1e-3)",
    "target.threads: 1",
];
const TWO_NODES: [&str; 3] = ["target.nodes: 2", "target.ranks: 4", r#"sharding.wrap: Classes(["LlamaDecoderLayer"])"#];

/// Starts one node for each list of `ftc run`'s arguments.
fn launch(folder: &Folder, nodes: &[&[&str]]) -> Output {
    launch_command(folder, "run", nodes)
}

fn launch_command(folder: &Folder, name: &str, nodes: &[&[&str]]) -> Output {
    let mut command = folder.command(&*MPIEXEC);
    command
        .args(["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo", "--bind-to", "none"])
        .env("MPIEXEC_TIMEOUT", "300");
    command.envs(TCP_ON_LOOPBACK);
    for (node, arguments) in nodes.iter().enumerate() {
        command.args((node > 0).then_some(":")).args(["-n", "1", env!("CARGO_BIN_EXE_ftc"), name]).args(*arguments);
    }
    Output::of(command.output().unwrap())
}

fn compile(folder: &Folder, name: &str, extra: &[&str]) -> String {
    folder.ftc(&["compile", &folder.write_spec(name, &[&JOB[..], &TWO_NODES, extra].concat())]).succeeded();
    format!("{name}.plan")
}

#[test]
fn two_nodes_train_and_resume_as_one_rank_does() {
    let folder = Folder::with_job(10);
    let plain = folder.train("plain", &[&JOB[..], &["train.micro_batch: 4"]].concat());
    for (name, strategy) in [("full", "sharding.strategy: Full"), ("hybrid", "sharding.strategy: Hybrid(group: 2)")] {
        let plan = compile(&folder, name, &[strategy]);
        launch(&folder, &[&[plan.as_str(), "--stop-after", "2"][..]; 2]).succeeded();
        let log = launch(&folder, &[&[plan.as_str(), "--resume"][..]; 2]).succeeded().stderr;
        assert_eq!(log.matches("finished 6 steps").count(), 1, "only the first node speaks: {log}");
        plain.assert_close(&Run::read(&folder.path(name)), 2e-5, name);
    }
}

#[test]
fn two_nodes_evaluate_as_one_rank_does_and_print_it_once() {
    let (folder, eval) = (Folder::with_job(5), r#"data.eval_source: "records.jsonl""#);
    let plan = compile(&folder, "job", &[eval, "sharding.strategy: Full"]);
    let found = launch_command(&folder, "eval", &[&[plan.as_str(), "--base"][..]; 2]).succeeded().stdout;
    let plain = folder.json(&["eval", &folder.write_spec("plain", &[&JOB[..], &[eval]].concat()), "--base"]);
    let [found, plain] = [found.parse().unwrap(), plain].map(|result| result["loss"].as_f64().unwrap());
    assert!((found - plain).abs() < 1e-5, "{found}, not {plain}");
}

#[test]
fn nodes_with_different_plans_or_data_all_exit() {
    let folder = Folder::with_job(10);
    let (first, second) = (compile(&folder, "a", &[]), compile(&folder, "b", &["train.seed: 1", r#"output.dir: "a""#]));
    let error = launch(&folder, &[&[&first], &[&second]]).refusal();
    assert!(error.contains("plan") && error.contains("node 1"), "{error}");

    let elsewhere = Folder::with_job(0);
    elsewhere.write_records(&[json!({"input_ids": [1, 2, 3]})]);
    std::fs::copy(folder.path(&first), elsewhere.path(&first)).unwrap();
    let error = launch(&folder, &[&[&first], &[elsewhere.path(&first).to_str().unwrap()]]).refusal();
    assert!(error.contains("data") && error.contains("rank"), "{error}");
}

#[test]
fn a_launch_that_does_not_match_the_plan_is_refused() {
    let folder = Folder::with_job(4);
    let plan = compile(&folder, "job", &[]);
    assert!(folder.ftc(&["run", &plan]).refusal().contains("mpiexec"));
    assert!(launch(&folder, &[&[plan.as_str()][..]; 3]).refusal().contains("2 nodes"));
    assert!(launch(&folder, &[&[folder.write_spec("single", &[]).as_str()][..]; 2]).refusal().contains("node"));
}

#[test]
fn a_one_node_plan_runs_in_a_shell_from_srun() {
    let folder = Folder::with_job(4);
    let spec = folder.write_spec("job", &[]);
    let run = |variables: &[(&str, &str)]| {
        let mut command = folder.ftc_command(&["run", &spec]);
        command.envs([("SLURM_STEP_NUM_TASKS", "8"), ("PMI_SIZE", "8"), ("SLURM_PROCID", "0")]);
        Output::of(command.envs(variables.iter().copied()).output().unwrap())
    };
    let terminal = ("SLURM_PTY_PORT", "40000");
    for variables in [&[][..], &[terminal, ("SLURM_PROCID", "1")]] {
        assert!(run(variables).refusal().contains("a launcher started 8 processes"));
    }
    run(&[terminal]).succeeded();
}

#[test]
fn srun_with_no_mpi_plugin_is_told_to_name_one() {
    let folder = Folder::with_job(4);
    let mut command = folder.ftc_command(&["run", &compile(&folder, "job", &[])]);
    command.envs(TCP_ON_LOOPBACK).env("PATH", Path::new(&*MPIEXEC).parent().unwrap()).env("SLURM_STEP_NUM_TASKS", "2");
    let error = Output::of(command.output().unwrap()).refusal();
    assert!(error.contains("srun --mpi=pmi2"), "{error}");
}

#[test]
fn the_library_is_found_beside_open_mpi_s_launcher() {
    let folder = Folder::with_job(4);
    // Open MPI 5's `mpiexec` turns into `prte`. A shell plays that part, with MPICH's library beside it.
    let script = r#"mkdir -p mpi/bin && cp /bin/sh mpi/bin/prte && ln -s "${0%/*}/../lib" mpi/lib &&
        mpi/bin/prte -c '"$0" run "$1"; exit $?' "$1" "$2""#;
    let mut command = folder.command("sh");
    command.args(["-c", script, &MPIEXEC, env!("CARGO_BIN_EXE_ftc"), &compile(&folder, "job", &[])]);
    command.envs(TCP_ON_LOOPBACK).env("SLURM_STEP_NUM_TASKS", "2");
    let error = Output::of(command.output().unwrap()).refusal();
    assert!(error.contains("/mpi/lib/libmpi.so.12 does not match"), "{error}");
}
