//! Folders, patterns, configurations and splits.

use ftc_ir::Result;
use ftc_ir::job::{DataRecipe, EvalRecords};
use serde_json::json;

use crate::support::*;

/// Each file has one record, whose first id is the file's position here.
fn folder_of(names: &[&str]) -> Folder {
    let folder = Folder::new();
    for (number, name) in names.iter().enumerate() {
        folder.write_records(name, &[json!({"input_ids": [number, 1]})]);
    }
    folder
}

fn from(sources: &[&str], split: &str) -> DataRecipe {
    DataRecipe { sources: sources.iter().map(|&name| name.into()).collect(), split: split.into(), ..recipe() }
}

fn numbers(folder: &Folder, recipe: &DataRecipe) -> Result<Vec<u32>> {
    Ok(folder.encode_file(recipe)?.iter().map(|record| record.ids[0]).collect())
}

#[test]
fn folders_and_patterns_are_read_in_the_order_of_their_names() {
    let folder = folder_of(&["d/b.jsonl", "d/a.json", "d/sub/c.jsonl", "d/.hidden.jsonl", "d/README.txt", "e.jsonl"]);
    let cases: [(&[&str], &[u32]); 4] = [
        (&["d"], &[1, 0, 2]),
        (&["d/*.json*"], &[1, 0]),
        (&["d/**/*.jsonl"], &[0, 2]),
        (&["e.jsonl", "d/sub/"], &[5, 2]),
    ];
    for (sources, expected) in cases {
        assert_eq!(numbers(&folder, &from(sources, "train")).unwrap(), expected, "{sources:?}");
    }
    folder.write("empty.jsonl", "\n");
    let refused = [("*.csv", "no file fits"), ("empty.jsonl", "no records"), ("emty.jsonl", "mean `empty.jsonl`")];
    for (source, word) in refused {
        assert_refused(numbers(&folder, &from(&[source], "train")), &[source, word]);
    }
}

#[test]
fn names_tell_the_splits() {
    let folder = folder_of(&[
        "d/my_train_2.jsonl",
        "d/dev.jsonl",
        "d/test/x.jsonl",
        "s/data/train_sft-00000-of-00001.jsonl",
        "s/data/test_sft-00000-of-00001.jsonl",
        "own.jsonl",
    ]);
    let cases: [(&[&str], _, &[u32]); 4] = [
        (&["d"], "train", &[0]),
        (&["d"], "test + validation", &[2, 1]),
        (&["s"], "test_sft", &[4]),
        (&["own.jsonl", "s"], "train_sft", &[5, 3]),
    ];
    for (sources, split, expected) in cases {
        assert_eq!(numbers(&folder, &from(sources, split)).unwrap(), expected, "{split}");
    }
    assert_refused(numbers(&folder, &from(&["s"], "train")), &["no split `train`", "test_sft, train_sft"]);
    assert_refused(numbers(&folder, &from(&["own.jsonl"], "test")), &["no split `test`"]);

    let first_evaluated = |mut recipe: DataRecipe, eval_split: Option<&str>| {
        (recipe.eval, recipe.eval_split) = (EvalRecords::Sources(recipe.sources.clone()), eval_split.map(Into::into));
        let (dataset, mut ids) = (folder.prepare(&recipe).unwrap(), [0; 2]);
        dataset.eval().unwrap().read(0, &mut ids, &mut [0; 2]).unwrap();
        (dataset.eval().unwrap().sequences(), ids[0])
    };
    assert_eq!(first_evaluated(from(&["d"], "train"), None), (1, 1));
    assert_eq!(first_evaluated(from(&["own.jsonl", "s"], "train_sft"), Some("test_sft")), (1, 4));
}

#[test]
fn a_folder_that_leaves_its_data_in_doubt_is_refused() {
    let cases = [
        (["d/train.jsonl", "d/more.jsonl"], "`more.jsonl` names no split"),
        (["d/a.jsonl", "d/a.json"], "the same records"),
        (["d/a.jsonl", "d/notes.txt"], "data or a note"),
        (["d/a.md", "d/b.py"], "no data files"),
    ];
    for (names, word) in cases {
        assert_refused(numbers(&folder_of(&names), &from(&["d"], "train")), &[word]);
    }
}

#[test]
fn a_range_takes_records_across_files() {
    let folder = folder_of(&["d/0.jsonl", "d/1.jsonl", "d/2.jsonl", "d/3.jsonl", "d/4.jsonl"]);
    let cases: [(_, &[u32]); 5] = [
        ("train[:2]", &[0, 1]),
        ("train[3:99]", &[3, 4]),
        ("train[:50%]", &[0, 1]),
        ("train[50%:]", &[2, 3, 4]),
        ("train[-1:]+train[:-80%]", &[4, 0]),
    ];
    for (split, expected) in cases {
        assert_eq!(numbers(&folder, &from(&["d"], split)).unwrap(), expected, "{split}");
    }
    assert_refused(numbers(&folder, &from(&["d"], "train[:101%]")), &["not a split"]);
    assert_refused(numbers(&folder, &from(&["d"], "train[4:2]")), &["no records"]);
}

#[test]
fn a_card_declares_configurations() {
    let folder = folder_of(&["d/en/a.jsonl", "d/en/b.jsonl", "d/fr/train.jsonl", "d/fr/test.jsonl"]);
    let of = |config: Option<&str>, split| {
        numbers(&folder, &DataRecipe { config: config.map(Into::into), ..from(&["d"], split) })
    };
    assert_eq!(of(Some("fr"), "test").unwrap(), [3]);
    let unknown = DataRecipe { config: Some("de".into()), ..from(&["d/en"], "train") };
    assert_refused(numbers(&folder, &unknown), &["no configuration `de`"]);
    let card = "---\nconfigs:\n- config_name: english\n  data_files:\n  - split: train\n    path: [en/b*, en/*]\n\
                - config_name: french\n  data_dir: fr\nlicense: mit\n---\n# Words";
    folder.write("d/README.md", card);
    assert_eq!(of(Some("english"), "train").unwrap(), [1, 0]);
    assert_refused(of(None, "train"), &["none is the default", "english, french"]);
    assert_refused(of(Some("frnch"), "train"), &["did you mean `french`"]);
    folder.write("d/README.md", card.replace("  data_dir", "  default: true\n  data_dir"));
    assert_eq!(of(None, "train").unwrap(), [2]);
}

#[test]
fn a_saved_data_set_cannot_name_files_outside_it() {
    let folder = folder_of(&["secret.jsonl", "d/x.arrow"]);
    for outside in ["../secret.jsonl".to_owned(), folder.path("secret.jsonl").display().to_string()] {
        folder.write("d/state.json", json!({"_data_files": [{"filename": outside}]}).to_string());
        assert_refused(numbers(&folder, &from(&["d"], "train")), &["state.json", "not a name within"]);
    }
    folder.write("d/dataset_dict.json", r#"{"splits": [".."]}"#);
    assert_refused(numbers(&folder, &from(&["d"], "train")), &["dataset_dict.json", "not a name within"]);
}

#[test]
fn a_word_in_a_name_makes_a_split_only_where_it_can_mean_nothing_else() {
    let cases: [(&[&str], &[u32]); 9] = [
        (&["biology", "config", "software_testing", "state", "web_dev", "weight_training"], &[0, 1, 2, 3, 4, 5]),
        (&["dev_ops/a", "test_automation"], &[0, 1]),
        (&["a", "test", "val_data_2", "eval/b"], &[0]),
        (&["chat", "chat_test", "unit_test"], &[0, 2]),
        (&["alpaca_train", "mmlu_test"], &[0]),
        (&["web_dev_train", "web_dev_test"], &[0]),
        (&["train/web_dev", "train/b", "test/b"], &[1, 0]),
        (&["training_data/a", "training_data/test"], &[0]),
        (&["data/train-00000-of-00001", "old/train-00000-of-00001"], &[0]),
    ];
    for (stems, expected) in cases {
        let names = Vec::from_iter(stems.iter().map(|stem| format!("d/{stem}.jsonl")));
        let folder = folder_of(&Vec::from_iter(names.iter().map(String::as_str)));
        assert_eq!(numbers(&folder, &from(&["d"], "train")).unwrap(), expected, "{stems:?}");
    }
}

#[test]
fn evaluation_files_are_not_trained_on() {
    let folder = folder_of(&["d/a.jsonl", "d/held.jsonl", "d/my_test.jsonl", "e/train.jsonl", "e/held.jsonl"]);
    let trained = |source, split, eval_source: &str, eval_split: Option<&str>| {
        let (eval, eval_split) = (EvalRecords::Sources(vec![eval_source.into()]), eval_split.map(Into::into));
        numbers(&folder, &DataRecipe { eval, eval_split, ..from(&[source], split) })
    };
    let cases: [(_, _, _, _, &[u32]); 8] = [
        ("d/*.jsonl", "train", "d/held.jsonl", None, &[0, 2]),
        ("d", "train", "./e/../d/h*", None, &[0, 2]),
        ("d", "train", "d/held.jsonl", Some("train[:1]"), &[0, 2]),
        ("d", "train", "d", Some("test"), &[0, 1]),
        ("e", "train", "e/held.jsonl", None, &[3]),
        // The spec itself names these for both.
        ("d/a.jsonl", "train", "./d/a.jsonl", None, &[0]),
        ("d", "train[:2]", "d", Some("train[2:]"), &[0, 1]),
        ("d", "train[:2]", "d/*", Some("train[2:]"), &[0, 1]),
    ];
    for (source, split, eval_source, eval_split, expected) in cases {
        assert_eq!(trained(source, split, eval_source, eval_split).unwrap(), expected, "{source}, {eval_source}");
    }
    assert_refused(trained("d/a*", "train", "d", None), &["none to train on", "data.eval_source"]);
}

#[test]
fn what_runs_and_merges_wrote_is_not_data() {
    let own = ["d/a.jsonl", "d/checkpoints/mine.jsonl", "d/out/profile.jsonl", "d/sub/metrics.jsonl"];
    let written = [
        "d/metrics.jsonl",
        "d/out/metrics.jsonl",
        "d/out/metrics.jsonl.kept",
        "d/out/profile.json",
        "d/out/trace.json",
        "d/checkpoints/step-3/manifest.json",
        "d/adapter/adapter_config.json",
        "d/adapter.ftc-draft/adapter_config.json",
        "d/merged/sub/tokenizer.json",
    ];
    let folder = folder_of(&[&own[..], &written].concat());
    for mark in ["d/.lock", "d/out/.lock", "d/adapter/.ftc-export", "d/merged/.ftc-merge"] {
        folder.write(mark, "");
    }
    for source in ["d", "d/**/*.json*", "./d/**/*.json*", "d*/**/*.json*"] {
        assert_eq!(numbers(&folder, &from(&[source], "train")).unwrap(), [0, 1, 2, 3], "{source}");
    }
    assert_eq!(numbers(&folder, &from(&["d/metrics.jsonl"], "train")).unwrap(), [4]);
}
