//! A folder with a tiny job in it, and the means to run `ftc` there.

pub mod jobs;
pub mod model;
pub mod pytorch;
mod results;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

pub use jobs::FOUNDING_JOBS;
pub use model::{Random, VOCABULARY, ranked_records};
pub use results::{Masters, Run, Tensors, masters, read_tensors, write_tensors};

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub fn copy_tree(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => copy_tree(&entry.path(), &to.join(entry.file_name())),
            false => drop(fs::copy(entry.path(), to.join(entry.file_name())).unwrap()),
        }
    }
}

/// Compares `text` with the file of this name under `snapshots/`.
pub fn snapshot(name: &str, text: &str) {
    let mut settings = insta::Settings::clone_current();
    settings.set_snapshot_path(repository().join("snapshots"));
    settings.set_prepend_module_to_snapshot(false);
    settings.set_omit_expression(true);
    settings.bind(|| insta::assert_snapshot!(name, text));
}

/// What a command did.
pub struct Output {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Fails on a signal or a panic, which are always bugs.
    pub fn of(output: std::process::Output) -> Self {
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!stderr.contains("panicked"), "{stderr}");
        Self { status: output.status.code().unwrap_or_else(|| panic!("{}: {stderr}", output.status)), stdout, stderr }
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.status, 0, "{}", self.stderr);
        self
    }

    /// The error of a command that exited 1, which must have a remedy.
    #[track_caller]
    pub fn refusal(self) -> String {
        assert_eq!(self.status, 1, "{}", self.stderr);
        let error = &self.stderr[self.stderr.find("error: ").unwrap_or_else(|| panic!("{}", self.stderr))..];
        assert!(error.contains("help: "), "{error}");
        error.to_owned()
    }
}

/// A temporary folder that commands run in.
pub struct Folder(TempDir);

impl Folder {
    pub fn empty() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Holds a tiny Llama in `model/`, and `records` ragged records in `records.jsonl`.
    pub fn with_job(records: usize) -> Self {
        let folder = Self::empty();
        model::write(&folder, &json!({}));
        folder.write_records(&model::records(records));
        folder
    }

    /// Replaces the model by one with these changes to its config.
    pub fn write_model(&self, changes: &Value) {
        model::write(self, changes);
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read_json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }

    /// The names in a folder, sorted.
    pub fn list(&self, name: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(name)).unwrap();
        let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
        names.sort();
        names
    }

    pub fn write_records(&self, records: &[Value]) {
        self.write("records.jsonl", records.iter().map(|record| format!("{record}\n")).collect::<String>());
    }

    /// Keeps the first two thirds of a file.
    pub fn cut_short(&self, name: &str) {
        let bytes = fs::read(self.path(name)).unwrap();
        self.write(name, &bytes[..bytes.len() * 2 / 3]);
    }

    /// Writes `NAME.ron`, whose output goes to `NAME/`. `settings` are like `train.clip: 0.5`; later ones win.
    pub fn write_spec(&self, name: &str, settings: &[&str]) -> String {
        const DEFAULTS: [&str; 9] = [
            r#"model.source: "model""#,
            r#"data.source: "records.jsonl""#,
            "data.shuffle: false",
            "adapter: Lora(rank: 4)",
            "precision: F32",
            "train.optimizer: Sgd(lr: 0.05)",
            "train.schedule: Constant",
            "target.device: Cpu",
            r#"target.memory: "1GiB""#,
        ];
        let output = format!(r#"output.dir: "{name}""#);
        let all = DEFAULTS.into_iter().chain([output.as_str()]).chain(settings.iter().copied());
        let mut tables = BTreeMap::<&str, BTreeMap<&str, &str>>::new();
        for (path, value) in all.map(|setting| setting.split_once(": ").unwrap()) {
            let (table, field) = path.split_once('.').unwrap_or((path, ""));
            tables.entry(table).or_default().insert(field, value);
        }
        let line = |(table, fields): (&str, BTreeMap<&str, &str>)| match fields.get("") {
            Some(value) => format!("    {table}: {value},\n"),
            None => format!(
                "    {table}: ({}),\n",
                Vec::from_iter(fields.iter().map(|(key, value)| format!("{key}: {value}"))).join(", ")
            ),
        };
        let file = format!("{name}.ron");
        self.write(&file, format!("Spec(\n{})\n", tables.into_iter().map(line).collect::<String>()));
        file
    }

    /// A command that runs here, cut off from the user's caches and from the hub.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.0.path()).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.env("FTC_CACHE", self.path(".cache")).env("HF_HUB_CACHE", self.path(".hub")).env("HF_HUB_OFFLINE", "1");
        command.env("HF_HOME", self.path(".hf")).env_remove("HF_TOKEN").env_remove("CLICOLOR_FORCE");
        command
    }

    pub fn ftc_command(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_ftc"));
        command.args(arguments);
        command
    }

    pub fn ftc(&self, arguments: &[&str]) -> Output {
        Output::of(self.ftc_command(arguments).output().unwrap())
    }

    /// The one JSON value that a command prints.
    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        self.ftc(arguments).succeeded().stdout.parse().unwrap()
    }

    /// Trains with `settings` into `NAME/`.
    #[track_caller]
    pub fn train(&self, name: &str, settings: &[&str]) -> Run {
        self.train_with(name, settings, &[])
    }

    #[track_caller]
    pub fn train_with(&self, name: &str, settings: &[&str], flags: &[&str]) -> Run {
        self.ftc(&[&["run", &self.write_spec(name, settings)], flags].concat()).succeeded();
        Run::read(&self.path(name))
    }

    /// The error with which `ftc run` refuses `settings`, before any step.
    #[track_caller]
    pub fn refuse(&self, settings: &[&str]) -> String {
        let error = self.ftc(&["run", &self.write_spec("job", settings)]).refusal();
        assert!(!self.path("job/metrics.jsonl").exists(), "training began before: {error}");
        error
    }

    /// The totals that `--profile` left in `NAME/`, having checked that its trace is of one step, in order.
    pub fn profile(&self, name: &str) -> Value {
        let [totals, trace] = ["profile", "trace"].map(|file| self.read_json(&format!("{name}/{file}.json")));
        let (ops, events) = (totals["ops"].as_object().unwrap(), trace["traceEvents"].as_array().unwrap());
        // How much of an update is still to make at each point follows the step's tokens.
        let is_fixed = |name: &str| name != "updates that were deferred";
        let launches: u64 =
            ops.iter().filter(|(name, _)| is_fixed(name)).map(|(_, op)| op["launches"].as_u64().unwrap()).sum();
        let traced = events.iter().filter(|event| is_fixed(event["name"].as_str().unwrap())).count();
        assert_eq!(traced as u64 * totals["steps"].as_u64().unwrap(), launches);
        assert!(events.is_sorted_by_key(|event| event["ts"].as_f64().unwrap()));
        totals
    }

    /// What `ftc compile --json` says of `settings`.
    pub fn summary(&self, settings: &[&str], flags: &[&str]) -> Value {
        self.json(&[&["compile", &self.write_spec("job", settings), "--json"], flags].concat())
    }
}
