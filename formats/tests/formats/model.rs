//! Model folders.

use ftc_formats::model::ModelFiles;
use ftc_formats::text;
use ftc_ir::DType;
use ftc_ir::job::ModelSource;
use serde_json::json;

use crate::support::*;

#[test]
fn a_folder_is_found_or_the_mistake_is_named() {
    let folder = Folder::new();
    let source = folder.model().source();
    assert_eq!(source, ModelSource::Folder("base".into()));
    assert_eq!(ModelFiles::open(folder.root(), &source).unwrap().config().unwrap().text, "{}");

    let locate = |source, revision| ModelFiles::locate(folder.root(), source, revision);
    assert_refused(locate("./bsae", None), &["no model folder", "did you mean `./base`"]);
    assert_refused(locate("a/b/c", None), &["no model folder", "owner/name"]);
    assert_refused(locate("base/config.json", None), &["is a file"]);
    assert_refused(locate("base", Some("v1")), &["`v1`", "model.revision"]);
    folder.write("tuned/adapter_config.json", "{}");
    assert_refused(locate("tuned", None).unwrap().config(), &["no config.json", "init_from"]);
}

#[test]
fn shards_are_all_absent_or_all_present() {
    let folder = Folder::new();
    let model = folder.model();
    assert_eq!(model.tensor_table(&USUAL).unwrap(), None);
    assert_refused(model.weights(&USUAL, &|_| ()), &["no weights"]);

    folder
        .write("base/model.safetensors.index.json", r#"{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}"#);
    assert_eq!(model.tensor_table(&USUAL).unwrap(), None);
    folder.write_vector("base/1.safetensors", "a", &[1.0]);
    assert_refused(model.tensor_table(&USUAL), &["no 2.safetensors"]);
    folder.write_vector("base/2.safetensors", "b", &[2.0, 3.0]);
    assert_eq!(model.tensor_table(&USUAL).unwrap().unwrap()["b"].shape, [2]);
    assert_eq!(model.weights(&USUAL, &|_| ()).unwrap().path_of("b"), Some(&*folder.path("base/2.safetensors")));
}

#[test]
fn an_index_cannot_lead_outside_the_folder() {
    let folder = Folder::new();
    folder.write_vector("outside.safetensors", "a", &[1.0]);
    for name in ["../outside.safetensors", folder.path("outside.safetensors").to_str().unwrap()] {
        folder.write("base/model.safetensors.index.json", json!({"weight_map": {"a": name}}).to_string());
        assert_refused(folder.model().weights(&USUAL, &|_| ()), &[name, "not a file of the model's folder"]);
    }
}

#[test]
fn an_exported_config_has_both_spellings() {
    let folder = Folder::new();
    let scaled = json!({
        "dtype": "bfloat16", "torch_dtype": "bfloat16", "rope_theta": 500.0,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0},
    });
    let unscaled = json!({
        "dtype": "bfloat16", "torch_dtype": "bfloat16", "rope_theta": 500.0, "rope_scaling": null,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    });
    let cases = [
        (
            json!({"torch_dtype": "float16", "rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}}),
            &scaled,
        ),
        (json!({"dtype": "float32", "rope_parameters": scaled["rope_parameters"]}), &scaled),
        (json!({"rope_theta": 500.0, "quantization_config": {}}), &unscaled),
        (json!({"rope_parameters": unscaled["rope_parameters"]}), &unscaled),
    ];
    for (config, expected) in cases {
        folder.write("base/config.json", config.to_string());
        folder.model().write_config(&folder.path("out"), &USUAL, DType::Bf16, None).unwrap();
        assert_eq!(folder.read_json("out/config.json"), *expected);
    }
}

#[test]
fn an_export_carries_the_files_that_exist() {
    let folder = Folder::new();
    folder.write("base/generation_config.json", "{}");
    folder.model().copy_tokenizer(&folder.path("out")).unwrap();
    folder.model().copy_generation_config(&folder.path("out")).unwrap();
    assert_eq!(folder.path("out").read_dir().unwrap().count(), 3);
    assert_eq!(folder.read_json("out/tokenizer.json"), tokenizer());

    std::fs::remove_file(folder.path("base/tokenizer.json")).unwrap();
    assert_eq!(text::memory_bound(&folder.model()), 0);
    assert_refused(folder.encode(&recipe(), json!({"text": "a"})), &["no tokenizer.json", "input_ids"]);
}
