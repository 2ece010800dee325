//! The tokenizer, template and stop tokens of an export.

use ftc_formats::model::ModelFiles;
use ftc_formats::text::{self, TextCodec};
use ftc_ir::DType;
use ftc_ir::job::{Data, DataRecipe};
use serde_json::{Value, json};

use crate::chats::{plain, template};
use crate::support::*;

/// Exports to `out`, and gives how that folder asks a question.
fn export(folder: &Folder, recipe: DataRecipe) -> String {
    let (model, out) = (folder.model(), folder.path("out"));
    model.write_config(&out, &USUAL, DType::F32, None).unwrap();
    text::export(&model, folder.root(), &Data { recipe, facts: None }, &out).unwrap();
    let codec = TextCodec::load(&ModelFiles::locate(folder.root(), "out", None).unwrap(), folder.root(), None).unwrap();
    codec.decode_verbatim(&codec.prompt("Q", None).unwrap()).unwrap()
}

#[test]
fn an_export_has_one_template_and_stops_at_its_end_of_turn() {
    let folder = Folder::new();
    folder.set_template(plain().into());
    folder.write("base/config.json", r#"{"eos_token_id": 1, "_name_or_path": "/home/someone/base"}"#);
    let source = format!("{{{{ eos_token }}}}{}", template("{{ m.content }}<|eom|>", ">"));
    assert_eq!(export(&folder, with_template(&source)), "</s>Q<|eom|>>");
    let (settings, config) = (folder.read_json("out/tokenizer_config.json"), folder.read_json("out/config.json"));
    assert_eq!([&settings["eos_token"], &settings["chat_template"]], [&json!("<|eom|>"), &Value::Null]);
    assert_eq!([&config["eos_token_id"], &config["_name_or_path"]], [&json!(5), &Value::Null]);
    assert_eq!(folder.read_json("out/generation_config.json")["eos_token_id"], json!([5, EOS]));
    assert_eq!(settings["tokenizer_class"], "PreTrainedTokenizerFast");
    assert_eq!(settings["added_tokens_decoder"]["5"]["content"], "<|eom|>");
}

#[test]
fn an_export_is_asked_as_the_job_trained() {
    let folder = Folder::new();
    folder.write("base/chat_template.jinja", format!("{{{{ modes[0] }}}}{}", plain()));
    let template_arguments = [("modes".to_owned(), r#"["fast", {"a": {"b": null}}]"#.to_owned())].into();
    assert_eq!(export(&folder, DataRecipe { template_arguments, ..recipe() }), "fast[user]Q</s>\n[assistant]");
    assert_eq!(export(&folder, with_template("none")), "<s>Q");
}

#[test]
fn the_tokenizers_settings_count_as_in_transformers() {
    let folder = Folder::new();
    let ids = |text: &str| folder.encode(&recipe(), json!({"text": text})).unwrap().ids;
    let (a, spaced) = (ids("a")[1], ids(" Y")[1]);
    folder.write("base/special_tokens_map.json", r#"{"eos_token": {"content": "<|eom|>"}}"#);
    assert_eq!(ids("a"), [BOS, a, 5]);
    let listed = json!({"265": {"content": "<new>", "special": false}});
    let settings = json!({"eos_token": "</s>", "add_prefix_space": true, "added_tokens_decoder": listed});
    folder.write("base/tokenizer_config.json", settings.to_string());
    assert_eq!(ids("Y<new>"), [BOS, spaced, 265, EOS]);
    export(&folder, recipe());
    let exported = folder.read_json("out/tokenizer.json");
    assert_eq!(
        [&exported["added_tokens"][7]["id"], &exported["pre_tokenizer"]["add_prefix_space"]],
        [&json!(265), &json!(true)]
    );
}

#[test]
fn a_count_of_experts_is_spelled_for_both_versions_of_transformers() {
    let folder = Folder::new();
    folder.write("base/config.json", r#"{"model_type": "qwen3_moe", "num_local_experts": 8}"#);
    export(&folder, recipe());
    assert_eq!(folder.read_json("out/config.json")["num_experts"], 8);
}
