//! Bounds a record while it is built. Its values may be copies of one, or take no room in the file.

use std::cell::Cell;

use ftc_ir::Result;
use serde_json::Value;

use super::{MOST_RECORD_BYTES, Place, SCALAR_BYTES, Source, too_large};

/// One row of a Parquet or Arrow file, so far.
pub struct Growth<'a> {
    source: &'a Source,
    pub place: Place<'a>,
    bytes: Cell<usize>,
}

impl<'a> Growth<'a> {
    pub fn new(source: &'a Source, row: usize) -> Self {
        Self { source, place: source.place(row), bytes: Cell::new(0) }
    }

    pub fn text(&self, text: &str) -> Result<()> {
        self.add(text.len())
    }

    pub fn values(&self, count: usize) -> Result<()> {
        self.add(count.saturating_mul(SCALAR_BYTES))
    }

    /// Parses a text that is counted already.
    pub fn json(&self, text: &str) -> Result<Value> {
        serde_json::from_str(text).map_err(|error| self.source.damaged(error))
    }

    fn add(&self, bytes: usize) -> Result<()> {
        self.bytes.update(|sum| sum.saturating_add(bytes));
        if self.bytes.get() > MOST_RECORD_BYTES { Err(too_large().at(self.place)) } else { Ok(()) }
    }
}
