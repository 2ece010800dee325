//! SFT's records share one copy of a prefix that they have in common, and train as if each had its own.

use serde_json::json;

use crate::support::{Folder, model};

const STEP: [&str; 2] = ["train.micro_batch: 6", r#"data.eval_source: "records.jsonl""#];

fn job(fixture: &str, changes: &serde_json::Value) -> Folder {
    let folder = crate::families::job(fixture, changes);
    folder.write_records(&model::prefixed_records(14, 9));
    folder
}

fn shares(folder: &Folder, settings: &[&str]) -> bool {
    let spec = folder.write_spec("asked", settings);
    folder.ftc(&["explain", &spec]).succeeded().stdout.contains("shared prompts")
}

#[test]
fn every_kind_of_attention_gives_the_result_of_a_pass_for_each_record() {
    for fixture in
        ["mistral-window", "gemma2-full", "gemma4-small-lora", "gpt-oss-full", "deepseek-v3-full", "gpt2-full"]
    {
        let folder = job(fixture, &json!({}));
        let shared = [&STEP[..], &["adapter: Full", "model.dropout: 0.0"]].concat();
        assert!(shares(&folder, &shared), "{fixture}");
        let apart = folder.train("apart", &[&shared[..], &["train.micro_batch: 1", "train.accumulate: 6"]].concat());
        apart.assert_close(&folder.train_with("shared", &shared, &["--poison"]), 2e-5, fixture);
    }
}

#[test]
fn packs_and_ranks_share_too() {
    let folder = Folder::with_job(0);
    folder.write_records(&model::prefixed_records(14, 9));
    let packed = ["data.packing: true", "data.max_len: 60", "train.accumulate: 2"];
    let sharded = ["target.ranks: 2", "sharding.strategy: Full", "train.micro_batch: 3", "train.recompute: Layers"];
    for settings in [&packed[..], &sharded] {
        // At this rate dropout drops nothing, but keeps the records apart.
        let apart = [settings, &["adapter: Lora(rank: 4, dropout: 1e-12)"]].concat();
        assert!(shares(&folder, settings) && !shares(&folder, &apart));
        folder.train("apart", &apart).assert_close(&folder.train("shared", settings), 2e-5, settings[0]);
        ["apart", "shared"].iter().for_each(|name| std::fs::remove_dir_all(folder.path(name)).unwrap());
    }
}

#[test]
fn a_prefix_is_computed_once_in_a_pass() {
    let folder = Folder::with_job(0);
    let record = |own: usize| json!({"input_ids": [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, own, own]});
    folder.write_records(&Vec::from_iter((11..35).map(record)));
    let bytes = |name, split: &[&str]| {
        folder.train_with(name, split, &["--profile"]);
        folder.profile(name)["ops"]["gated_silu"]["bytes"].as_f64().unwrap()
    };
    let [shared, apart] = [bytes("shared", &STEP[..1]), bytes("apart", &["train.accumulate: 6"])];
    assert_eq!(shared * (6.0 * 12.0), apart * (10.0 + 6.0 * 2.0));
}

#[test]
fn nothing_is_shared_where_that_would_change_the_result_or_save_nothing() {
    let balanced = json!({"output_router_logits": true, "router_aux_loss_coef": 0.1});
    let unbalanced = json!({"output_router_logits": false});
    assert!(shares(&job("mixtral-full-fused-balanced", &unbalanced), &STEP));
    assert!(!shares(&job("mixtral-full-fused-balanced", &balanced), &STEP));
    assert!(!shares(&job("lfm2-full", &json!({})), &STEP));
    assert!(!shares(&job("mistral-window", &json!({})), &[]));
    assert!(!shares(&Folder::with_job(14), &STEP));
}
