//! A bound on the resident memory that encoding a data set takes.

use serde_json::Value;

use crate::text::WINDOW;

/// A batch ends with the row that takes it past this size.
pub const BATCH_BYTES: usize = 256 << 10;
/// A cap, so that the bound holds on every machine.
pub const MOST_THREADS: usize = 8;

/// Resident bytes: for buffers and code; for each byte of a row while it is parsed, or tokenized; for each byte of a
/// batch's results; and for what each thread's tokenizer remembers of the words that it has seen.
const FIXED_BYTES: usize = 3 << 20;
const PARSING_FACTOR: usize = 176;
const TOKENIZING_FACTOR: usize = 600;
const BATCH_FACTOR: usize = 24;
const THREAD_BYTES: usize = 3 << 20;
/// A long row is tokenized a window at a time. It takes this for each of its JSON values, and for each byte if it is
/// more than a text, of which a template makes copies.
const VALUE_BYTES: usize = 2 * PARSING_FACTOR;
const RENDERING_FACTOR: usize = 40;

#[derive(Default)]
pub struct Footprint {
    longest: usize,
    total: usize,
    /// What the heaviest of the rows that are longer than a window takes.
    heaviest: usize,
    /// The most tokens for each byte of a row, above 1 where sequences repeat their prompt.
    growth: usize,
    /// What the readers of files hold.
    buffered: usize,
}

/// What a row of `bytes` takes beside the tokenizer's window.
pub fn of_long_row(row: &Value, bytes: usize) -> usize {
    fn values(value: &Value) -> usize {
        match value {
            Value::Array(items) => 1 + items.iter().map(values).sum::<usize>(),
            Value::Object(entries) => 1 + entries.values().map(values).sum::<usize>(),
            _ => 1,
        }
    }
    let is_text =
        row.as_object().is_some_and(|it| it.get("text").and_then(Value::as_str).is_some_and(|it| 2 * it.len() > bytes));
    if bytes <= WINDOW { 0 } else { VALUE_BYTES * values(row) + if is_text { 0 } else { RENDERING_FACTOR * bytes } }
}

impl Footprint {
    /// `long_row` is what [`of_long_row`] gave.
    pub fn add(&mut self, bytes: usize, buffered: usize, long_row: usize, tokens: usize) {
        (self.longest, self.total) = (self.longest.max(bytes), self.total + bytes);
        (self.heaviest, self.buffered) = (self.heaviest.max(long_row), self.buffered.max(buffered));
        self.growth = self.growth.max(tokens / (2 * bytes.max(1)));
    }

    /// `tokenizer` is what that takes, if any row needed it.
    pub fn bound(&self, tokenizer: Option<usize>) -> usize {
        let Self { longest, total, heaviest, growth, buffered } = *self;
        let fixed = FIXED_BYTES.saturating_add(buffered);
        let Some(tokenizer) = tokenizer else { return fixed.saturating_add(PARSING_FACTOR * longest) };
        let batch = total.min(BATCH_BYTES + longest);
        let in_flight = batch.min(BATCH_BYTES + WINDOW).min(MOST_THREADS * longest);
        let words = (BATCH_FACTOR * total).min(MOST_THREADS * THREAD_BYTES);
        let results = BATCH_FACTOR * (batch + growth * batch.min(BATCH_BYTES));
        fixed.saturating_add(tokenizer + TOKENIZING_FACTOR * in_flight + heaviest + results + words)
    }
}
