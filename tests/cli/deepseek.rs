//! DeepSeek's and GLM's refusals, and FP8 checkpoints. The fixtures compare their arithmetic with PyTorch's.

use std::fs;

use serde_json::json;

use crate::families::job;
use crate::merge::merge;
use crate::support::{read_tensors, write_tensors};

#[test]
fn routers_and_formats_that_ftc_lacks_are_refused() {
    let fp8 = |key: &str, value| json!({"quantization_config": {"quant_method": "fp8", key: value}});
    for (fixture, changes, cause) in [
        ("deepseek-v3-full", json!({"n_group": 4}), "within 2 of 4 equal groups"),
        ("deepseek-v3-full", json!({"topk_group": 1}), "cannot choose 3 of 6 experts"),
        ("deepseek-v3-full", json!({"scoring_func": "softmax"}), "`scoring_func` is `softmax`"),
        ("deepseek-v3-full", json!({"moe_layer_freq": 2}), "`moe_layer_freq`"),
        ("deepseek-v2-full", json!({"norm_topk_prob": true}), "`norm_topk_prob`"),
        ("deepseek-v2-full", json!({"topk_method": "noaux_tc"}), "`topk_method` is `noaux_tc`"),
        ("fp8-blocks", fp8("fmt", json!("e5m2")), "as `e5m2`"),
        ("fp8-blocks", fp8("weight_block_size", json!([0, 2])), "not two sizes"),
        ("fp8-blocks", fp8("weight_block_size", json!([2, 2])), "the scales of the FP8 tensor"),
    ] {
        let refusal = job(fixture, &changes).refuse(&[]);
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn the_layer_past_the_last_is_carried() {
    let (folder, tensor) = (job("glm4-moe-full", &json!({})), (vec![3], vec![1.0, 2.0, 3.0]));
    let names = ["eh_proj", "mlp.experts.0.up_proj"].map(|module| format!("model.layers.2.{module}.weight"));
    let mut tensors = read_tensors(&folder.path("model/model.safetensors"));
    tensors.extend(names.clone().map(|name| (name, tensor.clone())));
    write_tensors(&folder.path("model/model.safetensors"), &tensors);
    folder.train("job", &["train.steps: 1"]);
    let merged = merge(&folder, "merged", &[]);
    assert!(merged.keys().eq(tensors.keys()) && names.iter().all(|name| merged[name] == tensor));
}

#[test]
fn an_fp8_model_exports_as_floats_and_quantizes_as_those_do() {
    for fixture in ["fp8-blocks", "fp8-tensors"] {
        let folder = job(fixture, &json!({}));
        // The one step is of a warm-up, so it changes no weight.
        folder.train("full", &["adapter: Full", "train.steps: 1", "train.warmup: Steps(1)"]);
        let coded = folder.train("job", &["quantize: Nf4()"]);
        let plain = folder.train("plain", &["quantize: Nf4()", r#"model.source: "full/model""#]);
        assert_eq!(coded.column("loss"), plain.column("loss"), "{fixture}");
        merge(&folder, "merged", &[]);
        for output in ["full/model", "merged"].map(|output| folder.path(output)) {
            assert!(read_tensors(&output.join("model.safetensors")).keys().all(|name| !name.contains("scale")));
            assert!(!fs::read_to_string(output.join("config.json")).unwrap().contains("fp8"));
        }
    }
}
