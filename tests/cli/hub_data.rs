//! Data sets from a stand-in for the hub on the loopback interface, and the variables that Python has for it.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, json};

use crate::support::{Folder, Output};

const TOKEN: &str = "hf_notARealToken";
const CARD: &str = "---\nconfigs:\n- config_name: default\n  data_files:\n  - split: train_sft\n    path: data/a*\n  \
                    - split: test_sft\n    path: data/b*\n- config_name: other\n  data_files: other.csv\n---\n";
const JOB: [&str; 3] = [r#"data.source: "owner/set""#, r#"data.split: "train_sft""#, r#"data.eval_split: "test_sft""#];

/// The gated data set `owner/set`.
struct Server {
    /// The files of each commit, the last of which is `main`.
    commits: Vec<BTreeMap<&'static str, String>>,
    requests: Vec<String>,
    /// Spaces after each listing.
    padding: usize,
}

fn commit(number: usize) -> String {
    format!("{number:040}")
}

impl Server {
    fn answer(&mut self, mut stream: TcpStream) {
        let lines: Vec<_> =
            BufReader::new(&stream).lines().map_while(|it| it.ok().filter(|it| !it.is_empty())).collect();
        let path = lines[0].split(' ').nth(1).unwrap();
        self.requests.push(path.to_owned());
        let number = |revision: &str| revision.parse().unwrap_or(self.commits.len() - 1);
        let (status, headers, body) = if !path.contains("/datasets/owner/set/") {
            (404, "x-error-code: RepoNotFound".to_owned(), String::new())
        } else if let Some(revision) = path.strip_prefix("/api/datasets/owner/set/revision/") {
            let siblings = Vec::from_iter(self.commits[number(revision)].keys().map(|name| json!({"rfilename": name})));
            let listing = json!({"id": "owner/set", "sha": commit(number(revision)), "siblings": siblings});
            (200, "content-type: application/json".to_owned(), listing.to_string() + &" ".repeat(self.padding))
        } else if !lines.contains(&format!("authorization: Bearer {TOKEN}")) {
            (401, "x-error-code: GatedRepo".to_owned(), String::new())
        } else {
            let (revision, name) = path.strip_prefix("/datasets/owner/set/resolve/").unwrap().split_once('/').unwrap();
            let tag = format!("{revision}-{}", name.replace(['/', '.'], "-"));
            (200, format!("etag: \"{tag}\"\r\nx-repo-commit: {revision}"), self.commits[number(revision)][name].clone())
        };
        let sent = if lines[0].starts_with("HEAD") { "" } else { &body };
        write!(
            stream,
            "HTTP/1.1 {status} -\r\n{headers}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{sent}",
            body.len()
        )
        .unwrap();
    }
}

struct Hub {
    folder: Folder,
    server: Arc<Mutex<Server>>,
    endpoint: String,
}

impl Hub {
    fn start() -> Self {
        let records = |count| "{\"input_ids\": [3, 4, 5]}\n".repeat(count);
        let files = BTreeMap::from([
            ("README.md", CARD.to_owned()),
            ("data/a1.jsonl", records(2)),
            ("data/a2.jsonl", records(1)),
            ("data/b.jsonl", records(1)),
            ("other.csv", "input_ids\n\"[6, 7]\"\n".to_owned()),
        ]);
        let server = Arc::new(Mutex::new(Server { commits: vec![files], requests: Vec::new(), padding: 0 }));
        let (listener, shared) = (TcpListener::bind("127.0.0.1:0").unwrap(), server.clone());
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || listener.incoming().flatten().for_each(|it| shared.lock().unwrap().answer(it)));
        Self { folder: Folder::with_job(1), server, endpoint }
    }

    fn server(&self) -> MutexGuard<'_, Server> {
        self.server.lock().unwrap()
    }

    fn ftc(&self, arguments: &[&str], variables: &[(&str, &str)]) -> Output {
        let mut command = self.folder.ftc_command(arguments);
        command.env_remove("HF_HUB_CACHE").env("HF_HUB_OFFLINE", "0").env("HF_ENDPOINT", &self.endpoint);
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
    hub.server().commits[0].insert("../../../outside.jsonl", String::new());
    assert!(refusal(&JOB, TOKEN).contains("not a name within the data set"));
    // With a cache, that would stand in.
    std::fs::remove_dir_all(hub.folder.path(".hf")).unwrap();
    hub.server().padding = 64 << 20;
    assert!(refusal(&JOB, TOKEN).contains("over the limit of 64.00 MiB"));
}
