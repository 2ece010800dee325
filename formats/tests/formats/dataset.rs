//! Splits, packing, warnings and the cache.

use std::cell::Cell;
use std::fs;
use std::path::PathBuf;

use ftc_formats::data::{Dataset, Encoded, Split};
use ftc_formats::text;
use ftc_ir::job::{DataRecipe, EvalRecords, Lengths, Overlong, SplitFacts};
use serde_json::{Value, json};

use crate::support::*;

/// Record `n` is `lengths[n]` tokens with id `n`.
fn records(lengths: &[usize]) -> Vec<Value> {
    lengths.iter().enumerate().map(|(id, &length)| json!({"input_ids": vec![id; length]})).collect()
}

fn read_all(split: &Split) -> Vec<Encoded> {
    let read = |&record: &u32| {
        let mut encoded = Encoded { ids: vec![0; split.len(record)], labels: vec![0; split.len(record)] };
        split.read(record, &mut encoded.ids, &mut encoded.labels).unwrap();
        assert_eq!(encoded.trained(), split.trained(record));
        encoded
    };
    (0..split.sequences()).flat_map(|sequence| split.records(sequence)).map(read).collect()
}

fn entries(folder: &Folder) -> Vec<PathBuf> {
    fs::read_dir(folder.path("cache/tokens")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// The data set, and whether it had to be tokenized.
fn prepare_watched(folder: &Folder, recipe: &DataRecipe) -> (Dataset, bool) {
    let finished = Cell::new(false);
    let watch = |progress: ftc_formats::Progress| finished.set(progress.done == progress.total);
    let dataset = Dataset::prepare(folder.root(), recipe, &folder.model(), VOCABULARY, &folder.path("cache"), &watch);
    (dataset.unwrap(), finished.get())
}

#[test]
fn truncated_and_untrained_records_keep_their_place_and_are_named() {
    let folder = Folder::new();
    let late = json!({"input_ids": [1, 2, 3, 4, 5], "labels": [-100, -100, -100, -100, 5]});
    folder.write_records("data.jsonl", &[records(&[3, 1, 9, 9, 9]), vec![late]].concat());
    let recipe = DataRecipe { max_len: 4, ..recipe() };
    let dataset = folder.prepare(&recipe).unwrap();
    assert_eq!(read_all(dataset.train()), folder.encode_file(&recipe).unwrap());
    assert_eq!(
        dataset.facts().train,
        SplitFacts {
            longest_shared: None,
            records: 6,
            sequences: 6,
            longest: 4,
            lengths: Lengths { shortest: 1, median: 4, percentile_95: 4, longest: 4 },
            tokens: 20,
            repeated_percent: 0,
            trained_tokens: 11,
            truncated: 4,
            dropped: 0,
            lost_tokens: 16,
            untrained: 2
        }
    );
    let warnings: Vec<_> = dataset.warnings().iter().map(|w| (w.cause.as_str(), w.place.as_deref().unwrap())).collect();
    assert_eq!(
        warnings,
        [
            ("1 record left with no trained token by the cut at 4 tokens", "data.jsonl:6"),
            ("1 record with no trained token", "data.jsonl:2"),
            (
                "4 records truncated to 4 tokens, which loses 16 tokens",
                "data.jsonl:3, data.jsonl:4, data.jsonl:5 and 1 more"
            ),
        ]
    );
    assert!(dataset.eval().is_none() && dataset.facts().reader_bytes < 4 << 20);

    let dropping = folder.prepare(&DataRecipe { overlong: Overlong::Drop, ..recipe }).unwrap();
    assert_eq!((dropping.facts().train.records, dropping.facts().train.dropped), (2, 4));
    assert!(dropping.warnings()[1].cause.starts_with("4 records dropped"));
}

#[test]
fn nothing_to_train_or_to_score_is_an_error() {
    let folder = Folder::new();
    folder.write_records("data.jsonl", &[json!({"prompt": "Hello", "completion": "A"})]);
    let short = DataRecipe { max_len: 4, ..recipe() };
    assert_refused(folder.prepare(&short), &["nothing to train on", "data.jsonl:1", "data.max_len"]);
    assert_refused(
        folder.prepare(&DataRecipe { overlong: Overlong::Drop, ..short }),
        &["nothing to train on", "dropped"],
    );
    folder.write_records("masked.jsonl", &[json!({"input_ids": [5, 6], "labels": [5, -100]})]);
    assert_refused(
        folder.prepare(&DataRecipe { sources: vec!["masked.jsonl".into()], ..recipe() }),
        &["nothing to train on", "labels"],
    );
    let eval = EvalRecords::Sources(vec!["masked.jsonl".into()]);
    assert_refused(folder.prepare(&DataRecipe { eval, ..recipe() }), &["nothing to evaluate", "masked.jsonl:1"]);
}

#[test]
fn both_splits_are_packed() {
    let folder = Folder::new();
    folder.write_records("data.jsonl", &records(&[2, 7, 3, 5, 3]));
    folder.write_records("eval.jsonl", &records(&[4, 4]));
    let unpacked = DataRecipe { max_len: 10, eval: EvalRecords::Sources(vec!["eval.jsonl".into()]), ..recipe() };
    let dataset = folder.prepare(&DataRecipe { packing: true, ..unpacked.clone() }).unwrap();
    let (train, eval) = (dataset.train(), dataset.eval().unwrap());
    assert_eq!((train.sequences(), train.records(0), train.records(1)), (2, &[0, 3, 4][..], &[1, 2][..]));
    assert_eq!((dataset.facts().train.longest, eval.sequences()), (10, 1));
    assert_eq!(read_all(eval)[1].ids, [1; 4]);
    assert_ne!(dataset.facts().fingerprint, folder.prepare(&unpacked).unwrap().facts().fingerprint);
}

#[test]
fn a_fraction_is_drawn_by_its_seed_and_not_trained_on() {
    let folder = Folder::new();
    folder.write_records("data.jsonl", &records(&[2; 40]));
    let sides = |share, seed| {
        let dataset = folder.prepare(&DataRecipe { eval: EvalRecords::Fraction { share, seed }, ..recipe() })?;
        Ok([dataset.train(), dataset.eval().unwrap()]
            .map(|side| read_all(side).iter().map(|r| r.ids[0]).collect::<Vec<_>>()))
    };
    let [train, eval] = sides(0.25, 1).unwrap();
    assert_eq!(eval.len(), 10);
    assert!(train.iter().copied().eq((0..40).filter(|id| !eval.contains(id))));
    assert_eq!(sides(0.25, 1).unwrap()[1], eval);
    assert_ne!(sides(0.25, 2).unwrap()[1], eval);
    assert_refused(sides(0.01, 1), &["none to evaluate", "40 records"]);
    assert_refused(sides(0.99, 1), &["none to train on"]);
}

#[test]
fn copies_of_a_record_stay_on_one_side() {
    let folder = Folder::new();
    folder.write_records("data.jsonl", &vec![records(&[2; 10]); 5].concat());
    for seed in 0..8 {
        let dataset =
            folder.prepare(&DataRecipe { eval: EvalRecords::Fraction { share: 0.2, seed }, ..recipe() }).unwrap();
        let [train, eval] = [dataset.train(), dataset.eval().unwrap()].map(read_all);
        assert_eq!((train.len(), eval.len()), (40, 10));
        assert!(eval.iter().all(|record| !train.contains(record)));
    }
    folder.write_records("eval.jsonl", &records(&[2, 2, 7]));
    let named =
        folder.prepare(&DataRecipe { eval: EvalRecords::Sources(vec!["eval.jsonl".into()]), ..recipe() }).unwrap();
    assert_eq!(named.warnings()[0].cause, "2 evaluation records also among the training records");
    folder.write_records("data.jsonl", &vec![records(&[2]); 9].concat());
    let eval = EvalRecords::Fraction { share: 0.5, seed: 0 };
    assert_refused(folder.prepare(&DataRecipe { eval, ..recipe() }), &["all alike"]);
}

#[test]
fn the_keys_that_are_not_read_are_listed() {
    let folder = Folder::new();
    let records = [
        json!({"prompt": "Q", "completion": "A", "system": "S", "Source": "web", "label": true}),
        json!({"input_ids": [5, 6], "context": "C", "id": null}),
    ];
    folder.write_records("data.jsonl", &records);
    assert_eq!(folder.prepare(&recipe()).unwrap().facts().unread_keys, ["context", "source"]);
}

#[test]
fn the_special_tokens_of_the_records_are_reported() {
    let folder = Folder::new();
    folder.write_records("data.jsonl", &[chat(&["What is <|eom|>?", "A"])]);
    let dataset = folder.prepare(&with_template("chatml")).unwrap();
    let expected = [(2, "<|im_start|>"), (3, "<|im_end|>"), (5, "<|eom|>")];
    assert_eq!(dataset.special_tokens(), expected.map(|(id, text)| (id, text.to_owned())));
    assert_eq!(dataset.warnings(), []);
    assert!(dataset.facts().reader_bytes > text::memory_bound(&folder.model()));
    let endless = folder.prepare(&with_template("{% for m in messages %}{{ m.content }}<end>{% endfor %}")).unwrap();
    assert!(endless.warnings()[0].cause.contains("will not stop"));
}

#[test]
fn a_cache_hit_or_another_folder_reports_the_same() {
    let recipe = DataRecipe { max_len: 40, ..with_template("chatml") };
    let [here, there] = [Folder::new(), Folder::new()];
    for folder in [&here, &there] {
        folder.write_records("data.jsonl", &[chat(&["Q", "A"]), chat(&["Q", &"long ".repeat(20)])]);
    }
    let (first, _) = prepare_watched(&here, &recipe);
    assert_eq!(first.warnings().len(), 1);
    for (folder, is_miss) in [(&here, false), (&there, true)] {
        let (again, tokenized) = prepare_watched(folder, &recipe);
        assert_eq!(tokenized, is_miss);
        assert_eq!(
            (again.facts(), again.warnings(), again.special_tokens()),
            (first.facts(), first.warnings(), first.special_tokens())
        );
        assert_eq!(read_all(again.train()), read_all(first.train()));
    }
}

#[test]
fn a_change_of_data_template_or_tokenizer_is_seen() {
    let folder = Folder::new();
    let recipe = with_template("own.jinja");
    let template =
        |header: &str| format!("{{% for m in messages %}}{header}{{{{ m.content + eos_token }}}}{{% endfor %}}");
    let mut unmerged = tokenizer();
    unmerged["model"]["merges"] = json!([]);
    folder.write("own.jinja", template("A:"));
    folder.write_records("data.jsonl", &[chat(&["Q", "ab1"])]);
    let mut seen = vec![folder.prepare(&recipe).unwrap().facts().fingerprint.clone()];
    let changes = [
        ("data.jsonl", chat(&["Q", "ab2"]).to_string()),
        ("own.jinja", template("B:")),
        ("base/tokenizer.json", unmerged.to_string()),
        ("base/tokenizer_config.json", r#"{"eos_token": "<|eom|>"}"#.to_owned()),
    ];
    for (name, content) in changes {
        folder.write(name, content);
        let dataset = folder.prepare(&recipe).unwrap();
        assert_eq!(read_all(dataset.train()), folder.encode_file(&recipe).unwrap(), "{name}");
        assert!(!seen.contains(&dataset.facts().fingerprint), "{name}");
        seen.push(dataset.facts().fingerprint.clone());
    }
}

#[test]
fn a_damaged_entry_is_rebuilt() {
    let folder = Folder::new();
    folder.write_records("data.jsonl", &records(&[3, 4]));
    let expected = read_all(folder.prepare(&recipe()).unwrap().train());
    let entry = entries(&folder).remove(0);
    let whole = fs::read(&entry).unwrap();
    for damaged in [&[&[9], &whole[1..]].concat(), &whole[..whole.len() - 1], &[]] {
        fs::write(&entry, damaged).unwrap();
        assert_eq!(read_all(folder.prepare(&recipe()).unwrap().train()), expected);
        assert_eq!(fs::read(&entry).unwrap(), whole);
    }
}

#[test]
fn the_cache_stays_bounded_and_an_open_entry_outlives_pruning() {
    let folder = Folder::new();
    folder.write_records("data.jsonl", &records(&[3]));
    let oldest = folder.prepare(&recipe()).unwrap();
    let entry = entries(&folder).remove(0);
    folder.write("cache/tokens/dead.partial", "");
    for path in entries(&folder) {
        fs::File::open(path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    for max_len in 10..50 {
        folder.prepare(&DataRecipe { max_len, ..recipe() }).unwrap();
    }
    assert_eq!((entries(&folder).len(), entry.exists()), (32, false));
    assert_eq!(read_all(oldest.train())[0].ids, [0; 3]);
}

#[test]
fn builders_that_race_agree_and_leave_one_entry() {
    let folder = Folder::new();
    folder.write_records("data.jsonl", &records(&[50; 200]));
    let expected = folder.encode_file(&recipe()).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(read_all(folder.prepare(&recipe()).unwrap().train()), expected));
        }
    });
    assert_eq!(entries(&folder).len(), 1);
}

#[test]
fn an_unwritable_cache_is_done_without() {
    let folder = Folder::new();
    folder.write("cache", "a file where the folder should be");
    folder.write_records("data.jsonl", &records(&[3, 4]));
    assert_eq!(read_all(folder.prepare(&recipe()).unwrap().train()), folder.encode_file(&recipe()).unwrap());
}
