//! Parquet files, a row at a time. Only the columns that a record needs are read.

mod pages;
mod values;

use std::collections::HashSet;
use std::iter::Take;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use ftc_ir::{Diagnostic, Result};
use parquet::basic::{Compression, ConvertedType};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use parquet::record::Field;
use parquet::record::reader::{ReaderIter, TreeBuilder};
use parquet::schema::types::{SchemaDescPtr, SchemaDescriptor, Type, TypePtr};

use super::growth::Growth;
use super::{Content, Gauge, MOST_DEPTH, Place, Reading, Records, Source, memory, opaque, too_deep};
use pages::RowGroup;

/// The library holds a page while it reads the next, both stored and unpacked.
const COPIES: u64 = 3;

struct Parquet<'a> {
    source: &'a Source,
    gauge: Rc<Gauge>,
    metadata: ParquetMetaData,
    /// The schema of the fields that are read, and the other fields' names.
    projection: SchemaDescPtr,
    skipped: Vec<String>,
    /// The row groups to come; the rows of the one that has begun, and the size of its pages.
    groups: Range<usize>,
    group: Option<(Take<ReaderIter>, Arc<AtomicU64>)>,
    done: usize,
}

pub fn open<'a>(reading: Reading<'a>, gauge: &Rc<Gauge>) -> Result<Box<dyn Records<'a> + 'a>> {
    let (source, damaged) = (reading.source, |error| reading.source.damaged(error));
    let metadata = ParquetMetaDataReader::new().parse_and_finish(&source.file()?).map_err(damaged)?;
    let schema = metadata.file_metadata().schema();
    let (mut fields, mut skipped) = (Vec::new(), Vec::new());
    for field in schema.get_fields() {
        match reading.needs(field.name()).then(|| without_intervals(field)).flatten() {
            Some(field) => fields.push(field),
            None => skipped.push(field.name().to_owned()),
        }
    }
    let root = Type::group_type_builder(schema.name()).with_fields(fields).build().map_err(damaged)?;
    let (projection, mut paths) = (Arc::new(SchemaDescriptor::new(root.into())), HashSet::new());
    for path in projection.columns().iter().map(|column| column.path()) {
        if path.parts().len() > MOST_DEPTH {
            return Err(too_deep().at(&source.name));
        } else if !paths.insert(path) {
            // The library would read the last of them for each.
            let cause = format!("two columns are named `{}`", path.string());
            return Err(Diagnostic::new(cause, "rename or remove one of them").at(&source.name));
        }
    }
    let groups = 0..metadata.num_row_groups();
    Ok(Box::new(Parquet { source, gauge: gauge.clone(), metadata, projection, skipped, groups, group: None, done: 0 }))
}

/// The library panics on a value of that type. `None` if nothing else is left of the field.
fn without_intervals(field: &TypePtr) -> Option<TypePtr> {
    let Type::GroupType { basic_info, fields } = &**field else {
        return (field.get_basic_info().converted_type() != ConvertedType::INTERVAL).then(|| field.clone());
    };
    let fields: Vec<_> = fields.iter().filter_map(without_intervals).collect();
    (!fields.is_empty()).then(|| Type::GroupType { basic_info: basic_info.clone(), fields }.into())
}

impl<'a> Records<'a> for Parquet<'a> {
    fn next(&mut self) -> Result<Option<(Place<'a>, Content)>> {
        self.source.guarded(|| self.row())
    }
}

impl<'a> Parquet<'a> {
    fn begin(&self, group: usize) -> Result<(Take<ReaderIter>, Arc<AtomicU64>)> {
        let source = self.source;
        let group = RowGroup { file: source.file()?, metadata: self.metadata.row_group(group), held: Arc::default() };
        if group.metadata.columns().iter().any(|chunk| chunk.compression() == Compression::LZO) {
            let cause = format!("`{}` is compressed with LZO, which ftc does not read", source.name);
            return Err(Diagnostic::new(cause, "write it again with Snappy or Zstandard"));
        }
        // Rows that were decoded together would be held together.
        let rows = TreeBuilder::new().with_batch_size(1).as_iter(self.projection.clone(), &group);
        // With no column to run out of values, nothing else would bound a count of rows that is false.
        let most = if self.projection.num_columns() == 0 { source.bytes as usize } else { usize::MAX };
        Ok((rows.map_err(|error| source.damaged(error))?.take(most), group.held))
    }

    fn row(&mut self) -> Result<Option<(Place<'a>, Content)>> {
        let (row, held) = loop {
            if let Some((rows, held)) = &mut self.group
                && let Some(row) = rows.next()
            {
                break (row.map_err(|error| self.source.damaged(error))?, held.load(Relaxed));
            }
            self.group = None;
            let Some(group) = self.groups.next() else { return Ok(None) };
            self.group = Some(self.begin(group)?);
        };
        memory::check(self.source, "a row group", held)?;
        self.gauge.buffered.update(|most| most.max((COPIES * held) as usize));
        self.done += 1;
        let growth = Growth::new(self.source, self.done);
        let mut row = values::json(&Field::Group(row), self.projection.root_schema(), &growth)?;
        self.skipped.iter().for_each(|name| row[name] = opaque());
        let share = self.done as f64 / self.metadata.file_metadata().num_rows().max(1) as f64;
        self.gauge.read.set((self.source.bytes as f64 * share) as u64);
        Ok(Some((growth.place, Content::Parsed(row))))
    }
}
