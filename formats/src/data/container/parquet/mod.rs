//! Parquet files, a row at a time. Only the columns that a record needs are read, and each row group's are checked and
//! weighed first.

mod assembly;
mod encodings;
mod filled;
mod footer;
mod pages;
mod rows;
mod thrift;

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind};
use std::ops::Range;
use std::rc::Rc;

use ftc_ir::{Diagnostic, Result};
use parquet::basic::Compression;
use parquet::file::reader::{FileReader, RowGroupReader, SerializedFileReader};
use parquet::record::reader::{Reader, TreeBuilder};
use parquet::schema::types::{SchemaDescPtr, SchemaDescriptor, Type};
use serde_json::Value;

use super::memory::Part;
use super::{Content, Gauge, Place, Reading, Records, Source, opaque};
use crate::files::Object;
use filled::Filled;
use pages::Pages;

/// The library holds a page while it reads the next, both stored and unpacked.
const COPIES: u64 = 3;

struct Parquet<'a> {
    source: &'a Source,
    gauge: Rc<Gauge>,
    file: SerializedFileReader<File>,
    /// The schema of the fields that are read, the numbers of their columns, and the other fields' names.
    projection: SchemaDescPtr,
    needed: Vec<usize>,
    skipped: Vec<String>,
    /// The row groups to come, and the columns of the one that has begun, with the rows that it has left.
    groups: Range<usize>,
    group: Option<(Reader, u64)>,
    done: usize,
    total: u64,
}

pub fn open<'a>(reading: Reading<'a>, gauge: &Rc<Gauge>) -> Result<Box<dyn Records<'a> + 'a>> {
    let source = reading.source;
    footer::check(source)?;
    let file = SerializedFileReader::new(source.file()?).map_err(|error| source.damaged(error))?;
    let metadata = file.metadata().file_metadata();
    let schema = metadata.schema_descr();
    let needed = (0..schema.num_columns()).filter(|&at| reading.needs(schema.get_column_root(at).name())).collect();
    let (fields, others): (Vec<_>, Vec<_>) =
        schema.root_schema().get_fields().iter().cloned().partition(|field| reading.needs(field.name()));
    let skipped = others.iter().map(|field| field.name().to_owned()).collect();
    let root = Type::group_type_builder(schema.name()).with_fields(fields).build();
    let projection = SchemaDescPtr::new(SchemaDescriptor::new(root.map_err(|error| source.damaged(error))?.into()));
    let mut paths = HashSet::new();
    // The library would read the last of them for each, and not the ones that were weighed.
    if let Some(column) = projection.columns().iter().find(|column| !paths.insert(column.path())) {
        let cause = format!("two columns are named `{}`", column.path().string());
        return Err(Diagnostic::new(cause, "rename or remove one of them").at(&source.name));
    }
    let (groups, total) = (0..file.num_row_groups(), metadata.num_rows().max(1).unsigned_abs());
    Ok(Box::new(Parquet {
        source,
        gauge: gauge.clone(),
        file,
        projection,
        needed,
        skipped,
        groups,
        group: None,
        done: 0,
        total,
    }))
}

fn invalid(fault: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, fault)
}

impl<'a> Records<'a> for Parquet<'a> {
    fn next(&mut self) -> Result<Option<(Place<'a>, Content)>> {
        self.source.guarded(|| self.row())
    }
}

impl<'a> Parquet<'a> {
    fn begin(&self, group: usize) -> Result<(Reader, u64)> {
        let (source, part) = (self.source, Part(self.source, "a row group"));
        let (damaged, unreadable) = (|error| source.damaged(error), |error| source.unreadable(&error));
        let group = Filled(self.file.get_row_group(group).map_err(damaged)?);
        let chunks = self.needed.iter().map(|&column| group.metadata().column(column));
        if chunks.clone().any(|chunk| chunk.compression() == Compression::LZO) {
            let cause = format!("`{}` is compressed with LZO, which ftc does not read", source.name);
            return Err(Diagnostic::new(cause, "write it again with Snappy or Zstandard"));
        }
        let mut file = BufReader::new(source.file()?);
        let columns = chunks.map(|chunk| Pages::read(&mut file, source.bytes, chunk));
        let columns = columns.collect::<io::Result<Vec<_>>>().map_err(unreadable)?;
        let mut bytes = columns.iter().map(Pages::bytes_at_once).fold(0, u64::saturating_add);
        part.admit(bytes, COPIES)?;
        self.gauge.buffered.update(|most| most.max((COPIES * bytes) as usize));
        for (&column, pages) in self.needed.iter().zip(&columns) {
            pages.check_inflation(&mut file).map_err(unreadable)?;
            // Any other column gives a row one value, which lies in a page.
            if pages.have_lengths() || group.metadata().column(column).column_descr().max_rep_level() > 0 {
                bytes = bytes.saturating_add(rows::heaviest(source, &group, column, self.done)?);
                part.admit(bytes, COPIES)?;
            }
        }
        // Rows that were decoded together would be held together.
        let mut columns =
            TreeBuilder::new().with_batch_size(1).build(self.projection.clone(), &group).map_err(damaged)?;
        assembly::advance(&mut columns).map_err(damaged)?;
        // With no column to run out of values, nothing else would bound a count of rows that is false.
        let most = if self.needed.is_empty() { source.bytes } else { u64::MAX };
        Ok((columns, group.metadata().num_rows().cast_unsigned().min(most)))
    }

    fn row(&mut self) -> Result<Option<(Place<'a>, Content)>> {
        let columns = loop {
            if let Some((columns, left @ 1..)) = &mut self.group {
                *left -= 1;
                break columns;
            }
            self.group = None;
            let Some(group) = self.groups.next() else { return Ok(None) };
            self.group = Some(self.begin(group)?);
        };
        self.done += 1;
        let mut row = match self.needed[..] {
            [] => Value::Object(Object::new()),
            _ => assembly::row(self.source, columns, self.done)?,
        };
        self.skipped.iter().for_each(|name| row[name] = opaque());
        self.gauge.read.set((self.source.bytes as f64 * self.done as f64 / self.total as f64) as u64);
        Ok(Some((self.source.place(self.done), Content::Parsed(row))))
    }
}
