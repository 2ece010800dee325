//! Checkpoints that bitsandbytes has quantized. The fixtures compare their arithmetic with PyTorch's.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Folder, copy_tree, repository};

const WEIGHTS: &str = "model/model.safetensors";

fn job(fixture: &str) -> Folder {
    let folder = Folder::empty();
    copy_tree(&repository().join("tests/fixtures").join(fixture), &folder.path(""));
    folder
}

fn set_quantization(folder: &Folder, key: &str, value: Value) {
    let mut config = folder.read_json("model/config.json");
    config["quantization_config"][key] = value;
    folder.write("model/config.json", config.to_string());
}

#[test]
fn shards_and_decoded_weights_give_the_same_training() {
    for fixture in ["saved-nf4-double", "saved-fp4-skip"] {
        let folder = job(fixture);
        let has_codes = |settings| folder.summary(settings, &[])["groups"].to_string().contains("u8");
        assert!(has_codes(&[]) && !has_codes(&["quantize: Off"]));
        let alone = folder.train("alone", &["train.micro_batch: 3"]);
        alone.assert_close(&folder.train("sharded", &["target.ranks: 3", "sharding.strategy: Full"]), 1e-5, fixture);
        alone.assert_close(&folder.train("decoded", &["train.micro_batch: 3", "quantize: Off"]), 1e-5, fixture);

        let full = folder.train("full", &["train.micro_batch: 3", "quantize: Off", "adapter: Full"]);
        assert!((full.column("loss")[0] - alone.column("loss")[0]).abs() < 1e-5);
        assert!(!fs::read_to_string(folder.path("full/model/config.json")).unwrap().contains("quantization_config"));
    }
}

#[test]
fn layers_that_the_checkpoint_keeps_as_floats_stay_so_under_its_own_format() {
    let folder = job("saved-fp4-skip");
    let as_stored = folder.train("stored", &[]);
    as_stored.assert_identical(&folder.train("asked", &["quantize: Fp4(double_quant: false)"]), "with `quantize`");
}

#[test]
fn a_spec_that_would_quantize_again_is_refused() {
    let folder = job("saved-nf4-double");
    folder.summary(&["quantize: Nf4()"], &[]);
    for (setting, words) in [
        ("quantize: Fp4()", "already quantized as nf4/64/double, and the spec asks for fp4/64/double"),
        ("quantize: Nf4(double_quant: false)", "the spec asks for nf4/64\n"),
        ("quantize: Nf4(block: 128)", "write `quantize: Nf4(block: 64, double_quant: true)`"),
        ("adapter: Full", "`quantize: Off`"),
    ] {
        let error = folder.refuse(&[setting]);
        assert!(error.contains(words), "{error}");
    }
    assert!(job("saved-gpt2").refuse(&["quantize: Off"]).contains("the plan needs floats"));
}

#[test]
fn other_methods_are_refused_by_name() {
    for (key, value, words) in [
        ("load_in_8bit", json!(true), "to 8 bits"),
        ("quant_method", json!("gptq"), "by `gptq`"),
        ("bnb_4bit_quant_type", json!("int4"), "as `int4`"),
        ("llm_int8_skip_modules", json!([".*mlp"]), "the pattern `.*mlp`"),
    ] {
        let folder = job("saved-nf4-double");
        set_quantization(&folder, key, value);
        assert!(folder.refuse(&[]).contains(words), "{key}");
    }
}

#[test]
fn damaged_parts_are_named() {
    let nf4_lowest = [-1f32, -0.696_192_8].map(f32::to_le_bytes).concat();
    let damages: [(&[u8], &[u8], &str); 5] = [
        (b"weight.nested_absmax", b"weight.nested_absmix", "there is no `model.layers.0."),
        (b"\"blocksize\": 64", b"\"blocksize\": 63", "blocks hold 63 weights"),
        (b"\"blocksize\": 64", b"\"blocksize\": 32", "which does not fit"),
        (b"\"quant_type\"", b"'quant_type'", "in its state"),
        (&nf4_lowest, &[0; 8], "by other tables"),
    ];
    for (whole, damaged, words) in damages {
        let folder = job("saved-nf4-double");
        let mut bytes = fs::read(folder.path(WEIGHTS)).unwrap();
        let at = bytes.windows(whole.len()).position(|window| window == whole).unwrap();
        bytes[at..at + whole.len()].copy_from_slice(damaged);
        folder.write(WEIGHTS, bytes);
        let error = folder.ftc(&["run", &folder.write_spec("job", &[])]).refusal();
        assert!(error.contains(words), "{error}");
    }
}
