//! What the fixtures cannot show of the families: their dropouts, refusals, classes and exported settings.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Folder, read_tensors, repository, snapshot, write_tensors};

/// A job on a fixture's model and records, with changes to the model's config.
pub fn job(fixture: &str, changes: &Value) -> Folder {
    let (folder, from) = (Folder::empty(), repository().join("tests/fixtures").join(fixture));
    for file in ["model/config.json", "model/model.safetensors", "records.jsonl"] {
        folder.write(file, fs::read(from.join(file)).unwrap());
    }
    let mut config = folder.read_json("model/config.json");
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    folder.write("model/config.json", config.to_string());
    folder
}

const ONE_STEP: [&str; 3] = ["train.steps: 1", r#"data.eval_source: "records.jsonl""#, "train.eval_at_start: true"];

#[test]
fn every_dropout_of_a_config_acts_in_training_alone_and_gives_way_to_the_spec() {
    let families: [(&str, &[&str]); 6] = [
        ("gpt2-full", &["embd_pdrop", "attn_pdrop", "resid_pdrop"]),
        ("gptj-full", &["embd_pdrop", "attn_pdrop", "resid_pdrop"]),
        ("gpt-neo-full", &["embed_dropout", "attention_dropout", "resid_dropout"]),
        ("gpt-neox-parallel", &["hidden_dropout", "attention_dropout"]),
        ("opt-postnorm-projected", &["dropout", "attention_dropout"]),
        ("phi3-short", &["resid_pdrop", "attention_dropout"]),
    ];
    for (fixture, keys) in families {
        let calm = job(fixture, &json!({})).train("run", &ONE_STEP);
        for key in keys {
            let run = job(fixture, &json!({*key: 0.3})).train("run", &ONE_STEP);
            assert_ne!(run.column("loss"), calm.column("loss"), "{fixture}: {key}");
            assert_eq!(run.evaluations[0], calm.evaluations[0], "{fixture}: {key}");
        }
        let all = job(fixture, &keys.iter().map(|key| (*key, 0.3)).collect());
        calm.assert_identical(&all.train("run", &[&ONE_STEP[..], &["model.dropout: 0.0"]].concat()), fixture);
    }
}

/// Dropouts fuse into the products around them, and differently for each way of storing a weight.
#[test]
fn the_gradient_under_dropout_is_the_slope_of_the_loss() {
    const RATE: f64 = 1e-3;
    for fixture in ["gpt2-full", "gptj-full", "opt-postnorm-projected"] {
        let folder = job(fixture, &json!({}));
        let step = |name: &str, source: &str| {
            let (source, optimizer) =
                (format!("model.source: {source:?}"), format!("train.optimizer: Sgd(lr: {RATE})"));
            let settings = ["adapter: Full", "model.dropout: 0.2", "train.steps: 1", "train.clip: 1.0"];
            folder.train_with(name, &[&settings[..], &[&source, &optimizer]].concat(), &["--poison"])
        };
        // Both runs are a first step, so they drop the same elements.
        let (before, after) = (step("before", "model"), step("after", "before/model"));
        let (slope, norm) =
            ((before.column("loss")[0] - after.column("loss")[0]) / RATE, before.column("grad_norm")[0]);
        assert!(norm > 1.0 && (slope / norm - 1.0).abs() < 0.01, "{fixture}: {slope} against {norm}");
    }
}

#[test]
fn a_window_acts_only_on_records_longer_than_it_and_only_if_it_is_on() {
    let loss = |fixture, changes| job(fixture, &changes).train("run", &ONE_STEP).evaluations[0].1;
    let unbounded = loss("mistral-window", json!({"sliding_window": null}));
    assert!((loss("mistral-window", json!({"sliding_window": 41})) - unbounded).abs() < 1e-6);
    assert!((loss("mistral-window", json!({})) - unbounded).abs() > 1e-3);

    let off = loss("qwen2-window", json!({"use_sliding_window": false, "layer_types": null}));
    let on = loss("qwen2-window", json!({}));
    assert_eq!(loss("qwen2-window", json!({"sliding_window": null, "layer_types": null})), off);
    assert_eq!(loss("qwen2-window", json!({"layer_types": null})), on);
    assert!((on - off).abs() > 1e-3);
}

#[test]
fn exports_say_what_older_readers_need() {
    let gpt2 = job("gpt2-full", &json!({}));
    gpt2.train("run", &ONE_STEP);
    let adapter = gpt2.read_json("run/adapter/adapter_config.json");
    assert_eq!(adapter["fan_in_fan_out"], true);
    assert_eq!(adapter["target_modules"], json!(["c_attn", "c_proj", "c_fc"]));

    let neox = job("gpt-neox-sequential", &json!({}));
    neox.train("run", &["adapter: Full", "train.steps: 1"]);
    let config = neox.read_json("run/model/config.json");
    assert_eq!([&config["rotary_pct"], &config["rotary_emb_base"]], [0.5, 500.0]);
}

#[test]
fn saved_masks_are_passed_over_in_the_families_that_saved_them() {
    let with_masks = |fixture, module: &str| {
        let folder = job(fixture, &json!({}));
        let mut tensors = read_tensors(&folder.path("model/model.safetensors"));
        tensors.extend(["bias", "masked_bias"].map(|mask| (format!("{module}.{mask}"), (vec![1], vec![1.0]))));
        write_tensors(&folder.path("model/model.safetensors"), &tensors);
        folder
    };
    for (fixture, module) in [
        ("gpt2-full", "transformer.h.0.attn"),
        ("gptj-full", "transformer.h.0.attn"),
        ("gpt-neo-full", "transformer.h.0.attn.attention"),
        ("gpt-neox-parallel", "gpt_neox.layers.0.attention"),
    ] {
        with_masks(fixture, module).train("run", &["train.steps: 1"]);
    }
    let refusal = with_masks("mistral-window", "model.layers.0.attn").refuse(&[]);
    assert!(refusal.contains("`model.layers.0.attn.bias` that the plan has no use for"), "{refusal}");
}

#[test]
fn variants_that_ftc_lacks_are_refused() {
    let cases = [
        ("gpt2-full", json!({"n_positions": 16})),
        ("gpt2-full", json!({"add_cross_attention": true})),
        ("gpt2-full", json!({"activation_function": "mish"})),
        ("gpt2-full", json!({"n_head": 5})),
        ("gpt2-full", json!({"n_embd": "wide"})),
        ("gpt2-full", json!({"is_causal": false})),
        ("gptj-full", json!({"rotary_dim": 64})),
        ("gptj-full", json!({"tie_word_embeddings": true})),
        ("gpt-neo-full", json!({"attention_layers": null, "attention_types": [[["global", "local"], 4]]})),
        ("gpt-neox-parallel", json!({"rotary_pct": 0.4})),
        ("opt-postnorm-projected", json!({"layerdrop": 0.1})),
        ("opt-postnorm-projected", json!({"layer_norm_elementwise_affine": false})),
        ("opt-postnorm-projected", json!({"pad_token_id": 53})),
        ("jamba-full", json!({"mamba_d_state": 64})),
        ("jamba-full", json!({"mamba_dt_rank": "wide"})),
        ("jamba-full", json!({"attn_layer_offset": 3})),
        ("qwen2-window", json!({"use_sliding_window": false})),
        ("mistral-window", json!({"model_type": "qwen3_5"})),
        ("mistral-window", json!({"model_type": "dbrx", "num_local_experts": 4})),
        ("mistral-window", json!({"per_layer_config": {"0": {"sliding_window": 3}}})),
        ("gemma2-full", json!({"use_bidirectional_attention": true})),
        ("gemma2-full", json!({"sliding_window": null})),
        ("gemma3-vision-full", json!({"text_config": {"model_type": "llama"}})),
        ("gemma3-vision-full", json!({"text_config": null})),
        ("gemma4-experts-full", json!({"num_kv_shared_layers": 1})),
        ("gemma4-experts-full", json!({"per_layer_config": {"1": {"intermediate_size": 4}}})),
        ("gemma4-experts-full", json!({"per_layer_config": {"1": {"head_dim": 1024}}})),
        ("gemma4-experts-full", json!({"hidden_size_per_layer_input": 4})),
        ("lfm2-full", json!({"conv_L_cache": 5})),
        ("phi3-short", json!({"rope_scaling": {"type": "su", "short_factor": [1.0], "long_factor": [1.0]}})),
    ];
    let error =
        |(fixture, changes)| format!("## {changes}\n{}\n", job(fixture, &changes).refuse(&["data.max_len: 48"]));
    snapshot("errors-families", &cases.map(error).concat());
}

#[test]
fn what_peft_or_a_sigmoid_router_lacks_is_refused() {
    for (fixture, setting, cause) in [
        ("lfm2-moe-full", "model.router_loss: 0.1", "no balancing loss"),
        ("lfm2-moe-full", "adapter: Lora(experts: true)", "PEFT could not load"),
        ("gemma4-experts-full", "adapter: Lora(experts: true)", "PEFT could not load"),
    ] {
        let refusal = job(fixture, &json!({})).refuse(&[setting]);
        assert!(refusal.contains(cause), "{refusal}");
    }
}

/// In bf16 the cap on logits has a path of its own, on which they must not be rounded.
#[test]
fn a_reply_s_logits_are_capped_in_f32() {
    let folder = job("gemma2-full", &json!({}));
    let plan = folder.ftc(&["explain", &folder.write_spec("job", &["precision: Bf16"])]).succeeded().stdout;
    let line = plan.lines().find(|line| line.contains("= cap")).unwrap_or_else(|| panic!("{plan}"));
    assert!(line.contains("f32[") && !line.contains("bf16"), "{line}");
}

/// Its embedding's one constant is converted, and kept for the gradient.
#[test]
fn a_constant_that_fills_its_group_can_be_kept() {
    let settings = [
        "adapter: Full",
        "precision: Bf16",
        "train.recompute: Never",
        r#"sharding.wrap: Classes(["GraniteDecoderLayer"])"#,
        "target.ranks: 2",
    ];
    let folder = job("granite-full", &json!({"hidden_size": 256, "head_dim": 8}));
    fs::remove_file(folder.path("model/model.safetensors")).unwrap();
    let plan = folder.ftc(&["explain", &folder.write_spec("job", &settings)]).succeeded().stdout;
    assert!(plan.contains("embedding.backward[keep all"), "{plan}");
}
