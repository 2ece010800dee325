//! The kinds of file that hold records. Each is streamed as rows, which any thread can then parse.

mod arrow;
mod delimited;
mod growth;
mod header;
mod json;
mod memory;
mod outline;
mod parquet;
mod scanner;
mod table;
mod text;
mod workbook;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::PathBuf;
use std::rc::Rc;

use encoding_rs::{Encoding, UTF_8};
use ftc_ir::job::DataRecipe;
use ftc_ir::{Diagnostic, Result, units};
use scanner::Scanner;
use serde_json::Value;

use super::keys::{self, Columns};

const MOST_RECORD_BYTES: usize = 16 << 20;
/// What a number or a null counts for in a record that is not text.
const SCALAR_BYTES: usize = 4;
/// Also the most that serde_json takes.
const MOST_DEPTH: usize = 127;
const BUFFER_BYTES: usize = 1 << 16;
/// Of the window that a Zstandard stream may need, as a power of two. It is that of `zstd --long`.
const ZSTD_WINDOW_LOG: u32 = 27;
/// The library gives only the text.
const ZSTD_WINDOW_ERROR: &str = "Frame requires too much memory for decoding";
const KNOWN_ENDINGS: &str =
    "ftc reads .json, .jsonl, .csv, .tsv, .txt, .xlsx, .parquet and .arrow, and texts also as .gz or .zst";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    Text,
    Excel,
    Tsv,
    Csv,
    Json,
    JsonLines,
    Arrow,
    Parquet,
}

impl Format {
    /// What a file's name says that it holds, and the name without its endings.
    pub fn of_name(name: &str) -> Option<(Self, &str)> {
        let (stem, ending) = name.rsplit_once('.')?;
        let format = match ending.to_ascii_lowercase().as_str() {
            "gz" | "zst" => return Self::of_name(stem),
            "txt" | "text" => Self::Text,
            // Excel keeps such a file beside a workbook that is open.
            "xlsx" | "xlsm" if stem.rsplit('/').next()?.starts_with("~$") => return None,
            "xlsx" | "xlsm" => Self::Excel,
            "tsv" | "tab" => Self::Tsv,
            "csv" => Self::Csv,
            "json" => Self::Json,
            "jsonl" | "ndjson" => Self::JsonLines,
            "arrow" | "feather" => Self::Arrow,
            "parquet" | "pq" => Self::Parquet,
            _ => return None,
        };
        Some((format, stem))
    }
}

#[derive(Clone)]
pub struct Source {
    /// As messages call it.
    pub name: String,
    pub path: PathBuf,
    pub bytes: u64,
}

/// Where a record lies: its first line, or in a file that has no lines its row.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    source: &'a str,
    line: usize,
    /// Its number in a JSON array, which may be all on one line.
    entry: Option<usize>,
}

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.source, self.line)?;
        self.entry.map_or(Ok(()), |entry| write!(f, " (record {entry})"))
    }
}

enum Content {
    Json(Vec<u8>),
    Parsed(Value),
}

pub struct Row<'a> {
    pub place: Place<'a>,
    content: Content,
    pub bytes: usize,
    /// The file's bytes that are behind the reader.
    pub read: u64,
    /// The memory that the reader holds besides its rows.
    pub buffered: usize,
}

/// Where a reader leaves [`Row::read`] and [`Row::buffered`].
#[derive(Default)]
struct Gauge {
    read: Cell<u64>,
    buffered: Cell<usize>,
}

/// A file, and the settings by which it is read.
#[derive(Clone, Copy)]
struct Reading<'a> {
    source: &'a Source,
    columns: &'a Columns,
    /// The keys that `data.format` reads.
    variables: &'a BTreeSet<String>,
    /// `None` for UTF-8.
    encoding: Option<&'static Encoding>,
}

impl<'a> Reading<'a> {
    fn new(source: &'a Source, recipe: &'a DataRecipe, variables: &'a BTreeSet<String>) -> Result<Self> {
        let known = |label: &str| {
            Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
                let remedy =
                    "use a name that browsers know, such as \"windows-1252\", \"shift_jis\", \"gbk\" or \"euc-kr\"";
                Diagnostic::new(format!("ftc knows no encoding `{label}`"), remedy).in_field("data.encoding")
            })
        };
        let encoding = recipe.encoding.as_deref().map(known).transpose()?.filter(|encoding| *encoding != UTF_8);
        Ok(Self { source, columns: &recipe.columns, variables, encoding })
    }

    /// The text, for a look ahead that does not count as progress.
    fn trial(self) -> Result<Scanner<'a>> {
        Scanner::open(self, &Rc::default())
    }

    /// Whether a column's values are needed.
    fn needs(self, column: &str) -> bool {
        self.reads(&keys::standard(column, self.columns))
    }

    fn reads(self, key: &str) -> bool {
        keys::is_read(key) || self.variables.contains(key)
    }
}

/// A reader of one format.
trait Records<'a> {
    fn next(&mut self) -> Result<Option<(Place<'a>, Content)>>;
}

impl Source {
    pub fn new(name: String, path: PathBuf) -> Result<Self> {
        let found = path.metadata().map_err(|error| Diagnostic::io("read", &path, &error))?;
        // The data is read more than once, which a pipe does not allow.
        if !found.is_file() {
            let cause = format!("`{name}` is not a regular file");
            return Err(Diagnostic::new(cause, "save the records to a file, and name that"));
        }
        Ok(Self { name, path, bytes: found.len() })
    }

    /// The rows in order. Nothing follows an error. `variables` are keys to read beside those of a record.
    pub fn rows<'a>(
        &'a self,
        recipe: &'a DataRecipe,
        variables: &'a BTreeSet<String>,
    ) -> Result<impl Iterator<Item = Result<Row<'a>>> + use<'a>> {
        let gauge = Rc::new(Gauge::default());
        let mut reader = Some(self.reader(Reading::new(self, recipe, variables)?, recipe, &gauge)?);
        Ok(std::iter::from_fn(move || {
            let mut records = reader.take()?;
            let row = records.next().transpose()?.and_then(|(place, content)| {
                let bytes = match &content {
                    Content::Json(json) => json.len(),
                    Content::Parsed(value) => weight(value),
                };
                if bytes > MOST_RECORD_BYTES {
                    return Err(too_large().at(place));
                }
                Ok(Row { place, content, bytes, read: gauge.read.get(), buffered: gauge.buffered.get() })
            });
            reader = row.is_ok().then_some(records);
            Some(row)
        }))
    }

    /// Binary formats are told by their first bytes, and texts by their name.
    fn reader<'a>(
        &'a self,
        reading: Reading<'a>,
        recipe: &DataRecipe,
        gauge: &Rc<Gauge>,
    ) -> Result<Box<dyn Records<'a> + 'a>> {
        let mut start = Vec::new();
        self.open(&Rc::default())?.take(64).read_to_end(&mut start).map_err(|error| self.unreadable(&error))?;
        let refuse = |kind: &str, remedy: &str| Err(Diagnostic::new(format!("`{}` is {kind}", self.name), remedy));
        let is_binary = start.contains(&0) || start.contains(&0x15);
        match (start.as_slice(), Format::of_name(&self.name).map(|(format, _)| format)) {
            ([b'P', b'A', b'R', b'1', ..] | [b'A', b'R', b'R', b'O', b'W', b'1', ..], _)
                if is_binary && !self.starts_with(&start) =>
            {
                refuse("a compressed Parquet or Arrow file, which cannot be read in order", "decompress it first")
            }
            ([b'P', b'A', b'R', b'1', ..], _) if is_binary => self.guarded(|| parquet::open(reading, gauge)),
            ([b'A', b'R', b'R', b'O', b'W', b'1', 0, 0, ..], _) => self.guarded(|| arrow::open_file(reading, gauge)),
            ([0xff, 0xff, 0xff, 0xff, ..], _) => self.guarded(|| arrow::open_stream(reading, gauge)),
            ([b'P', b'K', 3, 4, ..], Some(Format::Excel)) => self.guarded(|| workbook::open(reading, gauge)),
            ([b'P', b'K', 3, 4, ..], _) => {
                refuse("a zip archive or a spreadsheet", "unpack the archive, or save the sheet as .xlsx or CSV UTF-8")
            }
            ([0xd0, 0xcf, 0x11, 0xe0, ..], _) => {
                refuse("a workbook in Excel's older format, or with a password", "save it as .xlsx, with no password")
            }
            (start, _) if start.starts_with(b"version https://git-lfs") => {
                refuse("a Git LFS pointer, not the data", "run `git lfs pull` in its repository")
            }
            (_, Some(format @ (Format::Parquet | Format::Arrow | Format::Excel))) => {
                refuse(&format!("not the {format:?} file that its name says"), "copy it again, or correct its ending")
            }
            (_, Some(Format::Csv)) => table::open(reading, b',', gauge),
            (_, Some(Format::Tsv)) => table::open(reading, b'\t', gauge),
            (_, Some(Format::Text)) => text::open(reading, recipe.text_files, gauge),
            (_, None) if !matches!(reading.trial()?.skip_space()?, Some(b'{' | b'[') | None) => {
                refuse("of a kind that its name does not tell", KNOWN_ENDINGS)
            }
            (_, format) => json::open(reading, format == Some(Format::Json), gauge),
        }
    }

    fn file(&self) -> Result<File> {
        File::open(&self.path).map_err(|error| Diagnostic::io("read", &self.path, &error))
    }

    fn starts_with(&self, content: &[u8]) -> bool {
        let mut start = vec![0; content.len()];
        File::open(&self.path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == content
    }

    /// The file's content, decompressed.
    fn open(&self, gauge: &Rc<Gauge>) -> Result<Box<dyn Read>> {
        let mut file = BufReader::with_capacity(BUFFER_BYTES, Metered(self.file()?, gauge.clone()));
        Ok(match file.fill_buf().map_err(|error| self.unreadable(&error))? {
            [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
            // `pzstd` starts with a frame that is to be skipped.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                let mut decoder = zstd::Decoder::with_buffer(file).map_err(|error| self.unreadable(&error))?;
                decoder.window_log_max(ZSTD_WINDOW_LOG).map_err(|error| self.unreadable(&error))?;
                gauge.buffered.set(1 << ZSTD_WINDOW_LOG);
                Box::new(decoder)
            }
            _ => Box::new(file),
        })
    }

    /// For all that calls the Parquet, Arrow and Excel libraries.
    fn guarded<T>(&self, read: impl FnOnce() -> Result<T>) -> Result<T> {
        crate::panics::contained(read).unwrap_or_else(|| Err(self.damaged("its parts do not fit together")))
    }

    fn unreadable(&self, error: &io::Error) -> Diagnostic {
        if error.raw_os_error().is_some() {
            Diagnostic::io("read", &self.path, error)
        } else if error.to_string() == ZSTD_WINDOW_ERROR {
            let most = units::bytes(1 << ZSTD_WINDOW_LOG);
            let cause = format!("`{}` was compressed with a window over the limit of {most}", self.name);
            Diagnostic::new(cause, "decompress it with `zstd -d --long=31`")
        } else {
            self.damaged(error)
        }
    }

    fn damaged(&self, fault: impl fmt::Display) -> Diagnostic {
        let cause = format!("`{}` cannot be decoded: {fault}", self.name);
        Diagnostic::new(cause, "the file may be damaged or cut short; copy, download or write it again")
    }

    fn place(&self, line: usize) -> Place<'_> {
        Place { source: &self.name, line, entry: None }
    }
}

impl Row<'_> {
    /// The row of a file that is read after so many bytes of others.
    pub fn after(self, bytes: u64) -> Self {
        Self { read: self.read + bytes, ..self }
    }

    pub fn parse(&self) -> Result<Value> {
        match &self.content {
            Content::Json(json) => json::parse(json, self.place),
            Content::Parsed(value) => Ok(value.clone()),
        }
    }
}

struct Metered(File, Rc<Gauge>);

impl Read for Metered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| self.1.read.update(|read| read + count as u64))
    }
}

/// About the bytes that a value has as JSON.
fn weight(value: &Value) -> usize {
    match value {
        Value::String(text) => 2 + text.len(),
        Value::Array(items) => 2 + items.iter().map(weight).sum::<usize>(),
        Value::Object(entries) => 2 + entries.iter().map(|(key, value)| key.len() + weight(value)).sum::<usize>(),
        Value::Null | Value::Bool(_) | Value::Number(_) => SCALAR_BYTES,
    }
}

/// An object of the values that are not null. A columnar file gives every object all the keys that any has.
fn without_nulls(entries: impl Iterator<Item = Result<(String, Value)>>) -> Result<Value> {
    entries.filter(|entry| !matches!(entry, Ok((_, Value::Null)))).collect::<Result<_>>().map(Value::Object)
}

/// A map's key, which may be of any type.
fn as_key(key: Value) -> String {
    key.as_str().map_or_else(|| key.to_string(), str::to_owned)
}

fn utf8(bytes: &[u8]) -> Result<&str> {
    let remedy = "save the file as UTF-8, or name its encoding in `data.encoding`; \
                  Excel in Western languages writes \"windows-1252\"";
    let refuse = |cause| Diagnostic::new(cause, remedy);
    if bytes.contains(&0) {
        return Err(refuse("the line has zero bytes, as binary data or UTF-16 without a byte-order mark does"));
    }
    let text = str::from_utf8(bytes).map_err(|_| refuse("the line is not UTF-8 text"))?;
    // Files joined end to end keep their byte-order marks.
    Ok(text.trim_start_matches('\u{feff}'))
}

/// Refuses the line that opens a block of code in Markdown, which is easily copied with the data.
fn refuse_fence(line: &[u8]) -> Result<()> {
    let error = || Diagnostic::new("the line is a Markdown fence", "remove the lines that start with ```");
    if line.trim_ascii_start().starts_with(b"```") { Err(error()) } else { Ok(()) }
}

fn too_large() -> Diagnostic {
    Diagnostic::new(
        format!("the record is larger than {}, the most that ftc reads", units::bytes(MOST_RECORD_BYTES)),
        "split it into several; or, if it should be short, close the quote or bracket that it opens",
    )
}

fn too_deep() -> Diagnostic {
    Diagnostic::new(format!("the record is nested more than {MOST_DEPTH} levels deep"), "flatten it, or remove it")
}

/// Stands for a value that JSON has no type for, such as a picture or a date, and for one that was skipped.
/// It is an error only where it is read.
fn opaque() -> Value {
    Value::Object(crate::files::Object::new())
}
