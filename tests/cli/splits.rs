//! However a step is split among ranks, passes and memories, it is the same step.

use serde_json::json;

use crate::support::{Folder, Random};

const SEQUENCES_PER_STEP: usize = 12;
const CASES_PER_METHOD: u32 = 12;

/// Settings that must not change the result.
fn draw_split(random: &mut Random) -> Vec<String> {
    let ranks = random.pick(&[1, 2, 2, 3, 4, 4, 6]);
    let divisors = |number: usize| Vec::from_iter((1..=number).filter(|divisor| number.is_multiple_of(*divisor)));
    let micro_batch = random.pick(&divisors(SEQUENCES_PER_STEP / ranks));
    let hybrid = format!("Hybrid(group: {})", random.pick(&divisors(ranks)));
    let wraps =
        ["Auto", r#"Classes(["LlamaDecoderLayer"])"#, r#"Classes(["LlamaAttention", "LlamaMLP", "Embedding"])"#];
    vec![
        format!("target.ranks: {ranks}"),
        format!("train.micro_batch: {micro_batch}"),
        format!("train.accumulate: {}", SEQUENCES_PER_STEP / ranks / micro_batch),
        format!("train.recompute: {}", random.pick(&["Never", "Layers"])),
        format!("sharding.strategy: {}", random.pick(&["Auto", "Replicate", "GradOp", "Full", "Full", &hybrid])),
        format!("sharding.wrap: {}", random.pick(&wraps)),
        format!("sharding.offload: {}", random.pick(&["Never", "Activations", "Optimizer", "Params"])),
        format!("train.tiles: {}", random.pick(&["Never", "Rows(32)"])),
    ]
}

/// With 14 records, each epoch's second step leaves some ranks and passes with nothing.
fn check_method(seed: u32, tied: bool, method: &[&str], tolerance: f64) {
    let folder = Folder::with_job(14);
    folder.write_model(&json!({"tie_word_embeddings": tied, "attention_dropout": 0.1}));
    let job = [
        "train.epochs: 2",
        "train.schedule: Linear",
        "train.clip: 0.5",
        "data.shuffle: true",
        r#"data.eval_source: "records.jsonl""#,
    ];
    let job = [&job[..], method].concat();
    let plain = folder.train("plain", &[&job[..], &["train.micro_batch: 12"]].concat());
    for case in 0..CASES_PER_METHOD {
        let split = draw_split(&mut Random(1000 * seed + 20 * case));
        let settings: Vec<&str> = job.iter().copied().chain(split.iter().map(String::as_str)).collect();
        plain.assert_close(
            &folder.train_with(&format!("case-{case}"), &settings, &["--poison"]),
            tolerance,
            &split.join(", "),
        );
    }
}

#[test]
fn no_split_changes_full_training_with_a_tied_head() {
    check_method(1, true, &["adapter: Full", "train.optimizer: AdamW(lr: 0.01, eps: 1e-3, weight_decay: 0.3)"], 2e-5);
}

#[test]
fn no_split_changes_qlora() {
    let lora = r#"adapter: Lora(rank: 3, dropout: 0.1, train_also: ["input_layernorm"])"#;
    check_method(2, false, &["quantize: Nf4(block: 32)", lora], 2e-5);
}

#[test]
fn no_split_changes_muon() {
    check_method(4, true, &["adapter: Full", "train.optimizer: Muon(lr: 0.01, eps: 1e-3, weight_decay: 0.3)"], 2e-5);
}

#[test]
fn no_split_changes_bf16_lora_beyond_its_rounding() {
    check_method(
        3,
        false,
        &["precision: Bf16", r#"adapter: Lora(rank: 4, targets: ["layers.1.mlp.up_proj", "v_proj"])"#],
        1e-2,
    );
}

#[test]
fn a_small_packed_set_is_one_rightly_weighted_step() {
    let folder = Folder::with_job(5);
    let plain = folder.train("plain", &["train.micro_batch: 5"]);
    let packed = ["data.packing: true", "train.accumulate: 8", "target.ranks: 4", "sharding.strategy: Full"];
    assert_eq!(plain.steps.len(), 1);
    plain.assert_close(&folder.train("packed", &packed), 1e-5, "packed on mostly idle ranks");
}

#[test]
fn sharding_divides_each_ranks_state() {
    let folder = Folder::with_job(4);
    let memory = |strategy: &str| {
        let summary = folder.summary(&["adapter: Full", "precision: Bf16", "target.ranks: 4", strategy], &[]);
        ["working weights", "f32 masters"].map(|kind| summary["memory"]["device_by_kind"][kind].as_f64().unwrap())
    };
    let whole = memory("sharding.strategy: Replicate");
    for (strategy, shares) in [("GradOp", [1.0, 0.25]), ("Full", [0.25, 0.25]), ("Hybrid(group: 2)", [0.5, 0.5])] {
        let held = memory(&format!("sharding.strategy: {strategy}"));
        assert!(
            (0..2).all(|kind| (held[kind] / whole[kind] - shares[kind]).abs() < 0.01),
            "{strategy}: {held:?} of {whole:?}"
        );
    }
}
