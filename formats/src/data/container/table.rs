//! CSV and TSV: finds the delimiter and the header, and makes a record of each row.

use std::rc::Rc;

use ftc_ir::{Diagnostic, Result, units};
use serde_json::Value;

use super::delimited::{self, Dialect};
use super::scanner::Scanner;
use super::{Columns, Content, Gauge, Place, Records, Source, admit_parsing};
use crate::data::{keys, messages, values};
use crate::files::Object;

const DELIMITERS: [u8; 4] = *b",;\t|";
/// Lines that may stand above the header.
const MOST_TITLE_LINES: usize = 20;

struct Table<'a> {
    text: Scanner<'a>,
    dialect: Dialect,
    header: Vec<String>,
    /// The key that each column stands for.
    keys: Vec<String>,
}

/// The header is the first line whose cells, by any delimiter, name a record's keys.
pub fn open<'a>(
    source: &'a Source,
    usual: u8,
    columns: &Columns,
    gauge: &Rc<Gauge>,
) -> Result<Box<dyn Records<'a> + 'a>> {
    let mut best: Option<((bool, usize), usize, Dialect)> = None;
    let mut trial = Scanner::open(source, &Rc::default())?;
    for titles in 0..=MOST_TITLE_LINES {
        let Some((_, line)) = trial.filled_line()? else { break };
        let line = String::from_utf8_lossy(&line);
        for delimiter in std::iter::once(usual).chain(DELIMITERS) {
            let cells: Vec<_> = line.split(char::from(delimiter)).take(keys::MOST_COLUMNS).collect();
            let names: Vec<_> =
                cells.iter().map(|cell| keys::standard(cell.trim().trim_matches('"'), columns)).collect();
            let fits = keys::make_a_record(&names);
            // Without such a line, the first will do to say which keys the file has.
            if (fits || titles == 0) && best.as_ref().is_none_or(|(rank, ..)| (fits, cells.len()) > *rank) {
                let is_spaced = cells.len() > 1 && cells[1..].iter().all(|cell| cell.starts_with(' '));
                best = Some(((fits, cells.len()), titles, Dialect { delimiter, is_spaced }));
            }
        }
        if matches!(best, Some(((true, _), ..))) {
            break;
        }
    }
    let (_, titles, dialect) = best.unwrap_or(((false, 0), 0, Dialect { delimiter: usual, is_spaced: false }));
    let mut text = Scanner::open(source, gauge)?;
    let mut widest_title = 0;
    for _ in 0..titles {
        let (_, title) = text.filled_line()?.ok_or_else(|| source.damaged("it changed while it was read"))?;
        let cells = title.split(|&byte| byte == dialect.delimiter).filter(|cell| !cell.trim_ascii().is_empty());
        widest_title = widest_title.max(cells.count());
    }
    let (place, header) = delimited::row(&mut text, dialect)?.unwrap_or((text.place(), Vec::new()));
    let header: Vec<_> = header.iter().map(|name| name.trim().to_owned()).collect();
    let keys: Vec<_> = header.iter().map(|name| keys::standard(name, columns)).collect();
    // One cell that says `text` may as well be a value, below a header of other names.
    if widest_title >= header.len().max(2) && keys.iter().filter(|key| keys::is_read(key)).count() < 2 {
        let remedy = "remove the lines above the header; if this is no header, name the columns with `data.columns`";
        return Err(Diagnostic::new("this may be the header, but the lines above look like records", remedy).at(place));
    }
    if let Some(at) = (0..header.len()).find(|&at| keys::is_read(&keys[at]) && header[..at].contains(&header[at])) {
        let cause = format!("two columns are named `{}`", header[at]);
        return Err(Diagnostic::new(cause, "rename or remove one of them").at(place));
    }
    Ok(Box::new(Table { text, dialect, header, keys }))
}

impl<'a> Records<'a> for Table<'a> {
    fn next(&mut self) -> Result<Option<(Place<'a>, Content)>> {
        while let Some((place, cells)) = delimited::row(&mut self.text, self.dialect)? {
            // Files joined end to end have a header each.
            if !cells.iter().map(|cell| cell.trim()).eq(&self.header) {
                admit_parsing(cells.iter().map(String::len).sum(), place)?;
                return Ok(Some((place, Content::Parsed(self.record(cells).map_err(|error| error.at(place))?))));
            }
        }
        Ok(None)
    }
}

impl Table<'_> {
    fn record(&self, cells: Vec<String>) -> Result<Value> {
        let named = self.header.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        if cells.len() < named || cells[named..].iter().any(|cell| !cell.trim().is_empty()) {
            return Err(Diagnostic::new(
                format!("the row has {}, and the header has {named}", units::plural(cells.len(), "cell")),
                format!(
                    "give each row a cell for each column, and quote a cell that has {:?} or a line break in it",
                    char::from(self.dialect.delimiter)
                ),
            ));
        }
        let entries = self.header.iter().zip(&self.keys).zip(cells).filter(|((name, _), _)| !name.is_empty());
        entries
            .map(|((name, key), cell)| Ok((name.clone(), typed(key, cell)?)))
            .collect::<Result<Object>>()
            .map(Value::from)
    }
}

/// A cell's value. Where a key takes text or messages, only the cell can tell which it is.
fn typed(key: &str, cell: String) -> Result<Value> {
    if !keys::TEXT_OR_MESSAGES.contains(&key) || !cell.starts_with(['[', '{']) {
        return Ok(cell.into());
    }
    match serde_json::from_str::<Value>(&cell) {
        Ok(value) if messages::is_message(value.get(0).unwrap_or(&value)) => Ok(value),
        Err(_) if ["[{'role'", "[{'content'", "[{'from'"].iter().any(|start| cell.starts_with(start)) => {
            Err(values::not_json(key))
        }
        _ => Ok(cell.into()),
    }
}
