//! What the fixtures cannot show of Jamba: records kept apart, what adapters reach, memory, and the example.

use serde_json::{Value, json};

use crate::families::job;
use crate::support::{Run, repository};
use crate::text::chat_job_of_jamba;

fn ids(len: usize, stride: usize) -> Vec<usize> {
    (0..len).map(|at| 1 + at * stride % 50).collect()
}

#[test]
fn changing_one_packed_record_leaves_the_next_ones_loss_alone() {
    let (folder, next) = (job("jamba-full", &json!({})), ids(12, 7));
    let step = |name: &str, records: &[Value]| {
        folder.write_records(records);
        let run = folder.train(name, &["adapter: Full", "data.packing: true"]);
        assert_eq!((run.steps.len(), run.column("tokens")[0]), (1, 42.0), "the records share one sequence");
        run
    };
    let untrained = vec![-100; 30];
    let [first, second] = [3, 11].map(|stride| {
        let records = [json!({"input_ids": ids(30, stride), "labels": untrained}), json!({"input_ids": next})];
        step(&format!("packed-{stride}"), &records)
    });
    first.assert_identical(&second, "the record before has changed");

    // The same tokens as one record show that the change is one that would carry.
    let labels: Vec<i64> = untrained.iter().copied().chain(next.iter().map(|id| *id as i64)).collect();
    let [first, second] = [3, 11].map(|stride| {
        let record = json!({"input_ids": ([ids(30, stride), next.clone()].concat()), "labels": labels});
        step(&format!("joined-{stride}"), &[record]).column("loss")[0]
    });
    assert!((first - second).abs() > 1e-3);
}

#[test]
fn no_adapter_goes_where_peft_would_ignore_it() {
    let folder = job("jamba-qlora", &json!({}));
    let error = folder.refuse(&[r#"adapter: Lora(targets: ["dt_proj"])"#]);
    assert!(error.contains("mamba.dt_proj`, which cannot take a LoRA"), "{error}");

    let run = folder.train("run", &["train.steps: 1"]);
    let targets = folder.read_json("run/adapter/adapter_config.json")["target_modules"].to_string();
    assert!(targets.contains("x_proj") && !targets.contains("dt_proj"), "{targets}");
    assert!(run.tensors.keys().all(|name| !name.contains("dt_proj")));
}

#[test]
fn memory_does_not_hold_a_state_for_each_token() {
    const TOKENS: u64 = 4096;
    const CHANNELS: u64 = 512;
    let peak = |states: u64| {
        let sizes = json!({"hidden_size": CHANNELS / 2, "mamba_d_state": states, "max_position_embeddings": TOKENS});
        let folder = job("jamba-full", &sizes);
        std::fs::remove_file(folder.path("model/model.safetensors")).unwrap();
        let summary = folder.summary(&[&format!("data.max_len: {TOKENS}"), "train.recompute: Never"], &["--no-data"]);
        summary["memory"]["peak_bytes_per_rank"].as_u64().unwrap()
    };
    let all_states_of_one_layer = TOKENS * CHANNELS * 15 * 4;
    assert!(peak(16) - peak(1) < all_states_of_one_layer / 8);
}

#[test]
fn the_example_trains_a_tiny_model_on_eight_ranks_as_on_one() {
    let folder = chat_job_of_jamba("conversations", 90);
    folder.write("data/train.jsonl", std::fs::read(folder.path("records.jsonl")).unwrap());

    let example = std::fs::read_to_string(repository().join("examples/jamba-mini-qlora.ron")).unwrap();
    let small = example.replace("models/jamba-1.5-mini", "model").replace("max_len: 4096", "max_len: 48");
    let small = small.replace("warmup: Steps(10)", "steps: 6, optimizer: AdamW(lr: 0.01, eps: 1e-3)");
    let train = |spec: &str| {
        folder.write("job.ron", spec.replace(r#"Cuda("A100-80GB")"#, "Cpu"));
        folder.ftc(&["run", "job.ron", "--overwrite", "--poison"]).succeeded();
        Run::read(&folder.path("out"))
    };
    let sharded = train(&small);
    let (losses, tokens) = (sharded.column("loss"), sharded.column("tokens")[0]);
    assert!(losses[5] < 0.9 * losses[0], "{losses:?}");
    assert!(tokens > 32.0 * 24.0, "{tokens} tokens do not fill 32 sequences");
    let layers = ["self_attn.q_proj", "mamba.in_proj", "mamba.x_proj", "mamba.out_proj"].map(str::to_owned);
    for layer in layers.into_iter().chain((0..3).map(|expert| format!("experts.{expert}.down_proj"))) {
        let mut factors = sharded.tensors.iter().filter(|(name, _)| name.ends_with(&format!("{layer}.lora_B.weight")));
        assert!(factors.any(|(_, (_, values))| values.iter().any(|value| *value != 0.0)), "{layer} has not trained");
    }
    let alone = train(&small.replace("ranks: 8", "ranks: 1").replace("accumulate: 4", "accumulate: 32"));
    sharded.assert_close(&alone, 2e-2, "eight ranks against one");
}
