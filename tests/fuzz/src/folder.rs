//! The temporary folder that a target's files lie in.

use std::fs;
use std::path::{Path, PathBuf};

use ftc::{CompileOptions, RunOptions, Spec};
use ftc_ir::Result;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::Seed;

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// The names in a folder, sorted so that a case is the same on every machine.
pub fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

pub fn copy(from: &Path, to: &Path) {
    if from.is_dir() {
        names(from).iter().for_each(|name| copy(&from.join(name), &to.join(name)));
    } else {
        fs::create_dir_all(to.parent().unwrap()).and_then(|()| fs::copy(from, to)).unwrap();
    }
}

pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn root(&self) -> PathBuf {
        self.0.path().to_owned()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, content)).unwrap();
    }

    /// Copies a file or a folder of the repository.
    pub fn copy(&self, from: &str, name: &str) {
        copy(&repository(from), &self.path(name));
    }

    /// Copies a fixture's model into a folder of the fixture's name, with a tokenizer of the words `w0` to `w15`.
    pub fn add_model(&self, fixture: &str) {
        self.copy(&format!("tests/fixtures/{fixture}/model"), fixture);
        let words = Value::from_iter((0..16).map(|id| (format!("w{id}"), id)));
        let model = json!({"type": "WordLevel", "vocab": words, "unk_token": "w0"});
        let tokenizer = json!({"added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model});
        self.write(&format!("{fixture}/tokenizer.json"), tokenizer.to_string());
        self.write(&format!("{fixture}/tokenizer_config.json"), r#"{"eos_token": "w2"}"#);
    }

    pub fn spec(&self, text: &str) -> Spec {
        Spec::parse(text, self.root()).unwrap()
    }

    /// They name all that a plan would otherwise take from this machine, but for its memory.
    pub fn compile_options(&self, no_data: bool) -> CompileOptions {
        let mut options = CompileOptions::default();
        (options.no_data, options.threads, options.cache_dir) = (no_data, Some(2), Some(self.path("cache")));
        options
    }

    pub fn compile(&self, spec: &str) -> ftc_ir::Plan {
        let plan = self.spec(spec).compile(&self.compile_options(false), |_| ()).unwrap();
        ftc_ir::Plan::from_bytes(&plan.to_bytes()).unwrap()
    }

    pub fn run_options(&self, stop_after: usize) -> RunOptions {
        let mut options = RunOptions::default();
        (options.stop_after, options.threads, options.cache_dir) =
            (Some(stop_after), Some(1), Some(self.path("cache")));
        options
    }

    /// The file `name` as a seed of some kind. It holds a case's bytes for as long as `read` runs.
    pub fn seed(&self, kind: &str, name: &str, read: impl Fn() -> Result<()> + 'static) -> Seed {
        let path = self.path(name);
        let original = fs::read(&path).unwrap();
        Seed::new(format!("{kind} {name}"), original.clone(), move |content| {
            let _restored = Restore(&path, &original);
            fs::write(&path, content).unwrap();
            read()
        })
    }
}

struct Restore<'a>(&'a Path, &'a [u8]);

impl Drop for Restore<'_> {
    fn drop(&mut self) {
        fs::write(self.0, self.1).unwrap();
    }
}
