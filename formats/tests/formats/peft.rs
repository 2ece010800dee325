//! Adapter folders.

use ftc_formats::peft;
use ftc_formats::tensors::TensorFiles;
use ftc_ir::Result;
use ftc_ir::job::{Adapter, ModelSource};
use serde_json::{Value, json};

use crate::support::*;

fn adapter() -> Adapter {
    let (target_modules, modules_to_save) = (vec!["q_proj".into()], vec!["lm_head".into()]);
    Adapter {
        rank: 4,
        alpha: 8.0,
        dropout: 0.1,
        rslora: false,
        dora: false,
        fan_in_fan_out: false,
        target_modules,
        modules_to_save,
        expert_layers: vec![],
        init_from: None,
    }
}

fn saved() -> Folder {
    let folder = Folder::empty();
    let base = ModelSource::Hub { id: "owner/name".into(), revision: "abc".into() };
    peft::write_config(folder.root(), &USUAL, &adapter(), &Default::default(), &base, true).unwrap();
    folder.write_vector(peft::WEIGHTS_FILE, &peft::key(&USUAL, "q_proj.lora_A.weight"), &[1.0]);
    folder
}

fn open_with(key: &str, value: Value) -> Result<TensorFiles> {
    let folder = saved();
    let mut config = folder.read_json(peft::CONFIG_FILE);
    config[key] = value;
    folder.write(peft::CONFIG_FILE, config.to_string());
    peft::open(folder.root(), &USUAL, &adapter(), &Default::default())
}

#[test]
fn a_saved_adapter_is_described_and_opens_again() {
    let folder = saved();
    let expected = json!({
        "peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": "owner/name", "revision": "abc",
        "r": 4, "lora_alpha": 8, "lora_dropout": 0.1, "use_rslora": false, "fan_in_fan_out": false, "bias": "none",
        "target_modules": ["q_proj"], "modules_to_save": ["lm_head"], "ensure_weight_tying": true,
        "inference_mode": true, "use_dora": false,
    });
    assert_eq!(folder.read_json(peft::CONFIG_FILE), expected);
    assert!(
        peft::open(folder.root(), &USUAL, &adapter(), &Default::default())
            .unwrap()
            .names()
            .eq(["base_model.model.q_proj.lora_A.weight"])
    );
}

#[test]
fn another_rank_or_scale_is_refused_naming_both() {
    assert_refused(open_with("r", json!(16)), &["rank 16", "rank 4", "adapter_config.json"]);
    assert_refused(open_with("lora_alpha", json!(4)), &["scale 1", "scale 2", "alpha: 4.0"]);
    assert_refused(open_with("use_rslora", json!(true)), &["scale 4", "scale 2", "rslora: true"]);
    let same_scale = Adapter { alpha: 4.0, rslora: true, ..adapter() };
    assert!(peft::open(saved().root(), &USUAL, &same_scale, &Default::default()).is_ok());
}

#[test]
fn every_variant_of_lora_is_refused_by_its_key() {
    let refused = json!({
        "peft_type": "IA3", "use_dora": true, "lora_bias": true, "bias": "all", "rank_pattern": {"q_proj": 2},
        "alpha_pattern": {"q_proj": 2}, "layer_replication": [[0, 1]], "target_parameters": ["experts.down_proj"],
        "alora_invocation_tokens": [1], "use_qalora": true,
        "use_bdlora": {"nblocks": 2},
        "loftq_config": {"loftq_bits": 4}, "init_lora_weights": "pissa_niter_4",
    });
    for (key, value) in refused.as_object().unwrap() {
        assert_refused(open_with(key, value.clone()), &[key]);
    }
    let harmless = json!({
        "use_dora": false, "rank_pattern": {}, "loftq_config": {}, "eva_config": null, "init_lora_weights": "gaussian",
        "exclude_modules": ["k_proj"], "layers_to_transform": [0], "qalora_group_size": 16,
    });
    for (key, value) in harmless.as_object().unwrap() {
        assert!(open_with(key, value.clone()).is_ok(), "{key}");
    }
}

#[test]
fn the_rows_of_added_tokens_must_be_those_of_the_spec() {
    let (folder, base) = (saved(), ModelSource::Folder("base".into()));
    let rows = |ids: std::ops::Range<usize>| peft::TrainedRows { modules: vec!["embed", "head"], ids: ids.collect() };
    peft::write_config(folder.root(), &USUAL, &adapter(), &rows(7..9), &base, false).unwrap();
    assert_eq!(
        folder.read_json(peft::CONFIG_FILE)["trainable_token_indices"],
        json!({"embed": [7, 8], "head": [7, 8]})
    );
    assert!(peft::open(folder.root(), &USUAL, &adapter(), &rows(7..9)).is_ok());
    assert_refused(peft::open(folder.root(), &USUAL, &adapter(), &rows(8..10)), &["tokens [7,8]", "would be [8,9]"]);
    assert_refused(open_with("trainable_token_indices", json!([1])), &["tokens [1]", "model.add_tokens"]);
}
