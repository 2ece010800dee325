//! The configurations that a data set's README.md declares in its YAML header.

use std::path::Path;

use ftc_ir::{Diagnostic, Result};
use glob::{MatchOptions, Pattern};
use serde::Deserialize;

use crate::files;

pub const FILE: &str = "README.md";

#[derive(Default, Deserialize)]
struct Header {
    configs: Option<Vec<Config>>,
}

#[derive(Deserialize)]
pub struct Config {
    #[serde(rename = "config_name")]
    pub name: String,
    #[serde(default)]
    default: bool,
    pub data_dir: Option<String>,
    data_files: Option<OneOrMany<Files>>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Files {
    Train(String),
    Split { split: String, path: OneOrMany<String> },
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany<T> {
    Many(Vec<T>),
    One(T),
}

impl<T> OneOrMany<T> {
    fn all(&self) -> &[T] {
        match self {
            Self::Many(all) => all,
            Self::One(one) => std::slice::from_ref(one),
        }
    }
}

pub fn read(path: &Path) -> Result<Vec<Config>> {
    let text = files::read_text(path)?.replace("\r\n", "\n");
    let header = text.trim_start().strip_prefix("---").and_then(|rest| rest.split_once("\n---"));
    let Some((yaml, _)) = header.filter(|(yaml, _)| yaml.contains("\nconfigs:")) else { return Ok(Vec::new()) };
    // The rest of a header can be megabytes of features, which would pass the parser's limits.
    let section = yaml.lines().skip_while(|line| !line.starts_with("configs:"));
    let is_inside = |(at, line): &(usize, &str)| *at == 0 || !line.starts_with(char::is_alphabetic);
    let section: Vec<_> = section.enumerate().take_while(is_inside).map(|(_, line)| line).collect();
    let header = serde_saphyr::from_str::<Header>(&section.join("\n")).or_else(|_| serde_saphyr::from_str(yaml));
    let header = header.map_err(|error| {
        let fault = error.to_string();
        let cause = format!("the `configs` of {FILE} cannot be read: {}", fault.lines().next().unwrap_or_default());
        Diagnostic::new(cause, "correct them, or name the data files themselves").at(path.display())
    })?;
    Ok(header.configs.unwrap_or_default())
}

/// The one that is `wanted`, or else the default.
pub fn choose<'a>(configs: &'a [Config], wanted: Option<&str>) -> Result<&'a Config> {
    let found = match (wanted, configs) {
        (Some(name), _) => configs.iter().find(|config| config.name == name),
        (None, [only]) => Some(only),
        (None, _) => configs.iter().find(|config| config.default).or(configs.iter().find(|it| it.name == "default")),
    };
    found.ok_or_else(|| {
        let cause = match wanted {
            Some(name) => format!("there is no configuration `{name}`"),
            None => "there are several configurations, and none is the default".to_owned(),
        };
        let names = configs.iter().map(|config| config.name.as_str());
        Diagnostic::new(cause, super::choices("data.config", wanted, names)).in_field("data.config")
    })
}

impl Config {
    /// The folder `name`, whose splits have the files of these folders within it.
    pub fn of_folders<'a>(name: &str, folders: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let files = |(split, folder): (&str, &str)| Files::Split {
            split: split.to_owned(),
            path: OneOrMany::One(format!("{}/*", Pattern::escape(folder))),
        };
        let data_files = Some(OneOrMany::Many(folders.into_iter().map(files).collect()));
        Self { name: name.to_owned(), default: false, data_dir: Some(name.to_owned()), data_files }
    }

    /// Each split's patterns, in order. There are none if the files' names are to tell the splits.
    pub fn patterns(&self) -> Vec<(&str, &str)> {
        let mut patterns = Vec::new();
        for files in self.data_files.iter().flat_map(OneOrMany::all) {
            match files {
                Files::Train(pattern) => patterns.push(("train", pattern.as_str())),
                Files::Split { split, path } => patterns.extend(path.all().iter().map(|it| (&**split, &**it))),
            }
        }
        patterns
    }
}

/// The names that fit a pattern of a card.
pub fn matching<'a>(pattern: &str, names: &[&'a str]) -> Vec<&'a str> {
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    // Cards also write `**` beside other characters, which `glob` refuses.
    let (parsed, options) = match Pattern::new(pattern) {
        Ok(parsed) => (Some(parsed), options),
        Err(_) => (Pattern::new(&pattern.replace("**", "*")).ok(), MatchOptions::new()),
    };
    let fits = |name: &&str| *name == pattern || parsed.as_ref().is_some_and(|it| it.matches_with(name, options));
    names.iter().copied().filter(fits).collect()
}
