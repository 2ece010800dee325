//! JSON in any layout: a record on each line, records over several lines, an array, or an array under a key.
//!
//! This only finds where each record starts and ends, so that memory is that of one record and parsing is parallel.

use std::collections::HashMap;
use std::rc::Rc;

use ftc_ir::{Diagnostic, Result, python_json};
use serde_json::Value;
use serde_json::value::RawValue;

use super::outline::{Outline, Start, other_orient};
use super::scanner::{Scanner, is_line_end};
use super::{Content, Gauge, MOST_DEPTH, MOST_RECORD_BYTES, Place, Reading, Records, refuse_fence, too_deep, utf8};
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

/// Only a file that `may_wrap`, or that has one line, is searched for an array under a key, as that takes a pass of
/// its own.
pub fn open<'a>(reading: Reading<'a>, may_wrap: bool, gauge: &Rc<Gauge>) -> Result<Box<dyn Records<'a> + 'a>> {
    let trial = || reading.trial();
    let mut text = Scanner::open(reading, gauge)?;
    let first = text.skip_space()?;
    let layout = if first == Some(b'[') && holds_records(&mut trial()?)? {
        text.take()?;
        Layout::Array(0, false)
    } else if first == Some(b'{')
        && (may_wrap || has_one_line(&mut trial()?)?)
        && let Some(position) = wrapped_array(reading, may_wrap)?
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
    refuse_fence(json)?;
    if ["//", "/*", "#"].iter().any(|start| text.trim_start().starts_with(start)) {
        return Err(Diagnostic::new("the line is a comment, which JSON does not have", "remove it"));
    }
    // pandas has NaN for a missing value. An infinity becomes a value that is an error only where it is read.
    let standard = || python_json::replace_words(text, |word| if word == "NaN" { "null" } else { "{}" }.to_owned());
    with_numbers_as_written(text).or_else(|_| with_numbers_as_written(&standard())).map_err(|error| {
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

/// A record's own numbers are only ever read as text, and an f64 would change `1.50`, or a long integer.
fn with_numbers_as_written(text: &str) -> serde_json::Result<Value> {
    let mut record: Value = serde_json::from_str(text)?;
    if let Some(fields) = record.as_object_mut().filter(|fields| fields.values().any(Value::is_f64)) {
        let written: HashMap<String, &RawValue> = serde_json::from_str(text)?;
        fields
            .iter_mut()
            .filter(|(_, value)| value.is_f64())
            .for_each(|(key, value)| *value = written[key].get().into());
    }
    Ok(record)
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
    match first_entry(text)? {
        Some(Value::Array(cells)) if cells.first().is_some_and(|cell| !cell.is_object()) => {
            Err(other_orient("rows with no names for their columns", "`orient=\"values\"`").at(text.place()))
        }
        entry => Ok(entry.is_none_or(|entry| !messages::is_message(&entry))),
    }
}

fn first_entry(text: &mut Scanner) -> Result<Option<Value>> {
    text.skip_space()?;
    text.take()?;
    if matches!(text.skip_space()?, Some(b']') | None) {
        return Ok(None);
    }
    let start = text.place();
    let json = value(text, start, 0, true)?;
    Ok(parse(&json, start).ok())
}

fn has_one_line(text: &mut Scanner) -> Result<bool> {
    Ok(text.filled_line().is_ok() && text.skip_space()?.is_none())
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
fn wrapped_array(reading: Reading, may_wrap: bool) -> Result<Option<usize>> {
    let mut text = reading.trial()?;
    text.skip_space()?;
    let start = text.place();
    let (outline, is_whole) = match outline(&mut text, reading) {
        Ok(Some(found)) => found,
        Err(error) if may_wrap => return Err(error),
        // A record that is broken is best described as a line.
        Ok(None) | Err(_) => return Ok(None),
    };
    let found = outline.check_orient().and_then(|()| if is_whole && may_wrap { outline.records() } else { Ok(None) });
    found.map_err(|error| error.at(start))
}

/// Reads an object, unless more follows it. Also says whether its keys were few enough to read them all.
fn outline(text: &mut Scanner, reading: Reading) -> Result<Option<(Outline, bool)>> {
    text.take()?;
    let (mut outline, mut bytes) = (Outline::default(), 0);
    while let Some(name) = key(text)? {
        let (start, depth) = match text.peek()? {
            Some(b'[') => (Start::of_list(first_entry(text)?), 1),
            Some(b'{') => (Start::Object, 0),
            _ => (Start::Other, 0),
        };
        skip(text, depth)?;
        bytes += name.len();
        outline.starts.push(start);
        outline.keys.push(keys::standard(&name, reading.columns));
        outline.names.push(name);
        if outline.names.len() > keys::MOST_COLUMNS || bytes > MOST_RECORD_BYTES {
            return Ok(Some((outline, false)));
        }
    }
    Ok((text.eat(b'}')? && text.skip_space()?.is_none()).then_some((outline, true)))
}
