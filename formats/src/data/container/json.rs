//! JSON in any layout: a record on each line, records over several lines, an array, or an array under a key.
//!
//! This only finds where each record starts and ends, so that memory is that of one record and parsing is parallel.

use std::rc::Rc;

use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use super::scanner::{Scanner, is_line_end};
use super::{
    Columns, Content, Gauge, MOST_DEPTH, MOST_RECORD_BYTES, Place, Records, Source, admit_parsing, too_deep, utf8,
};
use crate::data::{keys, messages};

const WRITE_JSON: &str = "write each record as one JSON object on a line of its own, or all of them in one array";

enum Layout {
    Lines,
    /// One after another, however they are laid out.
    Values,
    /// With the number of entries read, and whether the array is a value in the file's one object.
    Array(usize, bool),
}

struct Json<'a> {
    text: Scanner<'a>,
    layout: Layout,
}

/// Only a file that `may_wrap` is searched for an array under a key, as that takes a pass of its own.
pub fn open<'a>(
    source: &'a Source,
    may_wrap: bool,
    columns: &Columns,
    gauge: &Rc<Gauge>,
) -> Result<Box<dyn Records<'a> + 'a>> {
    let trial = || Scanner::open(source, &Rc::default());
    let mut text = Scanner::open(source, gauge)?;
    let first = text.skip_space()?;
    let layout = if first == Some(b'[') && holds_records(&mut trial()?)? {
        text.take()?;
        Layout::Array(0, false)
    } else if may_wrap
        && first == Some(b'{')
        && let Some(position) = wrapped_array(&mut trial()?, columns)?
    {
        text.take()?;
        for _ in 0..position {
            key(&mut text)?;
            skip(&mut text, 0)?;
        }
        key(&mut text)?;
        text.take()?;
        Layout::Array(0, true)
    } else if first_fills_its_line(&mut trial()?)? {
        Layout::Lines
    } else {
        Layout::Values
    };
    Ok(Box::new(Json { text, layout }))
}

impl<'a> Records<'a> for Json<'a> {
    fn next(&mut self) -> Result<Option<(Place<'a>, Content)>> {
        let text = &mut self.text;
        let entry = match &mut self.layout {
            Layout::Lines => return Ok(text.filled_line()?.map(|(place, line)| (place, Content::Json(line)))),
            Layout::Values if past_comma(text)?.is_none() => return Ok(None),
            Layout::Values => None,
            Layout::Array(count, is_wrapped) => loop {
                match past_comma(text)? {
                    None => return Err(cut_short("the file ends before its array does").at(text.place())),
                    Some(b']') if *is_wrapped => return Ok(None),
                    Some(b']') => {
                        text.take()?;
                        if text.skip_space()?.is_none() {
                            return Ok(None);
                        }
                        // Files joined end to end have an array each.
                        if !text.eat(b'[')? {
                            let cause = "the file goes on after the end of its array";
                            return Err(Diagnostic::new(cause, WRITE_JSON).at(text.place()));
                        }
                    }
                    Some(_) => {
                        *count += 1;
                        break Some(*count);
                    }
                }
            },
        };
        let place = Place { entry, ..text.place() };
        Ok(Some((place, Content::Json(value(text, place, 0, true)?))))
    }
}

pub fn parse(json: &[u8], place: Place) -> Result<Value> {
    let text = utf8(json)?.trim_end();
    serde_json::from_str(text).map_err(|error| {
        let message = error.to_string();
        let fault = message.split(" at line ").next().unwrap_or_default();
        if error.is_eof() {
            cut_short("the record is cut short: it ends in the middle of the JSON")
        } else if fault.starts_with("recursion limit") {
            too_deep()
        } else {
            let cause = format!("the record is not valid JSON: {fault} at column {}", error.column());
            Diagnostic::new(cause, WRITE_JSON).at(Place { line: place.line + error.line().saturating_sub(1), ..place })
        }
    })
}

fn cut_short(cause: &str) -> Diagnostic {
    Diagnostic::new(cause, "complete or remove the record; if it is the last, the file may have been copied in part")
}

/// The first byte after white space and a comma, which is left unread.
fn past_comma(text: &mut Scanner) -> Result<Option<u8>> {
    text.skip_space()?;
    text.eat(b',')?;
    text.skip_space()
}

/// Reads through the end of a value, within which `depth` brackets are open already. Broken JSON ends at the first
/// sign of that, and [`parse`] says what is wrong.
fn value(text: &mut Scanner, start: Place, mut depth: usize, keep: bool) -> Result<Vec<u8>> {
    let (mut json, mut is_quoted) = (Vec::new(), false);
    if depth == 0 && !matches!(text.peek()?, Some(b'{' | b'[' | b'"')) {
        json.extend(text.take()?);
        text.gather(&mut json, start, |byte| b",]}".contains(&byte))?;
        return Ok(json);
    }
    loop {
        if !keep {
            json.clear();
        }
        let next = match is_quoted {
            true => text.gather(&mut json, start, |byte| matches!(byte, b'"' | b'\\'))?,
            false => text.gather(&mut json, start, |byte| matches!(byte, b'"' | b'{' | b'[' | b']' | b'}'))?,
        };
        let Some(byte) = next else { return Ok(json) };
        if is_quoted && is_line_end(byte) {
            let remedy = "close the quote on this line, and write a line break within a text as \\n";
            return Err(Diagnostic::new("the record is cut short: a line ends within quotes", remedy).at(text.place()));
        }
        json.extend(text.take()?);
        match byte {
            b'\\' => json.extend(text.take()?),
            b'"' => is_quoted = !is_quoted,
            b'{' | b'[' if depth == MOST_DEPTH => return Err(too_deep().at(start)),
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth -= 1,
            _ => {}
        }
        if depth == 0 && !is_quoted {
            return Ok(json);
        }
    }
}

fn skip(text: &mut Scanner, depth: usize) -> Result<()> {
    value(text, text.place(), depth, false).map(drop)
}

/// Reads up to the next value of an object, and gives its key.
fn key(text: &mut Scanner) -> Result<Option<String>> {
    if past_comma(text)? != Some(b'"') {
        return Ok(None);
    }
    let key = serde_json::from_slice(&value(text, text.place(), 0, true)?).ok();
    text.skip_space()?;
    let has_colon = text.eat(b':')?;
    text.skip_space()?;
    Ok(key.filter(|_| has_colon))
}

/// Reads an array's first entry. False if that is a message, so that the array is one chat.
fn holds_records(text: &mut Scanner) -> Result<bool> {
    Ok(first_entry(text)?.is_none_or(|entry| !messages::is_message(&entry)))
}

fn first_entry(text: &mut Scanner) -> Result<Option<Value>> {
    text.skip_space()?;
    text.take()?;
    if matches!(text.skip_space()?, Some(b']') | None) {
        return Ok(None);
    }
    let start = text.place();
    let json = value(text, start, 0, true)?;
    admit_parsing(json.len(), start)?;
    Ok(serde_json::from_slice(&json).ok())
}

fn first_fills_its_line(text: &mut Scanner) -> Result<bool> {
    let Some(b'{' | b'[') = text.skip_space()? else { return Ok(true) };
    let start = text.place();
    let mut rest = Vec::new();
    // A first record that is broken is best described as a line.
    if value(text, start, 0, true).is_err() || text.peek()?.is_none() {
        return Ok(text.place().line == start.line);
    }
    text.gather(&mut rest, start, |byte| !byte.is_ascii_whitespace())?;
    Ok(text.place().line == start.line && text.peek()?.is_none_or(is_line_end))
}

/// Which of its values holds the records, if the file is one object that is no record itself.
fn wrapped_array(text: &mut Scanner, columns: &Columns) -> Result<Option<usize>> {
    text.skip_space()?;
    let start = text.place();
    text.take()?;
    let (mut names, mut arrays, mut bytes) = (Vec::new(), Vec::new(), 0);
    while let Some(name) = key(text)? {
        if text.peek()? != Some(b'[') {
            skip(text, 0)?;
        } else {
            if first_entry(text)?.is_some_and(|entry| entry.is_object() && !messages::is_message(&entry)) {
                arrays.push((names.len(), format!("`{name}`")));
            }
            skip(text, 1)?;
        }
        names.push(keys::standard(&name, columns));
        bytes += name.len();
        if names.len() > keys::MOST_COLUMNS || bytes > MOST_RECORD_BYTES {
            return Ok(None);
        }
    }
    if keys::make_a_record(&names) || !text.eat(b'}')? || text.skip_space()?.is_some() {
        return Ok(None);
    }
    if arrays.len() > 1 {
        let names: Vec<_> = arrays.into_iter().map(|(_, name)| name).collect();
        let cause = format!("the file has several lists of records: {}", names.join(", "));
        return Err(Diagnostic::new(cause, "save each list as a file of its own").at(start));
    }
    Ok(arrays.first().map(|(position, _)| *position))
}
