//! Checks the sizes that a Parquet column's pages claim. The library keeps their headers to itself.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;

use parquet::basic::{Compression, Encoding};
use parquet::file::metadata::ColumnChunkMetaData;

use super::invalid;
use super::thrift::{self, Item};
use crate::data::container::BUFFER_BYTES;

/// What the library holds for each value of a dictionary, and of a page that codes lengths as differences.
const ENTRY_BYTES: u64 = 32;
const LENGTHS_BYTES: u64 = 8;
/// The first bits of an extension to Brotli, for which the library would allocate up to 1 GiB.
const BROTLI_LARGE_WINDOW: u8 = 0x11;

/// The pages of one column in one row group.
pub struct Pages {
    codec: Compression,
    pages: Vec<Page>,
}

#[derive(Default)]
struct Page {
    /// In the file, without the header.
    place: Range<u64>,
    plain: u64,
    /// The bytes at its start that are never compressed.
    levels: [u64; 2],
    values: u64,
    dictionary_values: u64,
    has_lengths: bool,
}

/// The most bytes that one stored byte can stand for.
const fn expansion(codec: Compression) -> u64 {
    match codec {
        Compression::UNCOMPRESSED => 1,
        Compression::SNAPPY => 22,
        Compression::LZ4 | Compression::LZ4_RAW => 255,
        Compression::GZIP(_) => 1032,
        Compression::ZSTD(_) => 1 << 15,
        // LZO is refused by name, and Brotli has no useful bound.
        Compression::LZO | Compression::BROTLI(_) => u64::MAX,
    }
}

/// The library would cut a larger one down to 32 bits.
fn size(number: i64) -> io::Result<u64> {
    let size = i32::try_from(number).ok().and_then(|size| size.try_into().ok());
    size.ok_or_else(|| invalid("a page has a size out of range"))
}

impl Page {
    fn read(file: &mut BufReader<File>) -> io::Result<Self> {
        const WITH_LENGTHS: [u64; 2] = [Encoding::DELTA_LENGTH_BYTE_ARRAY as u64, Encoding::DELTA_BYTE_ARRAY as u64];
        let (mut page, mut stored) = (Self::default(), 0);
        // Field 5 is the header of a data page, 7 that of a dictionary, and 8 that of a data page of version 2.
        thrift::walk(file, &mut |path, item| {
            match (path, item) {
                ([2], Item::Integer(bytes)) => page.plain = size(bytes)?,
                ([3], Item::Integer(bytes)) => stored = size(bytes)?,
                ([5 | 8, 1], Item::Integer(count)) => page.values = page.values.max(size(count)?),
                ([7, 1], Item::Integer(count)) => page.dictionary_values = size(count)?,
                ([5, 2] | [8, 4], Item::Integer(code)) => page.has_lengths |= WITH_LENGTHS.contains(&size(code)?),
                ([8, field @ (5 | 6)], Item::Integer(bytes)) => page.levels[*field as usize - 5] = size(bytes)?,
                ([1 | 4] | [5, 3 | 4] | [7, 2] | [8, 2 | 3], Item::Integer(_)) | ([5..=8], Item::Struct) => {}
                // The library goes by a field's number alone, and so would read other sizes than these.
                ([1..=8] | [5, 1..=4] | [7, 1 | 2] | [8, 1..=6], _) => {
                    return Err(invalid("a page has a malformed header"));
                }
                _ => {}
            }
            Ok(())
        })?;
        let start = file.stream_position()?;
        Ok(Self { place: start..start + stored, ..page })
    }

    fn stored(&self) -> u64 {
        self.place.end - self.place.start
    }

    fn bytes(&self) -> u64 {
        let lengths = if self.has_lengths { LENGTHS_BYTES * self.values } else { 0 };
        self.plain.max(self.stored()) + ENTRY_BYTES * self.dictionary_values + lengths
    }
}

impl Pages {
    pub fn read(file: &mut BufReader<File>, file_bytes: u64, chunk: &ColumnChunkMetaData) -> io::Result<Self> {
        let place = [chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset()), chunk.compressed_size()];
        let (mut next, end) = match place.map(u64::try_from) {
            [Ok(start), Ok(bytes)] if start + bytes <= file_bytes => (start, start + bytes),
            _ => return Err(invalid("a column lies outside the file")),
        };
        let (codec, mut pages) = (chunk.compression(), Vec::new());
        while next < end {
            file.seek(SeekFrom::Start(next))?;
            let page = Page::read(file)?;
            next = page.place.end;
            let most = page.stored().saturating_mul(expansion(codec));
            // A value takes at least a bit.
            if next > end || page.plain > most || page.dictionary_values / 8 > page.plain.max(page.stored()) {
                return Err(invalid("a page claims more than it can hold"));
            }
            pages.push(page);
        }
        Ok(Self { codec, pages })
    }

    /// Of the dictionary and the largest other page, unpacked.
    pub fn bytes_at_once(&self) -> u64 {
        let sizes = |is_dictionary| {
            self.pages.iter().filter(move |page| (page.dictionary_values > 0) == is_dictionary).map(Page::bytes)
        };
        sizes(true).fold(sizes(false).max().unwrap_or(0), u64::saturating_add)
    }

    /// Whether a page codes the lengths of its values as differences.
    pub fn have_lengths(&self) -> bool {
        self.pages.iter().any(|page| page.has_lengths)
    }

    /// The library inflates gzip, Brotli and the LZ4 frames of old writers, to their end whatever the header says.
    pub fn check_inflation(&self, file: &mut BufReader<File>) -> io::Result<()> {
        for page in &self.pages {
            let levels = page.stored().min(page.levels.iter().sum());
            file.seek(SeekFrom::Start(page.place.start + levels))?;
            let mut stored = file.by_ref().take(page.stored() - levels);
            let plain: Box<dyn Read> = match self.codec {
                Compression::GZIP(_) => Box::new(flate2::bufread::MultiGzDecoder::new(stored)),
                Compression::LZ4 => Box::new(lz4_flex::frame::FrameDecoder::new(stored)),
                Compression::BROTLI(_) => {
                    if stored.fill_buf()?.first().is_some_and(|byte| byte & 0x7f == BROTLI_LARGE_WINDOW) {
                        return Err(invalid("a page asks for a larger window than Brotli has"));
                    }
                    Box::new(brotli::Decompressor::new(stored, BUFFER_BYTES))
                }
                _ => return Ok(()),
            };
            // Any other fault is the library's to find.
            if io::copy(&mut plain.take(page.plain + 1), &mut io::sink()).is_ok_and(|bytes| bytes > page.plain) {
                return Err(invalid("a page inflates to more than it claims"));
            }
        }
        Ok(())
    }
}
