//! Files, and the shapes other than chats.

use ftc_formats::data::{Encoded, IGNORE};
use ftc_ir::job::{DataRecipe, Overlong, TrainOn};
use serde_json::json;

use crate::support::*;

#[test]
fn tokenized_records_keep_their_labels_and_load_no_tokenizer() {
    let folder = Folder::new();
    folder.write("base/tokenizer.json", "not a tokenizer");
    let record = json!({"input_ids": [5, 6, 7, 1], "labels": [5, -100, 9, 1], "attention_mask": [1, 1, 1, 0]});
    let encoded = folder.encode(&recipe(), record.clone()).unwrap();
    assert_eq!(encoded, Encoded { ids: vec![5, 6, 7], labels: vec![IGNORE, IGNORE, 9] });
    let all = DataRecipe { train_on: TrainOn::All, ..recipe() };
    assert_eq!(folder.encode(&all, record).unwrap().labels, [IGNORE, 6, 9]);
    assert_eq!(folder.encode(&recipe(), json!({"input_ids": [5, 6], "labels": null})).unwrap().labels, [IGNORE, 6]);
    assert_refused(folder.encode(&recipe(), json!({"text": "a"})), &["tokenizer.json", "not a usable tokenizer"]);
}

#[test]
fn a_text_has_one_bos_and_a_trained_eos_though_that_is_the_pad() {
    let folder = Folder::new();
    for text in ["Hello there", "<s>Hello there", "<s><s>Hello there</s>"] {
        assert_eq!(folder.marked(&recipe(), json!({"text": text})), "<s>«Hello there</s>»");
    }
}

#[test]
fn the_config_names_the_eos_where_the_tokenizer_does_not() {
    let folder = Folder::new();
    folder.write("base/tokenizer_config.json", "{}");
    assert_refused(folder.encode(&recipe(), json!({"text": "Hi"})), &["eos_token_id"]);
    folder.write("base/config.json", r#"{"eos_token_id": [3, 1]}"#);
    assert_eq!(folder.marked(&recipe(), json!({"text": "Hi"})), "<s>«Hi<|im_end|>»");
}

#[test]
fn no_token_straddles_prompt_and_completion() {
    let folder = Folder::new();
    assert_eq!(folder.encode(&recipe(), json!({"text": "ab"})).unwrap().ids.len(), 3);
    assert_eq!(folder.marked(&recipe(), json!({"prompt": "xa", "completion": "bc"})), "<s>xa«bc</s>»");
    assert_eq!(folder.marked(&recipe(), json!({"prompt": "Q:", "completion": " Yes"})), "<s>Q:« Yes</s>»");
    assert_eq!(folder.marked(&recipe(), json!({"prompt": "Q</s>", "completion": ""})), "<s>Q</s>«</s>»");
}

#[test]
fn a_tokenizer_that_starts_texts_with_a_space_adds_none_to_a_completion() {
    let folder = Folder::new();
    let mut spaced = tokenizer();
    spaced["pre_tokenizer"]["add_prefix_space"] = true.into();
    folder.write("base/tokenizer.json", spaced.to_string());
    assert_eq!(folder.marked(&recipe(), json!({"prompt": "x", "completion": "z"})), "<s> x«z</s>»");
    assert_eq!(folder.marked(&recipe(), json!({"prompt": "xa", "completion": "bc"})), "<s> x«abc</s>»");
}

#[test]
fn alpaca_is_a_chat_only_with_a_template() {
    let folder = Folder::new();
    let record = json!({"instruction": "Add.", "input": "1, 2", "output": "3", "text": "unused"});
    assert_eq!(folder.marked(&with_template("mistral"), record.clone()), "<s>[INST] Add.\n\n1, 2[/INST] «3</s>»");
    let plain = folder.marked(&recipe(), record);
    assert!(plain.ends_with("### Instruction:\nAdd.\n\n### Input:\n1, 2\n\n### Response:\n«3</s>»"), "{plain}");
}

#[test]
fn encodings_line_ends_and_letter_case_change_nothing() {
    let folder = Folder::new();
    folder.write("data.jsonl", "{\"text\": \"é上\"}\n{\"text\": \"b\"}");
    let expected = folder.encode_file(&recipe()).unwrap();
    assert_eq!(expected.len(), 2);
    let windows = "\u{feff}{\"Text\": \"é上\"}\r\n\r\n  \r\n{\"TEXT\": \"b\"}\r\n";
    let utf16 = |order: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(order).collect::<Vec<_>>();
    for bytes in [windows.as_bytes().to_vec(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        folder.write("data.jsonl", bytes);
        assert_eq!(folder.encode_file(&recipe()).unwrap(), expected);
    }
}

#[test]
fn records_come_in_file_order_across_batches_and_files() {
    let folder = Folder::new();
    let records: Vec<_> = (0..600).map(|n| json!({"text": n.to_string(), "note": "x".repeat(1500)})).collect();
    folder.write_records("a.jsonl", &records[..500]);
    folder.write_records("b.jsonl", &records[500..]);
    let encoded = folder.encode_file(&DataRecipe { sources: vec!["a.jsonl".into(), "b.jsonl".into()], ..recipe() });
    let codec = folder.codec(None);
    assert!(
        encoded.unwrap().iter().map(|record| codec.decode(&record.ids).unwrap()).eq((0..600).map(|n| n.to_string()))
    );
}

#[test]
fn a_bad_line_is_named_with_its_fault() {
    let folder = Folder::new();
    let cases: [(&[u8], &[&str]); 15] = [
        (br#"{"input_ids": [5, 6, 777, 7]}"#, &["token id 777", "vocabulary of 300"]),
        (br#"{"input_ids": [5, 6], "labels": [5, 300]}"#, &["label 300", "vocabulary of 300"]),
        (br#"{"input_ids": [5, -100]}"#, &["-100", "vocabulary"]),
        (br#"{"input_ids": [5, 4294967295]}"#, &["4294967295"]),
        (br#"{"input_ids": [5, 6.5]}"#, &["6.5"]),
        (br#"{"input_ids": [5, 6], "labels": [6]}"#, &["`labels` has 1", "`input_ids` has 2"]),
        (br#"{"input_ids": []}"#, &["no tokens"]),
        (br#"{"text": "cut o"#, &["cut short"]),
        (br#"{'text': 'a'}"#, &["not valid JSON", "column 2"]),
        (b"{\"text\": \"\xff\"}", &["UTF-8"]),
        (br#"{"text": [5]}"#, &["`text` is a list"]),
        (br#"[{"text": "a"}]"#, &["a list, not a record"]),
        (br#"{"question": "a", "answer": "b"}"#, &["`question`, `answer`", "data.columns"]),
        (br#"{"prompt": "a", "chosen": "b", "rejected": "c"}"#, &["preference", "data.columns"]),
        (br#"{"query": "a", "responses": ["b"], "scores": [1]}"#, &["ranked"]),
    ];
    for (line, words) in cases {
        folder.write("data.jsonl", [b"{\"text\": \"a\"}\n\n", line, b"\nalso bad"].concat());
        assert_refused(folder.encode_file(&recipe()), &[words, &["data.jsonl:3"]].concat());
    }
}

#[test]
fn other_names_for_an_answer_a_context_and_earlier_turns_are_read() {
    let (folder, recipe) = (Folder::new(), with_template("mistral"));
    let cases = [
        (json!({"prompt": "Q", "response": "A"}), "<s>[INST] Q[/INST] «A</s>»"),
        (json!({"instruction": "Q", "context": "C", "response": "A"}), "<s>[INST] Q\n\nC[/INST] «A</s>»"),
        (
            json!({"instruction": "R", "output": "B", "history": [["Q", "A"]]}),
            "<s>[INST] Q[/INST] «A</s>»[INST] R[/INST] «B</s>»",
        ),
    ];
    for (record, expected) in cases {
        assert_eq!(folder.marked(&recipe, record), expected);
    }
}

#[test]
fn columns_rename_keys_and_must_match() {
    let folder = Folder::new();
    let renames = |pairs: &[(&str, &str)]| DataRecipe {
        columns: pairs.iter().map(|&(from, to)| (from.into(), to.into())).collect(),
        ..recipe()
    };
    let record = json!({"Question": "Q", "prompt": "old", "completion": "A"});
    assert_refused(folder.encode(&renames(&[("question", "prompt")]), record.clone()), &["a `prompt` of its own"]);
    assert_eq!(folder.marked(&renames(&[("question", "prompt"), ("prompt", "unused")]), record.clone()), "<s>Q«A</s>»");
    let both = json!({"prompt": "Q", "completion": "A", "text": "T"});
    assert_eq!(folder.marked(&renames(&[]), both.clone()), "<s>Q«A</s>»");
    assert_eq!(folder.marked(&renames(&[("text", "text")]), both), folder.marked(&recipe(), json!({"text": "T"})));
    assert_refused(folder.encode(&renames(&[("qestion", "prompt")]), record), &["`qestion`", "data.columns"]);
}

#[test]
fn a_long_record_is_truncated_dropped_or_refused() {
    let folder = Folder::new();
    folder.write_records("data.jsonl", &[json!({"input_ids": [1, 2, 3]}), json!({"input_ids": [4, 5, 6, 7]})]);
    let ids = |overlong| {
        let encoded = folder.encode_file(&DataRecipe { max_len: 3, overlong, ..recipe() });
        encoded.map(|records| records.into_iter().map(|record| record.ids).collect::<Vec<_>>())
    };
    assert_eq!(ids(Overlong::Truncate).unwrap(), [[1, 2, 3], [4, 5, 6]]);
    assert_eq!(ids(Overlong::Drop).unwrap(), [[1, 2, 3]]);
    assert_refused(ids(Overlong::Error), &["data.jsonl:2", "4 tokens", "is 3"]);
}
