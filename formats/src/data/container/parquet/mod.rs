//! Parquet files, a row at a time. Each row group is checked and weighed before the library reads it.

mod encodings;
mod filled;
mod footer;
mod pages;
mod rows;
mod thrift;

use std::fs::File;
use std::io::{self, BufReader, ErrorKind};
use std::ops::Range;
use std::rc::Rc;

use ftc_ir::Result;
use parquet::basic::ConvertedType;
use parquet::file::reader::{FileReader, RowGroupReader, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::{ReaderIter, TreeBuilder};
use serde_json::Value;

use super::memory::Part;
use super::{Content, Gauge, Place, Records, Source, without_nulls};
use filled::Filled;
use pages::Pages;

/// The library holds a page while it reads the next, both stored and unpacked.
const COPIES: u64 = 3;

struct Parquet<'a> {
    source: &'a Source,
    gauge: Rc<Gauge>,
    file: SerializedFileReader<File>,
    /// The row groups to come, and the rest of the one that has begun.
    groups: Range<usize>,
    rows: Option<ReaderIter>,
    done: usize,
    total: u64,
    /// The keys that lead to each column of JSON texts.
    json_columns: Vec<Vec<String>>,
}

pub fn open<'a>(source: &'a Source, gauge: &Rc<Gauge>) -> Result<Box<dyn Records<'a> + 'a>> {
    footer::check(source)?;
    let file = SerializedFileReader::new(source.file()?).map_err(|error| source.damaged(error))?;
    let metadata = file.metadata().file_metadata();
    let columns = metadata.schema_descr().columns();
    let json_columns = (columns.iter().filter(|column| column.converted_type() == ConvertedType::JSON))
        .map(|column| keys_of(column.path().parts()))
        .collect();
    let (groups, total) = (0..file.num_row_groups(), metadata.num_rows().max(1).unsigned_abs());
    Ok(Box::new(Parquet { source, gauge: gauge.clone(), file, groups, rows: None, done: 0, total, json_columns }))
}

fn invalid(fault: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, fault)
}

/// A column's path without the two levels that each list adds.
fn keys_of(path: &[String]) -> Vec<String> {
    let mut keys = Vec::new();
    let mut parts = path.iter();
    while let Some(part) = parts.next() {
        if part != "list" || keys.is_empty() || parts.next().is_none() {
            keys.push(part.clone());
        }
    }
    keys
}

impl<'a> Records<'a> for Parquet<'a> {
    fn next(&mut self) -> Result<Option<(Place<'a>, Content)>> {
        self.source.guarded(|| self.row())
    }
}

impl<'a> Parquet<'a> {
    fn begin(&self, group: usize) -> Result<ReaderIter> {
        let (source, part) = (self.source, Part(self.source, "a row group"));
        let (damaged, unreadable) = (|error| source.damaged(error), |error| source.unreadable(&error));
        let group = Filled(self.file.get_row_group(group).map_err(damaged)?);
        let mut file = BufReader::new(source.file()?);
        let columns = group.metadata().columns().iter().map(|chunk| Pages::read(&mut file, source.bytes, chunk));
        let columns = columns.collect::<io::Result<Vec<_>>>().map_err(unreadable)?;
        let mut bytes = columns.iter().map(Pages::bytes_at_once).fold(0, u64::saturating_add);
        part.admit(bytes, COPIES)?;
        self.gauge.buffered.update(|most| most.max((COPIES * bytes) as usize));
        for (column, pages) in columns.iter().enumerate() {
            pages.check_inflation(&mut file).map_err(unreadable)?;
            // Any other column gives a row one value, which lies in a page.
            if pages.have_lengths() || group.metadata().column(column).column_descr().max_rep_level() > 0 {
                bytes = bytes.saturating_add(rows::heaviest(source, &group, column, self.done)?);
                part.admit(bytes, COPIES)?;
            }
        }
        // Rows that were decoded together would be held together.
        TreeBuilder::new().with_batch_size(1).as_iter(group.metadata().schema_descr_ptr(), &group).map_err(damaged)
    }

    fn row(&mut self) -> Result<Option<(Place<'a>, Content)>> {
        let row = loop {
            if let Some(row) = self.rows.as_mut().and_then(Iterator::next) {
                break row;
            }
            self.rows = None;
            let Some(group) = self.groups.next() else { return Ok(None) };
            self.rows = Some(self.begin(group)?);
        };
        let row = Field::Group(row.map_err(|error| self.source.damaged(error))?);
        self.done += 1;
        self.gauge.read.set((self.source.bytes as f64 * self.done as f64 / self.total as f64) as u64);
        Ok(Some((self.source.place(self.done), Content::Parsed(self.value(&row, &mut Vec::new())?))))
    }

    fn value<'f>(&self, field: &'f Field, path: &mut Vec<&'f str>) -> Result<Value> {
        Ok(match field {
            Field::Null => Value::Null,
            Field::Bool(value) => (*value).into(),
            Field::Byte(number) => (*number).into(),
            Field::Short(number) => (*number).into(),
            Field::Int(number) => (*number).into(),
            Field::Long(number) => (*number).into(),
            Field::UByte(number) => (*number).into(),
            Field::UShort(number) => (*number).into(),
            Field::UInt(number) => (*number).into(),
            Field::ULong(number) => (*number).into(),
            Field::Float16(number) => number.to_f32().into(),
            Field::Float(number) => (*number).into(),
            Field::Double(number) => (*number).into(),
            Field::Str(text) if self.json_columns.iter().any(|column| column == path) => {
                serde_json::from_str(text).map_err(|error| self.source.damaged(error))?
            }
            Field::Str(text) => text.as_str().into(),
            Field::Bytes(bytes) => str::from_utf8(bytes.data()).map_or_else(|_| super::opaque(), Value::from),
            Field::ListInternal(list) => {
                list.elements().iter().map(|item| self.value(item, path)).collect::<Result<_>>()?
            }
            Field::Group(row) => without_nulls(row.get_column_iter().map(|(key, field)| {
                path.push(key);
                let value = self.value(field, path);
                path.pop();
                Ok((key.clone(), value?))
            }))?,
            Field::MapInternal(map) => without_nulls(map.entries().iter().map(|(key, field)| {
                let key = if let Field::Str(key) = key { key.clone() } else { key.to_string() };
                Ok((key, self.value(field, path)?))
            }))?,
            _ => super::opaque(),
        })
    }
}
