//! DoRA, and LoRA on the embedding and the head, from their own starting values. The fixtures start from PEFT's.

use crate::support::Folder;

const EVAL: [&str; 2] = [r#"data.eval_source: "records.jsonl""#, "train.eval_at_start: true"];
const DORA: &str = "adapter: Lora(rank: 3, dropout: 0.2, dora: true)";
const TABLES: &str = r#"adapter: Lora(rank: 3, dropout: 0.2, targets: ["embed_tokens", "lm_head"])"#;

#[test]
fn each_starts_as_the_base_and_trains_the_same_when_sharded_or_resumed() {
    let folder = Folder::with_job(8);
    for (quantize, adapter) in [("quantize: Off", DORA), ("quantize: Nf4()", DORA), ("quantize: Nf4()", TABLES)] {
        let train = |name, more: &[&str], flags: &[&str]| {
            let job = [&EVAL[..], &[quantize, adapter, "train.micro_batch: 2"], more].concat();
            folder.train_with(name, &job, flags)
        };
        let (base, plain) =
            (train("base", &["adapter: Lora()"], &["--overwrite"]), train("plain", &[], &["--overwrite"]));
        let losses = [base.evaluations[0].1, plain.evaluations[0].1, plain.evaluations[1].1];
        assert!((losses[1] - losses[0]).abs() < 1e-5 && losses[2] < losses[1], "{adapter}: {losses:?}");
        let split = ["target.ranks: 2", "train.micro_batch: 1", "sharding.strategy: Full", "train.recompute: Layers"];
        plain.assert_close(&train("sharded", &split, &["--poison", "--overwrite"]), 5e-5, adapter);
        train("resumed", &[], &["--overwrite", "--stop-after", "2"]);
        plain.assert_identical(&train("resumed", &[], &["--resume"]), adapter);
    }
}

#[test]
fn what_peft_could_not_load_is_refused() {
    let folder = Folder::with_job(1);
    let spec = folder.write_spec("job", &[r#"adapter: Lora(dora: true, targets: ["lm_head"])"#]);
    assert!(folder.ftc(&["compile", &spec]).refusal().contains("no DoRA"));
}

#[test]
fn precomputing_changes_no_bit() {
    let folder = Folder::with_job(16);
    for (adapter, level) in [(DORA, "vectors ("), (TABLES, "vectors and matrices (")] {
        let [with, without] = ["GradOp", "Full"].map(|strategy| {
            let split = ["target.ranks: 2", "train.micro_batch: 1", "train.accumulate: 4", "precision: Bf16"];
            let sharding =
                [&format!("sharding.strategy: {strategy}"), r#"sharding.wrap: Classes(["LlamaDecoderLayer"])"#];
            let job = [&EVAL[..], &split, &sharding, &["quantize: Nf4()", adapter]].concat();
            let summary = folder.ftc(&["compile", &folder.write_spec(strategy, &job), "--verbose"]).succeeded().stdout;
            assert_eq!(summary.contains(&format!("precompute: {level}")), strategy == "GradOp", "{summary}");
            folder.train_with(strategy, &job, &["--overwrite", "--poison"])
        });
        with.assert_identical(&without, adapter);
    }
}
