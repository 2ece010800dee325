//! Weighs the rows of a Parquet column before the library decodes them.
//!
//! A page of a few bytes can hold a list of a billion values, each a copy of a long one in the dictionary.

use std::io;

use ftc_ir::Result;
use parquet::basic::{Encoding, Type};
use parquet::column::page::Page;
use parquet::file::reader::RowGroupReader;
use parquet::schema::types::ColumnDescriptor;

use super::encodings::{Lengths, Runs, split_off};
use super::invalid;
use super::thrift::byte;
use crate::data::container::{MOST_RECORD_BYTES, SCALAR_BYTES, Source, too_large};

/// About what the library takes for a value and its levels.
const VALUE_BYTES: u64 = 40;
const MOST_VALUES: usize = MOST_RECORD_BYTES / SCALAR_BYTES;

/// The memory for the column's part of its heaviest row. The group comes after `before` rows.
pub fn heaviest(source: &Source, group: &dyn RowGroupReader, column: usize, before: usize) -> Result<u64> {
    let (damaged, rows) = (|error| source.damaged(error), group.metadata().num_rows());
    let described = group.metadata().column(column).column_descr();
    let mut scale = Scale { rows_left: rows, ..Scale::default() };
    for page in group.get_column_page_reader(column).map_err(damaged)? {
        scale.add(&page.map_err(damaged)?, described).map_err(|error| source.damaged(error))?;
        if scale.values > MOST_VALUES {
            return Err(too_large().at(source.place(before + (rows - scale.rows_left) as usize)));
        }
    }
    Ok(scale.heaviest)
}

#[derive(Default)]
struct Scale {
    /// The length of each text in the dictionary.
    dictionary: Vec<u32>,
    rows_left: i64,
    /// Of the row that has begun.
    values: usize,
    bytes: u64,
    heaviest: u64,
}

impl Scale {
    /// It stops within a row that has too many values.
    fn add(&mut self, page: &Page, column: &ColumnDescriptor) -> io::Result<()> {
        let (mut data, has_texts) = (&page.buffer()[..], column.physical_type() == Type::BYTE_ARRAY);
        let Some([mut repetition, mut definition]) = levels(page, column, &mut data)? else {
            self.dictionary = if has_texts { text_lengths(data, page.num_values())? } else { Vec::new() };
            return Ok(());
        };
        // What each value is copied from. Other bytes lie in the page, which is counted already.
        let (mut indices, mut copied) = (None, column.type_length().try_into().unwrap_or(0));
        match page.encoding() {
            Encoding::RLE_DICTIONARY | Encoding::PLAIN_DICTIONARY if has_texts => {
                let width = byte(&mut data)?;
                indices = Some(Runs::new(data, width));
            }
            Encoding::DELTA_LENGTH_BYTE_ARRAY => _ = Lengths::begin(&mut data, page.num_values())?,
            Encoding::DELTA_BYTE_ARRAY => {
                copied = Lengths::begin(&mut data, page.num_values())?.longest(&mut data)?;
                Lengths::begin(&mut data, page.num_values())?;
            }
            _ => {}
        }
        for index in 0..page.num_values() {
            if repetition.next()? == 0 {
                if self.rows_left <= 0 {
                    return Err(invalid("a column has more rows than its group"));
                }
                (self.rows_left, self.values, self.bytes) = (self.rows_left - 1, 0, 0);
            } else if index == 0 {
                // A row holds on to every page that it has a part of.
                self.bytes = self.bytes.saturating_add(page.buffer().len() as u64);
            }
            let mut bytes = VALUE_BYTES + copied;
            if let Some(indices) = &mut indices
                && definition.next()? == column.max_def_level() as u32
            {
                bytes += self.dictionary.get(indices.next()? as usize).copied().map_or(0, u64::from);
            }
            (self.values, self.bytes) = (self.values + 1, self.bytes.saturating_add(bytes));
            self.heaviest = self.heaviest.max(self.bytes);
            if self.values > MOST_VALUES {
                break;
            }
        }
        Ok(())
    }
}

/// Takes the repetition and the definition levels from the start of a page. A dictionary has none.
fn levels<'a>(page: &Page, column: &ColumnDescriptor, data: &mut &'a [u8]) -> io::Result<Option<[Runs<'a>; 2]>> {
    let widths = [column.max_rep_level(), column.max_def_level()].map(|most| (i16::BITS - most.leading_zeros()) as u8);
    let mut take = |which: usize| {
        let width = widths[which];
        let bytes = match *page {
            Page::DataPageV2 { rep_levels_byte_len, def_levels_byte_len, .. } => {
                [rep_levels_byte_len, def_levels_byte_len][which]
            }
            Page::DataPage { rep_level_encoding, def_level_encoding, .. }
                if width > 0 && [rep_level_encoding, def_level_encoding][which] == Encoding::RLE =>
            {
                length(data)?
            }
            _ => {
                let bits = u64::from(page.num_values()) * u64::from(width);
                return split_off(data, bits.div_ceil(8)).map(|run| Runs::packed(run, width));
            }
        };
        split_off(data, bytes.into()).map(|runs| if width == 0 { Runs::packed(&[], 0) } else { Runs::new(runs, width) })
    };
    page.is_data_page().then(|| Ok([take(0)?, take(1)?])).transpose()
}

fn length(data: &mut &[u8]) -> io::Result<u32> {
    let mut bytes = [0; 4];
    io::Read::read_exact(data, &mut bytes).map(|()| u32::from_le_bytes(bytes))
}

fn text_lengths(mut data: &[u8], count: u32) -> io::Result<Vec<u32>> {
    (0..count).map(|_| length(&mut data).and_then(|bytes| split_off(&mut data, bytes.into()).map(|_| bytes))).collect()
}
