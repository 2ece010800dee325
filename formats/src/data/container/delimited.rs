//! Splits delimited text into cells, as RFC 4180 does.
//!
//! The `csv` crate accepts any input, so that one open quote would swallow the records after it unnoticed.

use ftc_ir::{Diagnostic, Result, units};

use super::scanner::Scanner;
use super::{Place, utf8};
use crate::data::keys::MOST_COLUMNS;

const QUOTE_CELLS: &str = "put the whole cell in quotes, and double each quote within it";

#[derive(Clone, Copy)]
pub struct Dialect {
    pub delimiter: u8,
    /// Whether a space after a delimiter is a part of it.
    pub is_spaced: bool,
}

/// The next row that has a cell with more than white space.
pub fn row<'a>(text: &mut Scanner<'a>, dialect: Dialect) -> Result<Option<(Place<'a>, Vec<String>)>> {
    while text.peek()?.is_some() {
        // The cells share a buffer, so that the limit on its size is one on the row.
        let (start, mut bytes, mut cells) = (text.place(), Vec::new(), Vec::new());
        loop {
            let from = bytes.len();
            cell(text, dialect.delimiter, start, &mut bytes)?;
            cells.push(utf8(&bytes[from..]).map_err(|error| error.at(start))?.to_owned());
            if cells.len() > MOST_COLUMNS {
                let cause =
                    format!("the row has more than {} cells, the most that ftc reads", units::count(MOST_COLUMNS));
                return Err(Diagnostic::new(cause, "remove the columns that are not trained on").at(start));
            }
            if text.take()? != Some(dialect.delimiter) {
                break;
            }
            if dialect.is_spaced {
                text.eat(b' ')?;
            }
        }
        if cells.iter().any(|cell| !cell.trim().is_empty()) {
            return Ok(Some((start, cells)));
        }
    }
    Ok(None)
}

/// Appends a cell's text to `bytes`, and leaves what ends it unread.
fn cell(text: &mut Scanner, delimiter: u8, start: Place, bytes: &mut Vec<u8>) -> Result<()> {
    let from = bytes.len();
    if !text.eat(b'"')? {
        return text.gather(bytes, start, |byte| byte == delimiter).map(drop);
    }
    let opened = text.place();
    loop {
        text.gather(bytes, start, |byte| byte == b'"')?;
        match text.take()? {
            None => return Err(Diagnostic::new("a quote opens a cell and never closes", QUOTE_CELLS).at(opened)),
            Some(b'"') if !text.eat(b'"')? => break,
            Some(byte) => bytes.push(byte),
        }
    }
    let end = bytes.len();
    text.gather(bytes, start, |byte| byte == delimiter)?;
    if bytes[end..].trim_ascii().is_empty() {
        bytes.truncate(end);
    } else if delimiter == b'\t' && !bytes[from..end].iter().any(|byte| b"\t\n\"".contains(byte)) {
        // Most tab-separated files quote nothing, so these quotes are the text's own.
        bytes.insert(end, b'"');
        bytes.insert(from, b'"');
    } else {
        return Err(Diagnostic::new("a cell goes on after its closing quote", QUOTE_CELLS).at(opened));
    }
    Ok(())
}
