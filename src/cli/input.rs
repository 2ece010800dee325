//! The plan or spec that a command is given, with what `--set` changes in it.

use std::io::Read;
use std::path::{Path, PathBuf};

use crate::internal::Observer;
use crate::{CompileOptions, Error, Plan, Setting, Spec};
use clap::Args;

use super::Result;

#[derive(Args, Clone)]
pub struct Input {
    /// A spec, `-` to read one from standard input, or where the command runs a job also its plan
    #[arg(value_name = "JOB")]
    pub file: PathBuf,
    /// Change a field of the spec, as in train.optimizer.lr=0.01
    #[arg(long = "set", value_name = "FIELD=VALUE", value_parser = assignment)]
    pub settings: Vec<(String, String)>,
}

pub enum Job {
    Plan(Box<Plan>),
    Spec(Box<Spec>),
}

fn assignment(text: &str) -> std::result::Result<(String, String), &'static str> {
    let (field, value) = text.split_once('=').ok_or("write it as FIELD=VALUE")?;
    Ok((field.trim().to_owned(), value.to_owned()))
}

fn first_bytes(file: &Path) -> Vec<u8> {
    let mut start = Vec::new();
    // What is read of a pipe is gone.
    if file.is_file() {
        _ = std::fs::File::open(file).and_then(|file| file.take(80).read_to_end(&mut start));
    }
    start
}

pub fn is_earlier_plan(file: &Path) -> bool {
    let start = first_bytes(file);
    (1..ftc_ir::plan::FORMAT_VERSION).any(|version| start.starts_with(format!("ftc-plan {version} ").as_bytes()))
}

/// Whether `file` is meant as a plan rather than a spec.
pub fn is_plan(file: &Path) -> bool {
    let start = first_bytes(file);
    // Where the first word is damaged, the checksum and the JSON after it still tell a plan from any spec.
    let has_checksum =
        start.windows(66).any(|text| text.ends_with(b"\n{") && text[..64].iter().all(u8::is_ascii_hexdigit));
    let begins_as_one = !start.is_empty() && ftc_ir::Plan::recognizes(&start);
    file.extension().is_some_and(|extension| extension == "plan") || begins_as_one || has_checksum
}

/// A slip of the name must not cost a spec or the data.
pub fn check_plan_file(file: &Path) -> Result {
    if file.exists() && !is_plan(file) {
        let cause = format!("{} exists and is not a plan", file.display());
        return Err(Error::new(cause, "give the name of a new file, or of a plan to replace"));
    }
    Ok(())
}

impl Input {
    /// Call it once, as the file may be a pipe.
    pub fn read(&self) -> Result<Job> {
        match is_plan(&self.file) {
            true if self.settings.is_empty() => Ok(Job::Plan(Box::new(Plan::load(&self.file)?))),
            _ => Ok(Job::Spec(Box::new(self.spec("`--set`")?))),
        }
    }

    /// For a `user`, such as a command, that a plan is of no use to.
    pub fn spec(&self, user: &str) -> Result<Spec> {
        if is_plan(&self.file) {
            let remedy = format!("give {user} the spec, a `.ron` file");
            return Err(Error::new("this is a plan, not a spec", remedy).at(self.file.display()));
        }
        let mut spec = Spec::load(if self.file == Path::new("-") { "/dev/stdin".as_ref() } else { &*self.file })?;
        for (field, value) in &self.settings {
            // A shell takes the quotes off a text.
            if let Err(error) = spec.set(field, Setting::ron(value)).map(drop) {
                spec.set(field, value).map_err(|_| error)?;
            }
        }
        if spec.counts_steps() && self.settings.iter().any(|(field, _)| field == "train.epochs") {
            let remedy = "set `train.steps` instead, or add `--set train.steps=None`";
            return Err(Error::new("`--set train.epochs` has no effect, as the spec has `train.steps`", remedy));
        }
        Ok(spec)
    }

    /// Loads the plan, or compiles the spec.
    pub fn open(&self, threads: Option<usize>, observer: Observer) -> Result<Plan> {
        self.read()?.into_plan(threads, observer)
    }

    /// The arguments as a shell takes them.
    pub fn words(&self) -> String {
        let quoted = |word: String| match word.chars().all(|c| c.is_alphanumeric() || "-_./=".contains(c)) {
            true => word,
            false => format!("'{}'", word.replace('\'', r"'\''")),
        };
        let settings = self.settings.iter().map(|(field, value)| quoted(format!("{field}={value}")));
        settings.fold(quoted(self.file.display().to_string()), |words, setting| format!("{words} --set {setting}"))
    }
}

impl Job {
    pub fn into_plan(self, threads: Option<usize>, observer: Observer) -> Result<Plan> {
        let options = CompileOptions { threads, ..CompileOptions::default() };
        match self {
            Self::Plan(plan) => Ok(*plan),
            Self::Spec(spec) => spec.compile(&options, observer),
        }
    }
}
