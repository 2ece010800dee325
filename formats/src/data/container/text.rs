//! Plain text: a file as one document, or a record for each line.

use std::rc::Rc;

use ftc_ir::job::TextFiles;
use ftc_ir::{Diagnostic, Result};
use serde::de::IgnoredAny;

use super::scanner::Scanner;
use super::{Content, Gauge, MOST_RECORD_BYTES, Place, Reading, Records, table, utf8};

/// It leaves room for the record's key.
const MOST_TEXT_BYTES: usize = MOST_RECORD_BYTES - 16;

pub fn open<'a>(reading: Reading<'a>, kind: TextFiles, gauge: &Rc<Gauge>) -> Result<Box<dyn Records<'a> + 'a>> {
    refuse_json(reading)?;
    Ok(match kind {
        TextFiles::Lines => Box::new(Lines(Scanner::open(reading, gauge)?)),
        TextFiles::Whole => match table::open_in_text(reading, gauge)? {
            Some(table) => table,
            None => Box::new(Document { text: Scanner::open(reading, gauge)?, pending: Vec::new(), line: 1 }),
        },
    })
}

/// Refuses a file whose first line is a JSON object, or that is one object or array as a whole.
fn refuse_json(reading: Reading) -> Result<()> {
    let (mut text, mut start) = (reading.trial()?, Vec::new());
    let Some(first @ (b'{' | b'[')) = text.skip_space()? else { return Ok(()) };
    let place = text.place();
    text.fill(&mut start, MOST_RECORD_BYTES)?;
    let is_json = |bytes| serde_json::from_slice::<IgnoredAny>(bytes).is_ok();
    if is_json(&start) || (first == b'{' && start.split(|&byte| byte == b'\n').next().is_some_and(is_json)) {
        let remedy = "end its name in .jsonl; to train on the JSON as text, put each line under a key `text`";
        return Err(Diagnostic::new("the file is named as plain text, but holds JSON", remedy).at(place));
    }
    Ok(())
}

fn record(text: &str) -> Content {
    Content::Parsed(serde_json::json!({"text": text}))
}

/// A record for each line that is not blank.
struct Lines<'a>(Scanner<'a>);

impl<'a> Records<'a> for Lines<'a> {
    fn next(&mut self) -> Result<Option<(Place<'a>, Content)>> {
        let Some((place, line)) = self.0.filled_line()? else { return Ok(None) };
        Ok(Some((place, record(utf8(&line).map_err(|error| error.at(place))?))))
    }
}

/// One record, or several if the file is too large for one.
struct Document<'a> {
    text: Scanner<'a>,
    /// What is read but in no record yet, and the line that it starts on.
    pending: Vec<u8>,
    line: usize,
}

impl<'a> Records<'a> for Document<'a> {
    fn next(&mut self) -> Result<Option<(Place<'a>, Content)>> {
        loop {
            let goes_on = self.text.fill(&mut self.pending, MOST_TEXT_BYTES)?;
            let rest = self.pending.split_off(if goes_on { cut(&self.pending) } else { self.pending.len() });
            let (bytes, place) = (std::mem::replace(&mut self.pending, rest), self.text.place());
            let start = Place { line: self.line, ..place };
            self.line = place.line;
            for (line, number) in bytes.split(|&byte| byte == b'\n').zip(start.line..) {
                utf8(line).map_err(|error| error.at(Place { line: number, ..place }))?;
            }
            let text = utf8(&bytes)?;
            if !text.trim().is_empty() {
                return Ok(Some((start, record(text))));
            } else if !goes_on {
                return Ok(None);
            }
        }
    }
}

/// Where to end a record: after the last line or, within a huge line, before its last word or character.
fn cut(text: &[u8]) -> usize {
    let before_last = |fits: fn(&u8) -> bool| text.iter().rposition(fits).filter(|at| *at > 0);
    (text.iter().rposition(|&byte| byte == b'\n').map(|end| end + 1))
        .or_else(|| before_last(|&byte| byte == b' '))
        .or_else(|| before_last(|&byte| byte & 0xc0 != 0x80))
        .unwrap_or(text.len())
}
