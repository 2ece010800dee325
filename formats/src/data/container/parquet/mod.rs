//! Parquet files, a row at a time. Each row group is checked and weighed before the library reads it.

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

use super::memory::Part;
use super::{Content, Gauge, Place, Records, Source};
use filled::Filled;
use pages::Pages;

/// The library holds a page while it reads the next, both stored and unpacked.
const COPIES: u64 = 3;

struct Parquet<'a> {
    source: &'a Source,
    gauge: Rc<Gauge>,
    file: SerializedFileReader<File>,
    /// The row groups to come, and the columns of the one that has begun, with the rows that it has left.
    groups: Range<usize>,
    group: Option<(Reader, u64)>,
    done: usize,
    total: u64,
}

pub fn open<'a>(source: &'a Source, gauge: &Rc<Gauge>) -> Result<Box<dyn Records<'a> + 'a>> {
    footer::check(source)?;
    let file = SerializedFileReader::new(source.file()?).map_err(|error| source.damaged(error))?;
    let metadata = file.metadata().file_metadata();
    let mut paths = HashSet::new();
    // The library would read the last of them for each, and not the ones that were weighed.
    if let Some(column) = metadata.schema_descr().columns().iter().find(|column| !paths.insert(column.path())) {
        let cause = format!("two columns are named `{}`", column.path().string());
        return Err(Diagnostic::new(cause, "rename or remove one of them").at(&source.name));
    }
    let (groups, total) = (0..file.num_row_groups(), metadata.num_rows().max(1).unsigned_abs());
    Ok(Box::new(Parquet { source, gauge: gauge.clone(), file, groups, group: None, done: 0, total }))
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
        let is_unknown = |codec| matches!(codec, Compression::BROTLI(_) | Compression::LZO);
        if group.metadata().columns().iter().any(|chunk| is_unknown(chunk.compression())) {
            let cause = format!("`{}` is compressed with Brotli or LZO, which ftc does not read", source.name);
            return Err(Diagnostic::new(cause, "write it again with Snappy or Zstandard"));
        }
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
        let mut columns = TreeBuilder::new()
            .with_batch_size(1)
            .build(group.metadata().schema_descr_ptr(), &group)
            .map_err(damaged)?;
        assembly::advance(&mut columns).map_err(damaged)?;
        Ok((columns, group.metadata().num_rows().cast_unsigned()))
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
        let row = assembly::row(self.source, columns, self.done)?;
        self.gauge.read.set((self.source.bytes as f64 * self.done as f64 / self.total as f64) as u64);
        Ok(Some((self.source.place(self.done), Content::Parsed(row))))
    }
}
