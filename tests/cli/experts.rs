//! Models with experts, beyond what the fixtures from PyTorch show.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Folder, Run, repository};

const ADAPTED: &str = "adapter: Lora(rank: 2, dropout: 0.2, rslora: true, experts: true)";

/// The setting that names a fixture's model.
fn model(fixture: &str) -> String {
    format!("model.source: {:?}", repository().join("tests/fixtures").join(fixture).join("model"))
}

fn adapter_config(folder: &Folder, run: &str) -> Value {
    folder.read_json(&format!("{run}/adapter/adapter_config.json"))
}

#[test]
fn neither_ranks_nor_recomputation_change_quantized_experts_with_dropout() {
    let (folder, model) = (Folder::with_job(7), model("qwen3-moe-qlora-experts"));
    let train = |name, more: &[&str]| folder.train(name, &[&[&model, ADAPTED, "quantize: Nf4()"], more].concat());
    let whole = train("whole", &["train.micro_batch: 3", "train.recompute: Never"]);
    whole.assert_identical(&train("redone", &["train.micro_batch: 3", "train.recompute: Layers"]), "recomputed");
    // In the last step, two ranks have no token for any expert.
    whole.assert_close(&train("sharded", &["target.ranks: 3", "sharding.strategy: Full"]), 2e-5, "three ranks");
}

#[test]
fn whole_experts_resume_on_other_ranks() {
    let (folder, model) = (Folder::with_job(6), model("mixtral-full-fused-balanced"));
    let common = [&model, "adapter: Full", "train.optimizer: AdamW(eps: 1e-3)"];
    let (one, two) = (["train.accumulate: 2"], ["target.ranks: 2", "sharding.strategy: Full"]);
    let whole = folder.train("whole", &[&common[..], &one].concat());
    folder.train_with("parts", &[&common[..], &two].concat(), &["--stop-after", "1"]);
    let resumed = folder.train_with("parts", &[&common[..], &one].concat(), &["--resume"]);
    whole.assert_close(&resumed, 2e-5, "two ranks, then one");
}

#[test]
fn an_adapter_of_experts_is_written_as_peft_takes_it_and_read_back() {
    let (folder, model) = (Folder::with_job(2), model("mixtral-full-fused-balanced"));
    let adapter =
        r#"adapter: Lora(rank: 4, alpha: 3.0, dropout: 0.1, rslora: true, experts: true, train_also: ["gate"]"#;
    let first = folder.train("first", &[&model, &format!("{adapter})")]);
    let config = adapter_config(&folder, "first");
    let settings =
        ["lora_alpha", "use_rslora", "lora_dropout", "rank_pattern", "alpha_pattern"].map(|key| &config[key]);
    assert_eq!(json!(settings), json!([6, false, 0.0, {"gate_up_proj": 8}, {"gate_up_proj": 12}]));
    for name in ["block_sparse_moe.experts.3.w2.lora_B.weight", "mlp.gate.weight"] {
        assert!(first.tensors.contains_key(&format!("base_model.model.model.layers.0.{name}")), "{name}");
    }
    let second: Run = folder.train(
        "second",
        &[&model, &format!(r#"{adapter}, init_from: "first/adapter")"#), "train.optimizer: Sgd(lr: 0.0)"],
    );
    assert!(first.tensors == second.tensors);
}

#[test]
fn experts_that_are_left_out_are_named_and_kept_from_peft() {
    let folder = Folder::with_job(1);
    let spec = folder.write_spec("job", &[&model("qwen3-moe-qlora-experts")]);
    let said = folder.ftc(&["run", &spec]).succeeded().stderr;
    assert!(said.contains("leaves out the experts' gate_proj, up_proj, down_proj in 1 layer"), "{said}");
    let targets = ["q_proj", "k_proj", "v_proj", "o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"];
    assert_eq!(adapter_config(&folder, "job")["target_modules"], json!(targets));
}

#[test]
fn settings_that_could_have_no_effect_or_no_export_are_refused() {
    let (folder, mixtral) = (Folder::with_job(1), model("mixtral-full-fused-balanced"));
    for (settings, cause) in [
        (&["model.router_loss: 0.1"][..], "no experts to balance"),
        (&["adapter: Lora(experts: true)"], "no experts to adapt"),
        (&[&mixtral, r#"adapter: Lora(targets: ["w2"])"#], "only layers of experts"),
        (&[&mixtral, r#"adapter: Lora(targets: ["w1", "w3"], experts: true)"#], "only the experts' w1 and w3"),
        (&[&mixtral, r#"adapter: Lora(targets: ["q_proj"], experts: true)"#], "no target names a layer of theirs"),
        (&[&mixtral, r#"adapter: Lora(targets: ["gate"])"#], "cannot take a LoRA"),
        (&[&mixtral, r#"adapter: Lora(train_also: ["experts"])"#], "cannot hold whole experts"),
    ] {
        let error = folder.refuse(settings);
        assert!(error.contains(cause), "{error}");
    }
    folder.write("model/config.json", json!({"model_type": "mixtral", "router_jitter_noise": 0.1}).to_string());
    assert!(folder.refuse(&[]).contains("router_jitter_noise"));
}

#[test]
fn a_layer_s_experts_are_three_parameters_however_many_they_are() {
    let folder = Folder::empty();
    let config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": true,
    });
    folder.write("model/config.json", config.to_string());
    let settings = ["quantize: Nf4()", "precision: Bf16", ADAPTED, r#"target.memory: "80GB""#];
    let summary = folder.summary(&settings, &["--no-data", "--device", "A100-80GB", "--ranks", "8"]);
    assert_eq!(summary["parameters"]["total"], 30_532_122_624_u64);
    assert!(fs::metadata(folder.path("job.plan")).unwrap().len() < 2 << 20);
    assert!(folder.ftc(&["explain", "job.plan"]).succeeded().stdout.contains("grouped nt nf4/64/double"));
}
