//! Jobs that choose their modules: `train.only`, and patterns as targets.

use serde_json::json;

use crate::added_tokens::{self, ADD};
use crate::families::job;
use crate::merge::{merge, plain_loss};
use crate::support::{Folder, Run, VOCABULARY, read_tensors};

const EVAL: &str = r#"data.eval_source: "records.jsonl""#;
const ONLY: [&str; 3] = ["adapter: Full", r#"train.only: ["model\\.layers\\.[12]\\.mlp", "lm_head"]"#, EVAL];

#[test]
fn only_the_named_modules_train_and_by_the_gradients_of_the_whole_model() {
    let folder = Folder::with_job(4);
    let step = ["train.steps: 1", "train.clip: 0.0"];
    let whole = folder.train("whole", &[&ONLY[..1], &step].concat());
    let part = folder.train("part", &[&ONLY[..], &step].concat());
    let base = read_tensors(&folder.path("model/model.safetensors"));
    assert!(part.tensors.keys().eq(base.keys()));
    for (name, (_, values)) in &part.tensors {
        let trains = name.contains("1.mlp") || name.contains("2.mlp") || name.starts_with("lm_head");
        let expected = if trains { &whole.tensors[name].1 } else { &base[name].1 };
        assert!(values.iter().zip(expected).all(|(found, wanted)| (found - wanted).abs() <= 1e-6 * f32::from(trains)));
        assert_eq!(*values != base[name].1, trains, "{name}");
    }
}

#[test]
fn the_frozen_weights_reach_every_kind_of_result() {
    let folder = Folder::with_job(8);
    let settings = [&ONLY[..], &["target.ranks: 2", "sharding.strategy: Full", "output.save_every: 1"]].concat();
    let whole = folder.train("whole", &settings);
    folder.train_with("job", &settings, &["--stop-after", "2"]);
    folder.train_with("job", &settings, &["--resume"]).assert_identical(&whole, "resumed");
    assert!((plain_loss(&folder, "job/model", "records.jsonl") - whole.evaluations[0].1).abs() < 1e-5);
    assert!(merge(&folder, "merged", &["--checkpoint", "last"]) == whole.tensors);
    folder.ftc(&["export", "job.ron", "-o", "again"]).succeeded();
    assert!(read_tensors(&folder.path("again/model.safetensors")) == whole.tensors);

    std::fs::copy(folder.path("again/model.safetensors"), folder.path("model/model.safetensors")).unwrap();
    assert!(folder.ftc(&["export", "job.ron", "-o", "other"]).refusal().contains("weights"));
}

#[test]
fn a_choice_that_has_no_effect_is_refused() {
    let folder = added_tokens::job(VOCABULARY);
    assert!(folder.refuse(&["adapter: Full", r#"train.only: ["lm_haed"]"#]).contains("did you mean `lm_head`?"));
    assert!(folder.refuse(&["adapter: Full", r#"train.only: ["a(b"]"#]).contains("neither a name nor a pattern"));
    assert!(folder.refuse(&[ONLY[1]]).contains("adapter: Full"));
    assert!(folder.refuse(&[ONLY[0], ONLY[1], ADD]).contains("`model.embed_tokens` is frozen"));
    assert!(folder.refuse(&[r#"adapter: Lora(targets: ["(q|v)_proj"])"#]).contains("matches no linear layer"));
}

#[test]
fn a_pattern_adapts_the_layers_whose_whole_names_match() {
    let folder = Folder::with_job(4);
    let names = r#"["model.layers.0.self_attn.q_proj", "model.layers.2.self_attn.q_proj"]"#;
    let by_name = folder.train("names", &[&format!("adapter: Lora(targets: {names})")]);
    let by_pattern = folder.train("job", &[r#"adapter: Lora(targets: [".*\\.[02]\\..*q_proj"])"#]);
    by_pattern.assert_identical(&by_name, "the same layers");
    assert_eq!(
        folder.read_json("job/adapter/adapter_config.json")["target_modules"].to_string(),
        names.replace(' ', "")
    );
}

#[test]
fn all_experts_names_them_and_no_dense_layer() {
    let folder = job("jamba-full", &json!({}));
    let Run { tensors, .. } = folder.train("job", &[r#"adapter: Lora(targets: ["all-experts"], experts: true)"#]);
    assert!(!tensors.is_empty() && tensors.keys().all(|name| name.contains(".experts.")));
}
