//! Splits delimited text into cells with the `csv` crate's parser.
//!
//! That accepts any input, so one stray quote would swallow the records after it. Hence each cell's quotes are checked.

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};
use ftc_ir::{Diagnostic, Result, units};

use super::scanner::{Scanner, is_line_end};
use super::{Place, utf8};
use crate::data::keys::MOST_COLUMNS;

const QUOTE_CELLS: &str = "put the whole cell in quotes, and double each quote within it";

#[derive(Clone, Copy)]
pub struct Dialect {
    pub delimiter: u8,
    /// Whether a space after a delimiter is a part of it.
    pub is_spaced: bool,
}

pub struct Delimited<'a> {
    pub text: Scanner<'a>,
    pub dialect: Dialect,
    parser: Reader,
}

impl<'a> Delimited<'a> {
    pub fn new(text: Scanner<'a>, dialect: Dialect) -> Self {
        Self { text, dialect, parser: ReaderBuilder::new().delimiter(dialect.delimiter).build() }
    }

    /// The next row that has a cell with more than white space.
    pub fn row(&mut self) -> Result<Option<(Place<'a>, Vec<String>)>> {
        while let Some(first) = self.text.peek()? {
            // The cells share a buffer, so that the limit on its size is one on the row.
            let (start, mut raw, mut cells) = (self.text.place(), Vec::new(), Vec::new());
            let mut has_ended = is_line_end(first) && self.text.take()?.is_some();
            while !has_ended {
                if cells.len() == MOST_COLUMNS {
                    let cause =
                        format!("the row has more than {} cells, the most that ftc reads", units::count(MOST_COLUMNS));
                    return Err(Diagnostic::new(cause, "remove the columns that are not trained on").at(start));
                } else if self.dialect.is_spaced && !cells.is_empty() {
                    self.text.eat(b' ')?;
                }
                has_ended = self.cell(start, &mut raw, &mut cells)?;
            }
            if cells.iter().any(|cell| !cell.trim().is_empty()) {
                return Ok(Some((start, cells)));
            }
        }
        Ok(None)
    }

    /// Adds a cell to `cells`, and its bytes in the file to `raw`. Returns whether it ends its row.
    fn cell(&mut self, start: Place, raw: &mut Vec<u8>, cells: &mut Vec<String>) -> Result<bool> {
        let (delimiter, opened, from, mut cell) = (self.dialect.delimiter, self.text.place(), raw.len(), Vec::new());
        let is_last = loop {
            let (fed, filled) = (raw.len(), cell.len());
            let stop = self.text.gather(raw, start, |byte| byte == delimiter)?;
            raw.push(self.text.take()?.unwrap_or(b'\n'));
            cell.resize(filled + raw.len() - fed, 0);
            let (state, _, written) = self.parser.read_field(&raw[fed..], &mut cell[filled..]);
            cell.truncate(filled + written);
            if let ReadFieldResult::Field { record_end } = state {
                break record_end;
            } else if stop.is_none() {
                return Err(Diagnostic::new("a quote opens a cell and never closes", QUOTE_CELLS).at(opened));
            }
        };
        let (raw, is_quoted) = (&raw[from..raw.len() - 1], raw[from] == b'"');
        let closed = raw.trim_ascii_end();
        // Within the outer quotes, all others come in pairs.
        let is_closed = |inner: &[u8]| inner.split(|byte| *byte != b'"').all(|quotes| quotes.len() % 2 == 0);
        let text = if !is_quoted {
            &cell
        } else if closed[1..].strip_suffix(b"\"").is_some_and(is_closed) {
            &cell[..cell.len() - (raw.len() - closed.len())]
        } else if delimiter == b'\t' && !raw.iter().any(|byte| b"\t\n".contains(byte)) {
            // Most tab-separated files quote nothing, so these quotes are the text's own.
            raw
        } else {
            return Err(Diagnostic::new("a cell goes on after its closing quote", QUOTE_CELLS).at(opened));
        };
        cells.push(utf8(text).map_err(|error| error.at(start))?.to_owned());
        Ok(is_last)
    }
}
