//! A GPU trains as the CPU does.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::machine::{F32_TOLERANCE, FOUR_GPUS, Machine, wide_job};
use crate::support::{Folder, Run, copy_tree, model, pytorch, repository};

const ADAMW: &str = "train.optimizer: AdamW(lr: 0.01, eps: 1e-3, weight_decay: 0.1)";

/// A copy of the fixtures, and those of its cases that are in bf16, or those that are not.
fn fixtures(in_bf16: bool) -> (Folder, Vec<PathBuf>) {
    let folder = Folder::empty();
    copy_tree(&repository().join("tests/fixtures"), &folder.path(""));
    let cases = fs::read_dir(folder.path("")).unwrap().map(|entry| entry.unwrap().path());
    let cases: Vec<_> = cases.filter(|path| path.is_dir() && pytorch::f32_twin(path).is_some() == in_bf16).collect();
    assert!(!cases.is_empty(), "fixtures are missing");
    (folder, cases)
}

fn run_on_gpu(folder: &Folder, case: &Path) {
    let [spec, plan] = ["job.ron", "gpu.plan"].map(|name| case.join(name).display().to_string());
    let gpu = Machine { folder, variables: &[] };
    gpu.ftc(&["compile", &spec, "--device", "gpu", "-o", &plan]).succeeded();
    assert!(gpu.ftc(&["run", &plan, "--overwrite"]).succeeded().stderr.contains("CUDA"));
}

#[test]
fn every_f32_fixture_matches_its_run_on_the_cpu() {
    let (folder, cases) = fixtures(false);
    for case in cases {
        let spec = case.join("job.ron").display().to_string();
        folder.ftc(&["run", &spec]).succeeded();
        let on_cpu = Run::read(&case.join("out"));
        run_on_gpu(&folder, &case);
        on_cpu.assert_close(&Run::read(&case.join("out")), F32_TOLERANCE, &spec);
    }
}

#[test]
fn every_bf16_fixture_matches_pytorch() {
    let (folder, cases) = fixtures(true);
    for case in cases {
        run_on_gpu(&folder, &case);
        pytorch::assert_matches(&case, &case.display().to_string());
    }
}

/// The last step has one record, so all ranks but the first have no tokens.
fn check_splits(method: &[&str], splits: &[(usize, &str, &str, &[&str])]) {
    let folder = &Folder::with_job(13);
    let job = [method, &[ADAMW, "train.clip: 0.5"]].concat();
    let on_cpu = folder.train("cpu", &[&job[..], &["train.micro_batch: 12"]].concat());
    for (case, (ranks, strategy, offload, flags)) in splits.iter().enumerate() {
        let split = [
            format!("target.ranks: {ranks}"),
            format!("train.micro_batch: {}", 12 / ranks),
            format!("sharding.strategy: {strategy}"),
            format!("sharding.offload: {offload}"),
            r#"sharding.wrap: Classes(["LlamaDecoderLayer"])"#.to_owned(),
        ];
        let settings = Vec::from_iter(job.iter().copied().chain(split.iter().map(String::as_str)));
        let on_gpus = Machine { folder, variables: FOUR_GPUS }.train(&format!("case-{case}"), &settings, flags);
        on_cpu.assert_close(&on_gpus, F32_TOLERANCE, &split.join(", "));
    }
}

#[test]
fn sharding_and_offloading_do_not_change_full_training() {
    check_splits(
        &["adapter: Full"],
        &[
            (2, "Replicate", "Never", &[]),
            (3, "GradOp", "Params", &[]),
            (2, "Full", "Never", &["--poison"]),
            (4, "Hybrid(group: 2)", "Params", &[]),
        ],
    );
}

#[test]
fn sharding_and_offloading_do_not_change_qlora() {
    check_splits(
        &["quantize: Nf4()", "adapter: Lora(rank: 3, dropout: 0.1)", "train.recompute: Layers"],
        &[(1, "Auto", "Params", &["--poison"]), (4, "Full", "Never", &[]), (3, "Full", "Params", &[])],
    );
}

/// Each bucket comes back with fewer rows than before, so its graphs replay over stale ones.
const RAGGED: [usize; 8] = [70, 64, 31, 66, 33, 2, 40, 9];

#[test]
fn ragged_passes_replay_their_graphs_with_the_library_or_without() {
    let folder = &wide_job(&RAGGED);
    let job = ["adapter: Full", "train.accumulate: 4", r#"data.eval_source: "records.jsonl""#];
    let on_cpu = folder.train("cpu", &job);
    for (name, variables) in [("library", &[][..]), ("declined", &[("FTC_SIM_CUBLASLT", "decline")])] {
        let log = folder.path(&format!("{name}.log"));
        let variables = &[variables, &[("FTC_SIM_CALLS", log.to_str().unwrap())]].concat();
        on_cpu.assert_close(&Machine { folder, variables }.train(name, &job, &[]), F32_TOLERANCE, name);
        let calls = fs::read_to_string(log).unwrap();
        assert_eq!(calls.lines().any(|call| call == "cublasLtMatmul"), name == "library");
        let count = |name| calls.lines().filter(|call| *call == name).count();
        assert!(count("cuGraphLaunch") > count("cuStreamEndCapture"));
    }
}

#[test]
fn records_that_share_a_prefix_train_as_they_do_apart_on_the_cpu() {
    let folder = &Folder::with_job(0);
    folder.write_records(&model::prefixed_records(14, 9));
    let job = ["adapter: Full", r#"data.eval_source: "records.jsonl""#];
    let apart = folder.train("cpu", &[&job[..], &["train.accumulate: 7"]].concat());
    let shared = Machine { folder, variables: &[] }.train("gpu", &[&job[..], &["train.micro_batch: 7"]].concat(), &[]);
    apart.assert_close(&shared, F32_TOLERANCE, "shared");
}

#[test]
fn bf16_qlora_is_close_to_the_cpus_and_the_same_in_every_mode() {
    let folder = &wide_job(&RAGGED[3..]);
    let (gpu, job) = (Machine { folder, variables: &[] }, ["precision: Bf16", "quantize: Nf4()"]);
    let replayed = gpu.train("replayed", &job, &[]);
    folder.train("cpu", &job).assert_close(&replayed, 0.05, "bf16");
    replayed.assert_identical(&gpu.train("poisoned", &job, &["--poison"]), "poisoned");

    replayed.assert_identical(&gpu.train("timed", &job, &["--profile"]), "timed");
    let profile = folder.profile("timed");
    assert_eq!(profile["ops"]["attention"]["launches"], 2 * profile["steps"].as_u64().unwrap());
}

#[test]
fn graphs_that_find_no_memory_are_launched_kernel_by_kernel() {
    let folder = &Folder::with_job(4);
    let [replayed, launched] = [("replayed", &[][..]), ("launched", &[("FTC_SIM_GRAPHS", "no-memory")])]
        .map(|(name, variables)| Machine { folder, variables }.train(name, &[], &[]));
    replayed.assert_identical(&launched, "with no graphs");
}

#[test]
fn folded_adapters_train_as_on_the_cpu_with_dropout_or_without() {
    let folder = &wide_job(&RAGGED[3..7]);
    let gpu = Machine { folder, variables: &[] };
    for (name, adapter) in [("plain", "adapter: Lora(rank: 8)"), ("dropout", "adapter: Lora(rank: 8, dropout: 0.2)")] {
        let job = ["quantize: Nf4()", adapter, ADAMW];
        let folded = gpu.train(name, &job, &["--poison"]);
        assert!(gpu.ftc(&["explain", &format!("{name}.ron")]).succeeded().stdout.contains("fold-lora"));
        folder.train(&format!("{name}-cpu"), &job).assert_close(&folded, F32_TOLERANCE, name);
        let recomputed = gpu.train(&format!("{name}-again"), &[&job[..], &["train.recompute: Layers"]].concat(), &[]);
        folded.assert_identical(&recomputed, name);
    }
}

#[test]
fn an_h100_trains_with_its_fast_variants_as_the_cpu_does() {
    let folder = &wide_job(&[128, 70, 9]);
    let gpu = Machine { folder, variables: &[("FTC_SIM_CAPABILITY", "9.0")] };
    let job = ["precision: Bf16", "quantize: Nf4()", "adapter: Lora(rank: 16)"];
    let fast = gpu.train("fast", &job, &["--kernels", "fast", "--profile"]);
    let launched = &folder.profile("fast")["ops"];
    assert!(
        ["attention_grad_keys_wgmma", "adapter_grad"].iter().all(|name| launched.get(name).is_some()),
        "{launched}"
    );
    folder.train("cpu", &job).assert_close(&fast, 0.05, "bf16");
    fast.assert_identical(&gpu.train("poisoned", &job, &["--kernels", "fast", "--poison"]), "poisoned");
}

#[test]
fn every_layer_of_an_8b_qlora_folds_at_the_usual_ranks() {
    let (folder, spec) = (Folder::empty(), repository().join("examples/llama3-8b-qlora.ron").display().to_string());
    for rank in [8, 32, 64, 128] {
        folder
            .ftc(&["compile", &spec, "--no-data", "--set", &format!("adapter.rank={rank}"), "-o", "8b.plan"])
            .succeeded();
        let table = folder.ftc(&["explain", "8b.plan", "--kernels"]).succeeded().stdout;
        let launches = table.lines().find_map(|line| line.strip_prefix("assemble ")?.split_whitespace().next());
        assert_eq!(launches, Some("128"), "rank {rank}: {table}");
    }
}

#[test]
fn an_8b_qlora_step_keeps_to_its_launches_and_traffic() {
    let spec = repository().join("examples/llama3-8b-qlora.ron").display().to_string();
    let folder = Folder::empty();
    folder.ftc(&["compile", &spec, "--no-data", "-o", "8b.plan"]).succeeded();
    let table = folder.ftc(&["explain", "8b.plan", "--kernels"]).succeeded().stdout;
    let step = table.lines().find_map(|line| line.strip_prefix("step ")).unwrap();
    let figures = Vec::from_iter(step.split_whitespace().take(3).map(|figure| figure.parse::<f64>().unwrap()));
    assert!(figures[0] <= 1800.0 && figures[2] <= 210.0, "{table}");
}

#[test]
fn a_resumed_run_has_the_same_bits_and_can_change_its_devices() {
    let folder = &Folder::with_job(6);
    let gpus = Machine { folder, variables: FOUR_GPUS };
    let job = [ADAMW, "adapter: Lora(rank: 2, dropout: 0.2)", "target.ranks: 2", "sharding.strategy: Full"];
    let whole = gpus.train("whole", &job, &[]);
    gpus.train("parts", &job, &["--stop-after", "1"]);
    copy_tree(&folder.path("parts"), &folder.path("moved"));
    whole.assert_identical(&gpus.train("parts", &job, &["--resume"]), "resumed");
    let moved = folder.train_with("moved", &[job[0], job[1], "train.micro_batch: 2"], &["--resume"]);
    whole.assert_close(&moved, F32_TOLERANCE, "resumed on the CPU");
}

#[test]
fn the_host_waits_once_in_a_step_and_allocates_nothing() {
    let folder = &Folder::with_job(12);
    let calls = |steps: usize| {
        let (name, log) = (format!("run-{steps}"), folder.path(&format!("{steps}.log")));
        let variables = &[("FTC_SIM_DEVICES", "2"), ("FTC_SIM_CALLS", log.to_str().unwrap())];
        let job = ["train.accumulate: 2", "sharding.strategy: Full", "sharding.offload: Params", "quantize: Nf4()"];
        Machine { folder, variables }.train(&name, &[&job[..], &[&format!("train.steps: {steps}")]].concat(), &[]);
        let calls = fs::read_to_string(log).unwrap();
        ["Synchronize", "Query", "Alloc", "ModuleLoad"].map(|kind| calls.matches(kind).count())
    };
    // The first run may have kernels to check.
    calls(2);
    let (short, long, (ranks, steps)) = (calls(1), calls(3), (2, 2));
    assert_eq!(long, [short[0] + ranks * steps, short[1], short[2], short[3]]);
}

#[test]
fn a_plans_kernels_are_counted_as_they_are_launched() {
    let folder = &wide_job(&[32; 2]);
    let gpu = Machine { folder, variables: &[] };
    let spec = gpu.write_spec("job", &["quantize: Nf4()"]);
    let counted = gpu.ftc(&["explain", &spec, "--kernels"]).succeeded().stdout;
    gpu.ftc(&["run", &spec, "--profile", "--kernels", "fast"]).succeeded();
    let step = folder.profile("job");
    let launches = |name: &str| {
        let row = counted.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix("  "))?;
        row.split_whitespace().next()?.parse::<u64>().ok()
    };
    let kernels = step["ops"].as_object().unwrap();
    kernels.iter().for_each(|(name, time)| assert_eq!(launches(name), time["launches"].as_u64(), "{name}: {counted}"));
    assert_eq!(launches("step"), kernels.values().map(|time| time["launches"].as_u64()).sum());
}

#[test]
fn sharded_gpus_reply_as_the_cpu_does() {
    let folder = &Folder::with_job(4);
    model::write_numbered_words(folder);
    let gpus = Machine { folder, variables: &[("FTC_SIM_DEVICES", "2")] };
    let ask = |spec| ["generate", spec, "--base", "--prompt", "w3 w7", "--max-tokens", "4"];
    let [on_cpu, sharded] = [folder.write_spec("cpu", &[]), gpus.write_spec("gpus", &["sharding.strategy: Full"])];
    let reply = folder.ftc(&ask(&on_cpu)).succeeded().stdout;
    assert!(reply.contains('w'), "{reply}");
    assert_eq!(gpus.ftc(&ask(&sharded)).succeeded().stdout, reply);
}

#[test]
fn sharded_gpus_sample_and_train_groups_as_the_cpu_does() {
    for fixture in ["mistral-window", "jamba-full", "qwen3-next-full"] {
        let folder = &Folder::empty();
        copy_tree(&repository().join("tests/fixtures").join(fixture).join("model"), &folder.path("model"));
        model::write_numbered_words(folder);
        folder.write_records(&["w3 w7 w11 w4 w30", "w9", "w5 w6"].map(|prompt| json!({"prompt": prompt})));
        let objective =
            r#"objective: Grpo(group: 3, max_tokens: 3, beta: 0.5, rewards: [Matches("w[12]"), Matches("w3")])"#;
        let job = [objective, "quantize: Nf4()", "train.steps: 2"];
        let gpus = Machine { folder, variables: &[("FTC_SIM_DEVICES", "2")] };
        let sharded = gpus.train(
            "gpus",
            &[&job[..], &["train.micro_batch: 2", "sharding.strategy: Full"]].concat(),
            &["--poison"],
        );
        folder.train("cpu", &[&job[..], &["train.micro_batch: 4"]].concat()).assert_close(&sharded, 1e-4, fixture);
    }
}

#[test]
fn caches_carry_a_window_and_mambas_states_as_on_the_cpu() {
    for fixture in ["mistral-window", "jamba-full"] {
        let folder = &Folder::empty();
        copy_tree(&repository().join("tests/fixtures").join(fixture).join("model"), &folder.path("model"));
        model::write_numbered_words(folder);
        folder.write_records(&[json!({"input_ids": [5, 6, 7]})]);
        let gpu = Machine { folder, variables: &[] };
        let job = ["data.max_len: 12", r#"output.samples: ["w3 w7 w11 w4 w30"]"#, "sharding.offload: Params"];
        let replies =
            |stdout: String| Vec::from_iter(stdout.lines().filter(|line| line.starts_with("    w")).map(str::to_owned));
        let on_cpu = replies(folder.ftc(&["run", &folder.write_spec("cpu", &job)]).succeeded().stdout);
        assert_eq!(on_cpu.concat().split_whitespace().count(), 2 * 8, "{on_cpu:?}");
        assert_eq!(replies(gpu.ftc(&["run", &gpu.write_spec("gpu", &job), "--poison"]).succeeded().stdout), on_cpu);
    }
}

#[test]
fn auto_takes_every_gpu() {
    let folder = &Folder::with_job(4);
    let gpus = Machine { folder, variables: &[("FTC_SIM_DEVICES", "3")] };
    let summary = gpus.ftc(&["compile", &gpus.write_spec("job", &["target.device: Auto"])]).succeeded().stdout;
    assert!(summary.contains("3 ranks on 1 node") && !summary.contains("CPU"), "{summary}");
}

#[test]
fn the_doctor_checks_every_kernel() {
    let report = Machine { folder: &Folder::empty(), variables: FOUR_GPUS }.ftc(&["doctor"]).succeeded().stdout;
    for line in ["CPU ", "driver    13.0", "NVRTC     13.0", "cuBLASLt ", "NCCL ", "GPU 3 "] {
        assert!(report.lines().any(|shown| shown.starts_with(line)), "{report}");
    }
    assert_eq!(report.matches("agree with the CPU reference").count(), 1, "{report}");
}

#[test]
fn weights_that_are_decoded_once_give_the_result_of_decoding_at_each_use() {
    let gpu = Machine { folder: &Folder::with_job(6), variables: &[] };
    let [once, at_each_use] = [("once", "Never"), ("at each use", "Params")].map(|(choice, offload)| {
        let job = ["quantize: Nf4()", "adapter: Lora(rank: 4, dora: true)", &format!("sharding.offload: {offload}")];
        let run = gpu.train(
            offload,
            &[&job[..], &["train.steps: 3", ADAMW, r#"sharding.wrap: Classes(["LlamaDecoderLayer"])"#]].concat(),
            &[],
        );
        let summary = gpu.ftc(&["compile", &format!("{offload}.ron"), "--verbose"]).succeeded().stdout;
        assert!(summary.contains(&format!("dequantize: {choice} (")), "{summary}");
        run
    });
    once.assert_identical(&at_each_use, "decoded once");
}
