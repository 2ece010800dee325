//! Parquet files, a row at a time.

use std::rc::Rc;

use ftc_ir::Result;
use parquet::basic::ConvertedType;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::RowIter;
use serde_json::Value;

use super::{Content, Gauge, MOST_DEPTH, Place, Records, Source, pages, too_deep, without_nulls};

/// Rows that are decoded together. Each may keep a page in memory.
const BATCH_ROWS: usize = 64;

struct Parquet<'a> {
    source: &'a Source,
    gauge: Rc<Gauge>,
    rows: RowIter<'static>,
    done: usize,
    total: u64,
    /// The keys that lead to each column of JSON texts.
    json_columns: Vec<Vec<String>>,
}

pub fn open<'a>(source: &'a Source, gauge: &Rc<Gauge>) -> Result<Box<dyn Records<'a> + 'a>> {
    let file = SerializedFileReader::new(source.file()?).map_err(|error| source.damaged(error))?;
    let (metadata, groups) = (file.metadata().file_metadata(), file.metadata().row_groups());
    let columns = metadata.schema_descr().columns();
    if columns.iter().any(|column| column.path().parts().len() > MOST_DEPTH) {
        return Err(too_deep().at(&source.name));
    }
    pages::check(source, groups.iter().flat_map(|group| group.columns()))?;
    let json_columns = (columns.iter().filter(|column| column.converted_type() == ConvertedType::JSON))
        .map(|column| keys_of(column.path().parts()))
        .collect();
    // Only a few pages are held, but their sizes are not known, and one may be as large as its group.
    let largest = groups.iter().map(|group| group.total_byte_size().saturating_add(group.compressed_size())).max();
    gauge.buffered.set(largest.and_then(|bytes| bytes.try_into().ok()).unwrap_or(0));
    let total = metadata.num_rows().max(1).unsigned_abs();
    let rows = RowIter::from_file_into(Box::new(file)).with_batch_size(BATCH_ROWS);
    Ok(Box::new(Parquet { source, gauge: gauge.clone(), rows, done: 0, total, json_columns }))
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
    fn row(&mut self) -> Result<Option<(Place<'a>, Content)>> {
        let Some(row) = self.rows.next() else { return Ok(None) };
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
