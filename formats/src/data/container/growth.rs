//! Bounds a record while it is built. Its values may be copies of one, or take no room in the file.

use std::cell::Cell;

use ftc_ir::Result;
use serde_json::Value;

use super::{MOST_RECORD_BYTES, Place, SCALAR_BYTES, Source, admit_parsing, too_large};

/// One row of a Parquet or Arrow file, so far.
pub struct Growth<'a> {
    source: &'a Source,
    pub place: Place<'a>,
    bytes: Cell<usize>,
    /// The bytes that become trees of values, and how many of those there is known to be memory for.
    parsed: Cell<usize>,
    admitted: Cell<usize>,
}

impl<'a> Growth<'a> {
    pub fn new(source: &'a Source, row: usize) -> Self {
        Self { source, place: source.place(row), bytes: Cell::new(0), parsed: Cell::new(0), admitted: Cell::new(0) }
    }

    pub fn text(&self, text: &str) -> Result<()> {
        self.add(text.len())
    }

    pub fn values(&self, count: usize) -> Result<()> {
        let bytes = count.saturating_mul(SCALAR_BYTES);
        self.add(bytes).and_then(|()| self.admit(bytes))
    }

    /// Parses a text that is counted already.
    pub fn json(&self, text: &str) -> Result<Value> {
        self.admit(text.len())?;
        serde_json::from_str(text).map_err(|error| self.source.damaged(error))
    }

    fn add(&self, bytes: usize) -> Result<()> {
        self.bytes.update(|sum| sum.saturating_add(bytes));
        if self.bytes.get() > MOST_RECORD_BYTES { Err(too_large().at(self.place)) } else { Ok(()) }
    }

    fn admit(&self, bytes: usize) -> Result<()> {
        let parsed = self.parsed.get() + bytes;
        self.parsed.set(parsed);
        if parsed > self.admitted.get() {
            admit_parsing(parsed, self.place)?;
            // No copy is made yet, so their share lasts for half as much again.
            self.admitted.set(parsed + parsed / 2);
        }
        Ok(())
    }
}
