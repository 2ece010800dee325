//! GPUs on several nodes, each a process that knows only its launcher's variables and the output folder.

use crate::machine::{F32_TOLERANCE, Machine, lawful};
use crate::support::{Folder, Output, Run};

const TWO_GPUS: &[(&str, &str)] = &[("FTC_SIM_DEVICES", "2")];
const TORCHRUN: [&str; 2] = ["RANK", "WORLD_SIZE"];

fn launch(
    folder: &Folder,
    [number, count]: [&str; 2],
    arguments: &[&str],
    machines: [&[(&str, &str)]; 2],
) -> [Output; 2] {
    let start = |node: usize| {
        let mut command = Machine { folder, variables: machines[node] }.command(arguments);
        command.env(number, node.to_string()).env(count, "2").spawn().unwrap()
    };
    [0, 1].map(start).map(|child| lawful(child.wait_with_output().unwrap()))
}

fn compile(folder: &Folder, settings: &[&str]) {
    let machine = Machine { folder, variables: TWO_GPUS };
    machine.ftc(&["compile", &machine.write_spec("job", &[settings, &["target.nodes: 2"]].concat())]).succeeded();
}

#[test]
fn two_nodes_train_save_and_resume_as_one_cpu_does() {
    let folder = &Folder::with_job(7);
    let job = ["quantize: Nf4()", r#"data.eval_source: "records.jsonl""#, "train.eval_every: 1"];
    let on_cpu = folder.train("cpu", &[&job[..], &["train.micro_batch: 4"]].concat());
    for (strategy, launchers) in [
        ("sharding.strategy: Full", [TORCHRUN, ["PMI_RANK", "PMI_SIZE"]]),
        (
            "sharding.strategy: Hybrid(group: 2)",
            [["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"], ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"]],
        ),
    ] {
        compile(folder, &[&job[..], &[strategy]].concat());
        for (launcher, flags) in launchers.into_iter().zip([&["--overwrite", "--stop-after", "1"][..], &["--resume"]]) {
            let outputs = launch(folder, launcher, &[&["run", "job.plan"], flags].concat(), [TWO_GPUS; 2]);
            assert_eq!(outputs.map(Output::succeeded)[1].stderr, "");
        }
        on_cpu.assert_close(&Run::read(&folder.path("job")), F32_TOLERANCE, strategy);
        assert!(!folder.path("job/.nodes").exists());
    }
}

#[test]
fn one_nodes_failure_is_every_nodes_error_and_does_not_outlive_the_job() {
    let folder = &Folder::with_job(4);
    compile(folder, &[]);
    for output in launch(folder, TORCHRUN, &["run", "job.plan"], [TWO_GPUS, &[("FTC_SIM_DEVICES", "1")]]) {
        let error = output.refusal();
        assert!(error.contains("failed: the plan needs 2 GPUs"), "{error}");
    }

    // Only the first rank exports, while the others wait for it in a collective.
    folder.write("job/adapter.ftc-draft", "in the way");
    for output in launch(folder, TORCHRUN, &["run", "job.plan"], [TWO_GPUS; 2]) {
        let error = output.refusal();
        assert!(error.contains("rank 0 failed") && error.contains("adapter.ftc-draft"), "{error}");
    }

    std::fs::remove_file(folder.path("job/adapter.ftc-draft")).unwrap();
    _ = launch(folder, TORCHRUN, &["run", "job.plan", "--resume"], [TWO_GPUS; 2]).map(Output::succeeded);
    assert!(!Run::read(&folder.path("job")).tensors.is_empty());
}

#[test]
fn a_one_node_plan_runs_in_a_shell_from_srun() {
    let folder = &Folder::with_job(4);
    let variables = &[("SLURM_STEP_NUM_TASKS", "8"), ("SLURM_PROCID", "0"), ("SLURM_PTY_PORT", "40000")];
    let run = ["run", &Machine { folder, variables }.write_spec("job", &[])];
    assert!(Machine { folder, variables: &variables[..2] }.ftc(&run).refusal().contains("process 0 of 8"));
    Machine { folder, variables }.ftc(&run).succeeded();
}

#[test]
fn the_launcher_must_start_one_process_for_each_node() {
    let folder = &Folder::with_job(4);
    compile(folder, &[]);
    for variables in [&[][..], &[("RANK", "0"), ("WORLD_SIZE", "4")]] {
        let error = Machine { folder, variables }.ftc(&["run", "job.plan"]).refusal();
        assert!(error.contains("the plan is for 2 nodes") && error.contains("mpiexec -n 2"), "{error}");
    }
}
