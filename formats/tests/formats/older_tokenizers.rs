//! Tokenizers that have no `tokenizer.json`.

use ftc_formats::model::ModelFiles;
use ftc_formats::text::{self, TextCodec};
use serde_json::{Value, json};

use crate::support::*;

fn cases() -> Vec<Value> {
    serde_json::from_slice(&fixture("tokenizers.json")).unwrap()
}

fn write_model(case: &Value) -> Folder {
    let folder = Folder::empty();
    for (name, content) in case["files"].as_object().unwrap() {
        folder.write(&format!("base/{name}"), content.as_str().map_or_else(|| content.to_string().into(), fixture));
    }
    folder
}

fn named(name: &str) -> Folder {
    write_model(cases().iter().find(|case| case["name"] == name).unwrap())
}

#[test]
fn they_and_their_exports_give_the_ids_and_texts_of_transformers() {
    let cases = cases();
    assert!(cases.len() >= 8, "fixtures are missing");
    for case in cases {
        let folder = write_model(&case);
        assert!(text::memory_bound(&folder.model()) > 0);
        folder.model().copy_tokenizer(&folder.path("out")).unwrap();
        assert!(folder.path("out/tokenizer.json").exists());
        for source in ["base", "out"] {
            let model = ModelFiles::locate(folder.root(), source, None).unwrap();
            let codec = TextCodec::load(&model, folder.root(), None).unwrap();
            assert_eq!(json!(codec.stop_tokens()), json!([case["eos"]]), "{}", case["name"]);
            for sample in case["samples"].as_array().unwrap() {
                let ids = codec.prompt(sample[0].as_str().unwrap(), None).unwrap();
                let found = json!([sample[0], ids, codec.decode(&ids).unwrap()]);
                assert_eq!(found, *sample, "{} in {source}", case["name"]);
            }
        }
    }
}

#[test]
fn damaged_files_and_other_classes_are_named() {
    let load = |folder: &Folder| TextCodec::load(&folder.model(), folder.root(), None).map(drop);
    let (folder, whole) = (named("llama"), fixture("bpe.model"));
    for end in (0..whole.len()).step_by(37).chain([whole.len() - 1]) {
        folder.write("base/tokenizer.model", &whole[..end]);
        assert_refused(load(&folder), &["tokenizer.model", "cut short"]);
    }
    folder.write("base/tokenizer.model", "IQ== 0\nIg== 1\n");
    assert_refused(load(&folder), &["tiktoken", "tokenizer.json"]);

    let folder = named("gpt2");
    folder.write("base/merges.txt", "#version: 0.2\nt h\nt unknown");
    assert_refused(load(&folder), &["merges.txt", "line 3"]);
    folder.write("base/vocab.json", &fixture("vocab.json")[..100]);
    assert_refused(load(&folder), &["vocab.json", "not a JSON object"]);
    folder.write("base/tokenizer_config.json", r#"{"tokenizer_class": "RobertaTokenizerFast"}"#);
    assert_refused(load(&folder), &["`RobertaTokenizer` from vocab.json", "save_pretrained"]);
    std::fs::remove_file(folder.path("base/merges.txt")).unwrap();
    assert_refused(load(&folder), &["no merges.txt"]);
}

#[test]
fn a_change_to_them_or_to_the_added_tokens_reaches_cached_data() {
    let folder = named("gpt2");
    folder.write_records("data.jsonl", &[json!({"text": "the <new>"})]);
    let tokens = |added: &[String]| {
        let (model, cache) = (folder.model().with_tokens(added), folder.path("cache"));
        let data = ftc_formats::data::Dataset::prepare(folder.root(), &recipe(), &model, 1000, &cache, &|_| ());
        data.unwrap().facts().train.tokens
    };
    let merged = tokens(&[]);
    assert!(tokens(&["<new>".to_owned()]) < merged);
    assert_eq!(tokens(&[]), merged);
    folder.write("base/merges.txt", "");
    assert!(tokens(&[]) > merged);
}
