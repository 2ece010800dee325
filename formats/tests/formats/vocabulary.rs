//! Tokens that a job adds.

use ftc_formats::text::{self, TextCodec};
use serde_json::json;

use crate::support::*;

/// The test tokenizer's tokens.
const IN_USE: usize = 265;

#[test]
fn new_tokens_take_the_first_unused_rows() {
    let folder = Folder::new();
    let rows = |tokens: &[&str], stored| {
        let tokens: Vec<_> = tokens.iter().map(|token| (*token).to_owned()).collect();
        text::new_rows(&folder.model().with_tokens(&tokens), stored).unwrap()
    };
    for stored in [IN_USE, IN_USE + 1, VOCABULARY] {
        let new = rows(&["<a>", "</s>", "ab", "<b>"], stored);
        assert_eq!(new.ids, IN_USE..IN_USE + 2);
        assert!(new.warning.unwrap().cause.contains("already has `</s>`, `ab`,"));
    }
    assert!(rows(&["</s>"], IN_USE).ids.is_empty());
    // The tokenizer has this token, and the model has no row for it.
    assert_eq!(rows(&["ĠY"], IN_USE - 1).ids, IN_USE - 1..IN_USE);
    std::fs::remove_file(folder.path("base/tokenizer.json")).unwrap();
    assert_eq!(rows(&["<a>", "</s>"], VOCABULARY).ids, VOCABULARY..VOCABULARY + 2);
}

#[test]
fn the_exported_tokenizer_has_them_in_both_of_its_files() {
    let folder = Folder::new();
    folder.write("base/tokenizer_config.json", json!({"added_tokens_decoder": {}}).to_string());
    let model = folder.model().with_tokens(&["<a>".to_owned()]);
    model.copy_tokenizer(&folder.path("out")).unwrap();
    let listed = &folder.read_json("out/tokenizer_config.json")["added_tokens_decoder"][IN_USE.to_string()];
    assert_eq!((&listed["content"], &listed["special"]), (&json!("<a>"), &json!(true)));

    let exported = ftc_formats::model::ModelFiles::locate(folder.root(), "out", None).unwrap();
    for model in [model, exported] {
        let ids = TextCodec::load(&model, folder.root(), None).unwrap().prompt("<a>", None).unwrap();
        assert_eq!(ids, [BOS, IN_USE as u32]);
    }
}
