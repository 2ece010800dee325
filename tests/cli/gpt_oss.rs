//! gpt-oss's experts, as floats and in MXFP4. The fixtures compare their arithmetic with PyTorch's.

use std::fs;

use serde_json::json;

use crate::families::job;
use crate::merge::{merge, plain_loss};
use crate::support::read_tensors;

const CODED: &str = "gpt-oss-mxfp4";
const FLOATS: &str = "gpt-oss-full";
const WEIGHTS: &str = "model/model.safetensors";
const EVAL: &str = r#"data.eval_source: "records.jsonl""#;

#[test]
fn shards_and_decoded_experts_give_the_same_training() {
    let folder = job(CODED, &json!({}));
    let sharded = ["target.ranks: 3", "sharding.strategy: Full"];
    let alone = folder.train("alone", &["train.micro_batch: 3"]);
    alone.assert_close(&folder.train("sharded", &sharded), 1e-5, "sharded");
    alone.assert_close(&folder.train("decoded", &["train.micro_batch: 3", "quantize: Off"]), 1e-5, "decoded");

    let mixed = folder.train("mixed", &["train.micro_batch: 3", "quantize: Nf4()"]);
    mixed.assert_close(&folder.train("both", &[&sharded[..], &["quantize: Nf4()"]].concat()), 1e-5, "two formats");
    let summary = |settings: &[&str]| folder.ftc(&["compile", &folder.write_spec("job", settings)]).succeeded().stdout;
    let formats = |settings: &[&str]| ["mxfp4/32", "nf4/64"].map(|format| summary(settings).contains(format));
    assert_eq!([formats(&[]), formats(&["quantize: Nf4()"])], [[true, false], [true, true]]);
}

#[test]
fn a_merge_is_the_model_that_was_trained_with_its_experts_fused() {
    let cases: [(_, &[&str]); 5] = [
        (CODED, &[]),
        (CODED, &["quantize: Nf4()"]),
        (CODED, &["quantize: Off", "adapter: Full"]),
        (FLOATS, &[r#"adapter: Lora(train_also: ["router"])"#]),
        (FLOATS, &["quantize: Nf4()"]),
    ];
    for (fixture, settings) in cases {
        let folder = job(fixture, &json!({}));
        let trained = folder.train("job", &[settings, &[EVAL]].concat()).evaluations[0].1;
        let (merged, config) = (merge(&folder, "merged", &[]), folder.read_json("merged/config.json"));
        let found = plain_loss(&folder, "merged", "records.jsonl");
        assert!((found - trained).abs() < 2e-6 * trained, "{settings:?}: {found}, not {trained}");
        let [width, inner] = ["hidden_size", "intermediate_size"].map(|key| config[key].as_u64().unwrap() as usize);
        assert_eq!(merged["model.layers.0.mlp.experts.gate_up_proj"].0, [3, width, 2 * inner]);
        assert_eq!(merged["model.layers.0.mlp.experts.down_proj_bias"].0, [3, width]);
    }
}

#[test]
fn weight_decay_leaves_the_experts_biases_alone() {
    let folder = job(FLOATS, &json!({}));
    for (name, decay) in [("plain", 0.0), ("decayed", 0.5)] {
        let optimizer = format!("train.optimizer: AdamW(lr: 0.01, weight_decay: {decay:?})");
        folder.train(name, &["adapter: Full", "train.steps: 1", &optimizer]);
    }
    let [plain, decayed] = ["plain", "decayed"].map(|run| read_tensors(&folder.path(run).join(WEIGHTS)));
    let decays = |tensor: &str| {
        let name = format!("model.layers.0.mlp.experts.{tensor}");
        plain[&name] != decayed[&name]
    };
    assert_eq!(["down_proj", "down_proj_bias"].map(decays), [true, false]);
}

#[test]
fn what_does_not_fit_mxfp4_is_refused() {
    let said = json!({"quantization_config": {"quant_method": "mxfp4"}});
    for (fixture, changes, setting, words) in [
        (CODED, json!({}), "adapter: Full", "`quantize: Off`"),
        (CODED, json!({}), "adapter: Lora(experts: true)", "PEFT could not load"),
        (CODED, json!({"quantization_config": null}), "quantize: Nf4()", "restore the `quantization_config`"),
        (FLOATS, said.clone(), "adapter: Lora()", "says that the experts are MXFP4"),
        ("mistral-window", said, "adapter: Lora()", "by `mxfp4`"),
    ] {
        let refusal = job(fixture, &changes).refuse(&[setting]);
        assert!(refusal.contains(words), "{refusal}");
    }
    for (whole, damaged, words) in [
        ("down_proj_scales", "down_proj_scalez", "there is no `model."),
        ("[3,64,2,16]", "[3,64,4, 8]", "its shape is"),
    ] {
        let folder = job(CODED, &json!({}));
        let mut bytes = fs::read(folder.path(WEIGHTS)).unwrap();
        let at = bytes.windows(whole.len()).position(|window| window == whole.as_bytes()).unwrap();
        bytes[at..at + whole.len()].copy_from_slice(damaged.as_bytes());
        folder.write(WEIGHTS, bytes);
        let refusal = folder.refuse(&[]);
        assert!(refusal.contains(words), "{refusal}");
    }
}
