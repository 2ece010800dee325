//! The kinds of file that hold records. Each yields rows, which any thread can then parse.

use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use crate::files;

/// File endings that ftc does not read, with what they stand for.
const OTHER_CONTAINERS: [(&str, &str); 8] = [
    ("csv", "a CSV file"),
    ("tsv", "a TSV file"),
    ("txt", "a plain text file"),
    ("parquet", "a Parquet file"),
    ("arrow", "an Arrow file"),
    ("gz", "a gzip file"),
    ("zst", "a Zstandard file"),
    ("zip", "a zip archive"),
];
const USE_JSON_LINES: &str = "ftc reads JSON Lines: write each record as one JSON object on a line of its own";

pub struct Source {
    /// As the spec gives it.
    pub name: String,
    pub path: PathBuf,
    pub bytes: u64,
}

/// Where a record lies.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    source: &'a str,
    line: usize,
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.source, self.line)
    }
}

pub struct Row<'a> {
    pub place: Place<'a>,
    json: Vec<u8>,
}

pub fn find_all(root: &Path, names: &[String], field: &str) -> Result<Vec<Source>> {
    if names.is_empty() {
        return Err(Diagnostic::new("the list of data files is empty", "name a JSON Lines file").in_field(field));
    }
    names.iter().map(|name| Source::find(root, name).map_err(|error| error.in_field(field))).collect()
}

impl Source {
    fn find(root: &Path, name: &str) -> Result<Self> {
        let path = root.join(name);
        let refuse = |kind: &str, remedy: &str| Err(Diagnostic::new(format!("`{name}` is {kind}"), remedy));
        let list_files = "name each JSON Lines file, as in [\"a.jsonl\", \"b.jsonl\"]";
        let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
        match path.metadata() {
            Ok(found) if found.is_dir() => refuse("a folder", list_files),
            // The data is read more than once, which a pipe does not allow.
            Ok(found) if !found.is_file() => refuse("not a regular file", "save the records to a file, and name that"),
            Ok(found) => match OTHER_CONTAINERS.iter().find(|(known, _)| ending == *known) {
                Some((_, kind)) => refuse(kind, USE_JSON_LINES),
                None => Ok(Self { name: name.to_owned(), path, bytes: found.len() }),
            },
            Err(_) if name.contains(['*', '?']) => refuse("a pattern", list_files),
            Err(error) => {
                let mut missing = Diagnostic::io("read", &path, &error);
                if let Some(near) = files::nearest_sibling(&path) {
                    missing.remedy = format!("did you mean `{}`?", Path::new(name).with_file_name(near).display());
                } else if ending.is_empty() && name.matches('/').count() == 1 {
                    missing.remedy += ". If this is a hub data set, save it as a JSON Lines file first";
                }
                Err(missing)
            }
        }
    }

    pub fn rows(&self) -> Result<impl Iterator<Item = Result<Row<'_>>>> {
        let unreadable = |error| Diagnostic::io("read", &self.path, &error);
        let file = File::open(&self.path).map_err(unreadable)?;
        // A byte-order mark selects UTF-16. UTF-8 passes through, so that a bad byte is reported and not replaced.
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
        let lines = BufReader::with_capacity(1 << 16, text).split(b'\n').zip(1..);
        Ok(lines.filter_map(move |(json, line)| match json {
            Ok(json) if json.trim_ascii().is_empty() => None,
            Ok(json) => Some(Ok(Row { place: Place { source: &self.name, line }, json })),
            Err(error) => Some(Err(unreadable(error))),
        }))
    }
}

impl Row<'_> {
    pub fn bytes(&self) -> usize {
        self.json.len()
    }

    pub fn parse(&self) -> Result<Value> {
        let unreadable = |cause: &str| Diagnostic::new(cause, "save the file as UTF-8");
        let text = str::from_utf8(&self.json).map_err(|_| unreadable("the line is not UTF-8 text"))?;
        // Files joined end to end keep their byte-order marks.
        let text = text.trim_start_matches('\u{feff}').trim_end();
        serde_json::from_str(text).map_err(|error| {
            if text.contains('\0') {
                unreadable("the line has zero bytes, as UTF-16 without a byte-order mark does")
            } else if matches!(text.trim(), "[" | "{" | "[{") {
                Diagnostic::new("the file is JSON that runs over several lines", USE_JSON_LINES)
            } else if error.is_eof() {
                Diagnostic::new(
                    "the record is cut short: its line ends in the middle of the JSON",
                    "complete or remove the line; if it is the last, the file may have been copied only in part",
                )
            } else {
                let message = error.to_string();
                let fault = message.split(" at line ").next().unwrap_or_default();
                Diagnostic::new(
                    format!("the line is not valid JSON: {fault} at column {}", error.column()),
                    USE_JSON_LINES,
                )
            }
        })
    }
}
