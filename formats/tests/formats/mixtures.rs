//! Sources with settings of their own, `data.format`, and the filters.

use std::collections::BTreeMap;

use ftc_formats::data::Split;
use ftc_ir::job::{DataRecipe, EvalRecords, Source};
use serde_json::json;

use crate::support::*;

fn write_numbered(folder: &Folder, name: &str, key: &str, numbers: impl Iterator<Item = u32>) {
    folder.write_records(name, &Vec::from_iter(numbers.map(|number| json!({key: [number, 1]}))));
}

fn numbers(split: &Split) -> Vec<u32> {
    (0..split.stored() as u32).map(|record| split.encoded(record).unwrap().ids[0]).collect()
}

fn map(entries: &[(&str, &str)]) -> BTreeMap<String, String> {
    entries.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

#[test]
fn each_source_has_its_own_split_files_and_columns() {
    let folder = Folder::new();
    write_numbered(&folder, "a/train.jsonl", "input_ids", 10..14);
    write_numbered(&folder, "a/test.jsonl", "input_ids", 20..22);
    write_numbered(&folder, "b/one.jsonl", "tokens", 30..32);
    write_numbered(&folder, "b/two.jsonl", "tokens", 40..42);
    let columns = Some(map(&[("tokens", "input_ids")]));
    let sources = vec![
        "a".into(),
        Source { split: Some("test[1:]".into()), .."a".into() },
        Source { files: vec!["t*.jsonl".into()], columns: columns.clone(), split: Some("train".into()), .."b".into() },
    ];
    let mixed = DataRecipe { sources, split: "train[:2]".into(), ..recipe() };
    assert_eq!(numbers(folder.prepare(&mixed).unwrap().train()), [10, 11, 21, 40, 41]);

    let with = |source| folder.prepare(&DataRecipe { sources: vec![source], ..recipe() });
    assert_refused(with(Source { columns, .."a".into() }), &["no record has a key `tokens`"]);
    assert_refused(with(Source { files: vec!["tw.jsonl".into()], .."b".into() }), &["did you mean `two.jsonl`"]);
    assert_refused(with(Source { config: Some("x".into()), .."b".into() }), &["`b` has no configuration `x`"]);
}

#[test]
fn an_epoch_holds_weight_times_the_records_that_are_not_held_out() {
    let folder = Folder::new();
    write_numbered(&folder, "a.jsonl", "input_ids", 10..20);
    write_numbered(&folder, "b.jsonl", "input_ids", 100..200);
    let weighted = |a, b| {
        let sources = [("a.jsonl", a), ("b.jsonl", b)].map(|(path, it)| Source { weight: Some(it), ..path.into() });
        DataRecipe { sources: sources.into(), ..recipe() }
    };
    let dataset = folder.prepare(&weighted(2.5, 0.2)).unwrap();
    let epoch = numbers(dataset.train());
    assert_eq!((epoch.len(), dataset.facts().train.records), (45, 45));
    assert!((10..20).all(|number| (2..=3).contains(&epoch.iter().filter(|it| **it == number).count())));
    assert!(epoch[25..].is_sorted_by(|left, right| left < right) && epoch[44] > 150, "a sample of all: {epoch:?}");
    assert_ne!(dataset.facts().fingerprint, folder.prepare(&weighted(2.5, 0.3)).unwrap().facts().fingerprint);

    let eval = EvalRecords::Fraction { share: 0.2, seed: 1 };
    let dataset = folder.prepare(&DataRecipe { eval, ..weighted(3.0, 3.0) }).unwrap();
    let (trained, held_out) = (numbers(dataset.train()), numbers(dataset.eval().unwrap()));
    assert_eq!((trained.len(), held_out.len()), (3 * 88, 22));
    assert!(held_out.iter().all(|number| !trained.contains(number)));
}

#[test]
fn short_records_and_copies_are_dropped_on_request() {
    let folder = Folder::new();
    let record = |ids: &[u32]| json!({"input_ids": ids});
    let relabelled = json!({"input_ids": [7, 8, 9], "labels": [-100, -100, 9]});
    folder.write_records("data.jsonl", &[record(&[7, 8, 9]), record(&[5, 6]), record(&[7, 8, 9]), relabelled]);
    folder.write_records("eval.jsonl", &[record(&[7, 8, 9]), record(&[4, 8, 9])]);
    let all = DataRecipe { eval: EvalRecords::Sources(vec!["eval.jsonl".into()]), ..recipe() };
    assert_eq!(numbers(folder.prepare(&all).unwrap().train()), [7, 5, 7, 7]);
    let dataset = folder.prepare(&DataRecipe { min_len: 3, deduplicate: true, ..all }).unwrap();
    assert_eq!([numbers(dataset.train()), numbers(dataset.eval().unwrap())], [vec![7, 7], vec![4]]);
    assert_eq!(dataset.facts().train.dropped, 2);
    assert_refused(folder.prepare(&DataRecipe { min_len: 4, ..recipe() }), &["nothing to train on", "min_len"]);
}

#[test]
fn a_format_writes_keys_from_the_others_in_every_kind_of_file() {
    let folder = Folder::new();
    let format = map(&[("prompt", "Q: {{ Ask }}{% if input %} ({{ input }}){% endif %}\n"), ("completion", "{{ n }}")]);
    let formatted = DataRecipe { format, ..recipe() };
    let record = json!({"ask": "{{ x }}?", "input": "hint", "n": 4, "messages": []});
    assert_eq!(folder.marked(&formatted, record), "<s>Q: {{ x }}? (hint)\n«4</s>»");
    let expected = folder.encode(&formatted, json!({"ask": "why", "n": 4})).unwrap();
    folder.write("data.csv", "A title\nAsk;input;N\nwhy;;4\n");
    let table = DataRecipe { sources: vec!["data.csv".into()], ..formatted.clone() };
    assert_eq!(folder.encode_file(&table).unwrap(), [expected]);

    assert_refused(folder.encode(&formatted, json!({"aks": "why", "n": 4})), &["data.jsonl:1", "`aks`", "`prompt`"]);
    assert_refused(folder.encode(&formatted, json!({"ask": {}, "n": 4})), &["`ask`", "no form as text"]);
    let ignoring = DataRecipe { ignore: vec!["Context".into()], ..formatted.clone() };
    assert_eq!(folder.marked(&ignoring, json!({"ask": "a", "n": 4, "context": "c"})), "<s>Q: a\n«4</s>»");
    for (key, template, cause) in [("text", "{{", "Jinja"), ("text", "{ask}", "double"), ("txet", "a", "`txet`")] {
        let wrong = DataRecipe { format: map(&[(key, template)]), ..recipe() };
        assert_refused(folder.encode(&wrong, json!({"ask": "why"})), &[cause]);
    }
}
