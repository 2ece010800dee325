//! Data sets from a stand-in for the hub on the loopback interface, and the variables that Python has for it.

#[path = "../../formats/tests/formats/hub/server.rs"]
mod server;

use std::fs;
use std::sync::MutexGuard;

use serde_json::Value;
use server::{Files, Server, State, TOKEN};

use crate::support::{Folder, Output};

const CARD: &str = "---\nconfigs:\n- config_name: default\n  data_files:\n  - split: train_sft\n    path: data/a*\n  \
                    - split: test_sft\n    path: data/b*\n- config_name: other\n  data_files: other.csv\n---\n";
const JOB: [&str; 3] = [r#"data.source: "owner/set""#, r#"data.split: "train_sft""#, r#"data.eval_split: "test_sft""#];

fn commit(number: usize) -> String {
    format!("{number:040}")
}

struct Hub {
    folder: Folder,
    server: Server,
    endpoint: String,
}

impl Hub {
    /// Serves the gated data set `owner/set`.
    fn start() -> Self {
        let records = |count| "{\"input_ids\": [3, 4, 5]}\n".repeat(count);
        let files = [
            ("README.md", CARD.to_owned()),
            ("data/a1.jsonl", records(2)),
            ("data/a2.jsonl", records(1)),
            ("data/b.jsonl", records(1)),
            ("other.csv", "input_ids\n\"[6, 7]\"\n".to_owned()),
        ];
        let hub = Self::with(files.map(|(name, text)| (name.to_owned(), text.into())).into());
        hub.server().is_gated = true;
        hub
    }

    fn with(files: Files) -> Self {
        let server = Server::start(files);
        Self { folder: Folder::with_job(1), endpoint: server.endpoint(), server }
    }

    /// Each file has one record, whose first id is the file's position here.
    fn of_names(names: &[&str]) -> Self {
        let file =
            |(number, name): (usize, &&str)| (name.to_string(), format!("{{\"input_ids\": [{number}, 1]}}").into());
        Self::with(names.iter().enumerate().map(file).collect())
    }

    fn data(&self, settings: &[&str]) -> Output {
        self.ftc(&["data", &self.folder.write_spec("job", &[&JOB[..1], settings].concat()), "--json"], &[])
    }

    fn numbers(&self, split: &str) -> Vec<u64> {
        let records = self.data(&[&format!("data.split: {split:?}")]).succeeded().stdout;
        records.lines().map(|line| line.parse::<Value>().unwrap()["input_ids"][0].as_u64().unwrap()).collect()
    }

    fn server(&self) -> MutexGuard<'_, State> {
        self.server.state()
    }

    fn ftc(&self, arguments: &[&str], variables: &[(&str, &str)]) -> Output {
        let mut command = self.folder.ftc_command(arguments);
        command.env_remove("HF_HUB_CACHE").env("HF_HUB_OFFLINE", "0").env("HF_ENDPOINT", &self.endpoint);
        command.env("no_proxy", "127.0.0.1");
        let output = Output::of(command.envs(variables.iter().copied()).output().unwrap());
        assert!(!output.stdout.contains(TOKEN) && !output.stderr.contains(TOKEN));
        output
    }
}

#[test]
fn a_plan_pins_the_commit_and_holds_no_token() {
    let hub = Hub::start();
    let compile = ["compile", &hub.folder.write_spec("job", &JOB), "--json"];
    let summary: Value = serde_json::from_str(&hub.ftc(&compile, &[("HF_TOKEN", TOKEN)]).succeeded().stdout).unwrap();
    assert_eq!([&summary["data"]["train"]["records"], &summary["data"]["eval"]["records"]], [3, 1]);
    assert!(!hub.server().requests.iter().any(|path| path.contains("other.csv")));
    let plan = fs::read_to_string(hub.folder.path("job.plan")).unwrap();
    assert!(plan.contains(&format!("owner/set@{}", commit(0))) && !plan.contains(TOKEN));
    assert!(hub.folder.path(&format!(".hf/hub/datasets--owner--set/snapshots/{}/data/b.jsonl", commit(0))).is_file());

    let mut later = hub.server().commits[0].clone();
    later.remove("data/a2.jsonl");
    hub.server().commits.push(later);
    fs::remove_dir_all(hub.folder.path(".hf")).unwrap();
    hub.folder.write(".hf/token", format!("{TOKEN}\n"));
    hub.ftc(&["run", "job.plan"], &[]).succeeded();
}

#[test]
fn a_recipe_trains_on_a_slice_of_one_split_and_evaluates_on_another_each_epoch() {
    let hub = Hub::start();
    let recipe = "model_name_or_path: model\ndataset_mixer: {owner/set: 0.67}\ndataset_splits: [train_sft, test_sft]\n\
                  eval_strategy: epoch\nnum_train_epochs: 2\nmax_seq_length: 16\noutput_dir: job";
    hub.folder.write("job.yml", recipe);
    hub.ftc(&["run", "job.yml"], &[("HF_TOKEN", TOKEN)]).succeeded();
    let run = crate::support::Run::read(&hub.folder.path("job"));
    assert_eq!((run.column("tokens"), run.evaluations.len()), (vec![6.0; 2], 2));
}

#[test]
fn offline_the_cache_serves_what_it_has() {
    let hub = Hub::start();
    let other = ["data", &hub.folder.write_spec("other", &[JOB[0], r#"data.config: "other""#]), "--json"];
    let offline = [("HF_HUB_OFFLINE", "true")];
    assert!(hub.ftc(&other, &offline).refusal().contains("HF_HUB_OFFLINE is set"));
    let records = hub.ftc(&other, &[("HF_TOKEN", TOKEN)]).succeeded().stdout;
    assert_eq!(records, "{\"input_ids\": [6, 7], \"labels\": [-100, 7]}\n");

    hub.server().requests.clear();
    assert_eq!(hub.ftc(&other, &offline).succeeded().stdout, records);
    let error = hub.ftc(&["data", &hub.folder.write_spec("job", &JOB)], &offline).refusal();
    assert!(error.contains("the cache has no data/a1.jsonl"), "{error}");
    assert_eq!(hub.server().requests, [""; 0]);
}

#[test]
fn a_file_of_the_cache_that_is_past_its_limit_counts_as_missing() {
    let hub = Hub::start();
    let data = ["data", &hub.folder.write_spec("job", &[JOB[0], r#"data.config: "other""#]), "--json"];
    hub.ftc(&data, &[("HF_TOKEN", TOKEN)]).succeeded();
    let offline = |spaces: usize| {
        hub.folder.write(".hf/hub/datasets--owner--set/refs/main", commit(0) + &" ".repeat(spaces));
        hub.ftc(&data, &[("HF_HUB_OFFLINE", "true")])
    };
    offline(1000).succeeded();
    assert!(offline(128 << 20).refusal().contains("HF_HUB_OFFLINE is set"));
}

#[test]
fn refusals_say_what_to_do() {
    let hub = Hub::start();
    let refusal = |settings: &[&str], token: &str| {
        hub.ftc(&["data", &hub.folder.write_spec("job", settings)], &[("HF_TOKEN", token)]).refusal()
    };
    let access = format!("ask for access at {}/datasets/owner/set, then set HF_TOKEN", hub.endpoint);
    assert!(refusal(&JOB, "").contains(&access));
    assert!(refusal(&JOB[..1], TOKEN).contains("one of test_sft, train_sft"));
    assert!(refusal(&[r#"data.source: "owner/none""#], TOKEN).contains("no data set `owner/none`"));
    hub.server().commits[0].insert("../../../outside.jsonl".into(), Vec::new());
    // The cache has the list of this commit's files.
    fs::remove_dir_all(hub.folder.path(".hf")).unwrap();
    assert!(refusal(&JOB, TOKEN).contains("not a name within the data set"));
    // With a cache, that would stand in.
    std::fs::remove_dir_all(hub.folder.path(".hf")).unwrap();
    hub.server().padding = 64 << 20;
    assert!(refusal(&JOB, TOKEN).contains("over the limit of 64.00 MiB"));
}

#[test]
fn names_tell_the_splits_in_python_s_order() {
    let cases: [(&[&str], &[u64], &[u64]); 6] = [
        (
            &["data/train-00000-of-00001.jsonl", "old/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"],
            &[0],
            &[2],
        ),
        (&["train/test_a.jsonl", "x/my_test/a.jsonl", "train.jsonl"], &[0], &[1]),
        (&["corpus-train-00000-of-00001.jsonl", "corpus-test-00000-of-00001.jsonl", "latest.jsonl"], &[0], &[1]),
        (&["data/corpus-train-00000-of-00001.jsonl", "data/corpus-test-00000-of-00001.jsonl"], &[0], &[1]),
        (&["web_dev_train.jsonl", "web_dev_test.jsonl"], &[0], &[1]),
        (&["a.jsonl", "state.jsonl", "eval/a.jsonl", "dev.jsonl"], &[0, 1], &[2]),
    ];
    for (names, train, test) in cases {
        let hub = Hub::of_names(names);
        assert_eq!([hub.numbers("train"), hub.numbers("test")], [train, test], "{names:?}");
    }
}

#[test]
fn every_shard_is_read_or_the_data_set_is_refused() {
    let names = [0, 1, 2, 3, 4].map(|number| format!("data/train-0000{number}-of-00005.jsonl"));
    let names = names.each_ref().map(String::as_str);
    assert_eq!(Hub::of_names(&names).numbers("train"), [0, 1, 2, 3, 4]);
    assert!(Hub::of_names(&names[1..]).data(&[]).refusal().contains("only 4 of the 5 shards `data/train-*`"));

    let hub = Hub::of_names(&["a.jsonl"]);
    let card = "---\nconfigs:\n- config_name: default\n  data_files: [a.jsonl, b.jsonl]\n---\n";
    hub.server().files().insert("README.md".into(), card.into());
    assert!(hub.data(&[]).refusal().contains("lists `b.jsonl` among its data files"));
}

#[test]
fn the_hub_s_conversion_keeps_configurations_and_splits_apart() {
    let names = [
        "en/train/0000.parquet",
        "en/train_sft/0000.parquet",
        "fr/train-part0/0000.parquet",
        "fr/train-part1/0000.parquet",
        "large/partial-train/0000.parquet",
    ];
    // A plan names the commit alone.
    for revision in ["refs/convert/parquet", &commit(0)] {
        let source = format!("data.source: \"owner/set@{revision}\"");
        // The files that are fetched show the choice, and are then refused as they are not Parquet.
        let attempt = |settings: &[&str]| {
            let hub = Hub::of_names(&names);
            let error =
                hub.ftc(&["data", &hub.folder.write_spec("job", &[&[&*source], settings].concat())], &[]).refusal();
            (error, Vec::from_iter((0..names.len()).filter(|file| hub.server().count(&["GET", names[*file]]) > 0)))
        };
        assert!(attempt(&[]).0.contains("one of en, fr, large"));
        assert_eq!(attempt(&[r#"data.config: "en""#]).1, [0]);
        assert_eq!(attempt(&[r#"data.config: "fr""#]).1, [2, 3]);
        let (error, fetched) = attempt(&[r#"data.config: "large""#]);
        assert!(error.contains("set the split to `partial-train`") && fetched.is_empty(), "{error}");
        assert_eq!(attempt(&[r#"data.config: "large""#, r#"data.split: "partial-train""#]).1, [4]);
    }
}

#[test]
fn what_one_run_has_fetched_serves_an_offline_run_and_its_merge() {
    let hub = Hub::start();
    for entry in fs::read_dir(hub.folder.path("model")).unwrap().flatten() {
        hub.server().files().insert(entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap());
    }
    let spec = hub.folder.write_spec("job", &[&JOB[..], &[r#"model.source: "owner/name""#]].concat());
    hub.ftc(&["eval", &spec, "--base"], &[("HF_TOKEN", TOKEN)]).succeeded();
    hub.server().requests.clear();
    for command in [&["compile", &spec][..], &["run", "job.plan"], &["merge", "job.plan", "-o", "merged"]] {
        hub.ftc(command, &[("HF_HUB_OFFLINE", "1")]).succeeded();
    }
    assert_eq!(hub.server().requests, [""; 0]);
}

#[test]
fn only_the_files_that_a_source_names_or_its_slice_reaches_are_fetched() {
    let hub = Hub::of_names(&[
        "data/train-00000-of-00003.jsonl",
        "data/train-00001-of-00003.jsonl",
        "data/train-00002-of-00003.jsonl",
    ]);
    let fetched =
        || Vec::from_iter((0..3).map(|n| hub.server().requests.iter().any(|it| it.contains(&format!("0{n}-of")))));
    let last = hub.data(&[r#"data.source: (path: "owner/set", files: ["data/*2-of*"])"#]).succeeded().stdout;
    assert!(last.starts_with("{\"input_ids\": [2, 1]") && fetched() == [false, false, true], "{last}");
    assert_eq!((hub.numbers("train[:1]"), fetched()), (vec![0], vec![true, false, true]));
    assert_eq!(hub.numbers("train[1:5]"), [1, 2]);
}
