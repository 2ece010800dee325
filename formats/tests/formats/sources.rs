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
