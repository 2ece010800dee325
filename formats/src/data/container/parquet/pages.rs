//! Gives the library a row group's pages, and holds each to the sizes that the file states.

use std::fs::File;
use std::io::BufReader;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use parquet::bloom_filter::Sbbf;
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::reader::{ChunkReader, Length, RowGroupReader, SerializedPageReader};
use parquet::record::reader::RowIter;
use parquet::schema::types::Type;

/// What the library holds for each value of a dictionary.
const ENTRY_BYTES: u64 = 32;
/// A page of this size is harmless, so it is read even if its writer understated the column's size.
const SMALL_PAGE_BYTES: i64 = 64 << 20;

pub struct RowGroup<'a> {
    pub file: File,
    pub metadata: &'a RowGroupMetaData,
    /// The sum, over the columns that are read, of the dictionary and the largest page so far.
    pub held: Arc<AtomicU64>,
}

impl RowGroupReader for RowGroup<'_> {
    fn metadata(&self) -> &RowGroupMetaData {
        self.metadata
    }

    fn num_columns(&self) -> usize {
        self.metadata.num_columns()
    }

    fn get_column_page_reader(&self, column: usize) -> Result<Box<dyn PageReader>> {
        let stated = self.metadata.column(column);
        let chunk = Chunk {
            file: self.file.try_clone()?,
            header: stated.byte_range().0.into(),
            most: stated.uncompressed_size().max(SMALL_PAGE_BYTES).unsigned_abs(),
        };
        let pages = SerializedPageReader::new(chunk.into(), stated, self.metadata.num_rows().try_into()?, None)?;
        Ok(Box::new(Pages { pages, held: self.held.clone(), largest: 0 }))
    }

    fn get_column_bloom_filter(&self, _: usize) -> Option<&Sbbf> {
        None
    }

    fn get_row_iter(&self, projection: Option<Type>) -> Result<RowIter<'_>> {
        RowIter::from_row_group(projection, self)
    }
}

fn overstated() -> ParquetError {
    ParquetError::General("a page claims more than it can hold".into())
}

/// One column's bytes.
struct Chunk {
    file: File,
    /// Where the next page's header starts.
    header: AtomicU64,
    most: u64,
}

impl Length for Chunk {
    fn len(&self) -> u64 {
        self.file.len()
    }
}

impl ChunkReader for Chunk {
    type T = BufReader<File>;

    fn get_read(&self, start: u64) -> Result<Self::T> {
        self.file.get_read(start)
    }

    /// The library calls this once for each page. It then allocates the size in the header, which it does not show.
    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        let (end, mut header) = (start + length as u64, [0; 8]);
        self.file.read_exact_at(&mut header, self.header.swap(end, Relaxed))?;
        // Three bytes for the page's kind and two tags, then twice its unpacked size in digits of 7 bits.
        let digits = header[3..].split_inclusive(|digit| *digit < 0x80).next().unwrap_or_default();
        let unpacked = digits.iter().rfold(0, |size, digit| size << 7 | u64::from(digit & 0x7f)) / 2;
        if unpacked > self.most || end > self.len() { Err(overstated()) } else { self.file.get_bytes(start, length) }
    }
}

struct Pages {
    pages: SerializedPageReader<Chunk>,
    held: Arc<AtomicU64>,
    largest: u64,
}

impl Iterator for Pages {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Result<Page>> {
        self.get_next_page().transpose()
    }
}

impl PageReader for Pages {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        while let Some(page) = self.pages.get_next_page()? {
            let (bytes, values) = (page.buffer().len() as u64, u64::from(page.num_values()));
            let more = match page {
                // A value takes at least a bit.
                Page::DictionaryPage { .. } if values / 8 > bytes => return Err(overstated()),
                Page::DictionaryPage { .. } => bytes + ENTRY_BYTES * values,
                // pyarrow writes pages with no values, which the library takes for the end of their column.
                _ if values == 0 => continue,
                _ => {
                    let more = bytes.saturating_sub(self.largest);
                    self.largest += more;
                    more
                }
            };
            self.held.fetch_add(more, Relaxed);
            return Ok(Some(page));
        }
        Ok(None)
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.pages.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.pages.skip_next_page()
    }
}
