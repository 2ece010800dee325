//! A table's header, which makes a record of each row below it.

use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use super::{Place, Reading};
use crate::data::{keys, messages, values};
use crate::files::Object;

/// Lines that may stand above the header.
pub const MOST_TITLE_LINES: usize = 20;

pub struct Header {
    names: Vec<String>,
    /// The key that each column stands for.
    keys: Vec<String>,
    /// How many of those are read, and whether they are enough for a record.
    read_columns: usize,
    makes_records: bool,
}

impl Header {
    pub fn new<'a>(cells: impl IntoIterator<Item = &'a str>, reading: Reading) -> Self {
        let names: Vec<_> = cells.into_iter().map(|name| name.trim().to_owned()).collect();
        let keys = Vec::from_iter(names.iter().map(|name| keys::standard(name, reading.columns)));
        let makes_records = keys::make_a_record(&keys) || keys.iter().any(|key| reading.variables.contains(key));
        Self { read_columns: keys.iter().filter(|key| reading.reads(key)).count(), makes_records, keys, names }
    }

    pub const fn makes_records(&self) -> bool {
        self.makes_records
    }

    pub const fn read_columns(&self) -> usize {
        self.read_columns
    }

    /// The columns up to the last that has a name.
    pub fn width(&self) -> usize {
        self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1)
    }

    /// `widest_title` is the most filled cells in a line above it.
    pub fn check(&self, widest_title: usize) -> Result<()> {
        // One cell that says `text` may as well be a value, below a header of other names.
        if widest_title >= self.names.len().max(2) && self.read_columns() < 2 {
            return Err(Diagnostic::new(
                "this may be the header, but the lines above look like records",
                "remove the lines above the header; if this is no header, name the columns with `data.columns`",
            ));
        }
        let is_repeat = |&at: &usize| keys::is_read(&self.keys[at]) && self.names[..at].contains(&self.names[at]);
        (0..self.names.len()).find(is_repeat).map_or(Ok(()), |at| {
            Err(Diagnostic::new(format!("two columns are named `{}`", self.names[at]), "rename or remove one of them"))
        })
    }

    /// `None` for the header itself, as files joined end to end have one each.
    pub fn record(&self, cells: Vec<String>, place: Place) -> Result<Option<Value>> {
        if cells.iter().map(|cell| cell.trim()).eq(&self.names) {
            return Ok(None);
        }
        let entries = self.names.iter().zip(&self.keys).zip(cells).filter(|((name, _), _)| !name.is_empty());
        let record: Result<Object> = entries.map(|((name, key), cell)| Ok((name.clone(), typed(key, cell)?))).collect();
        record.map(|record| Some(record.into())).map_err(|error| error.at(place))
    }
}

/// A cell's value. Where a key takes text or messages, only the cell can tell which it is.
fn typed(key: &str, cell: String) -> Result<Value> {
    if cell.is_empty() {
        return Ok(Value::Null);
    } else if !keys::TEXT_OR_MESSAGES.contains(&key) || !cell.starts_with(['[', '{']) {
        return Ok(cell.into());
    }
    match serde_json::from_str::<Value>(&cell) {
        Ok(value) if is_turn(value.get(0).unwrap_or(&value)) => Ok(value),
        Err(_) if ["[{'role'", "[{'content'", "[{'from'"].iter().any(|start| cell.starts_with(start)) => {
            Err(values::not_json(key))
        }
        _ => Ok(cell.into()),
    }
}

/// A `role` or a `from` alone makes no message, as answers in JSON have such keys too.
fn is_turn(value: &Value) -> bool {
    let is_body = |(key, body): (&String, &Value)| match key.trim().to_lowercase().as_str() {
        "content" | "value" => body.is_string() || body.is_array(),
        key => ["tool_calls", "function_call"].contains(&key),
    };
    messages::is_message(value) && value.as_object().is_some_and(|entries| entries.iter().any(is_body))
}
