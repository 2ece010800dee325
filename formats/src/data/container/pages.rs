//! Checks the sizes that a Parquet file's pages claim, since the library allocates whatever they say.
//!
//! It keeps the headers to itself, so they are read here too. They are structs of Thrift's compact protocol.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom};

use ftc_ir::Result;
use parquet::basic::Compression;
use parquet::file::metadata::ColumnChunkMetaData;

use super::Source;

/// Field numbers, from the page's header inwards.
const PLAIN_BYTES: &[i64] = &[2];
const STORED_BYTES: &[i64] = &[3];
const DICTIONARY_VALUES: &[i64] = &[7, 1];
/// The format's own headers have three levels.
const MOST_DEPTH: usize = 16;

pub fn check<'a>(source: &Source, chunks: impl Iterator<Item = &'a ColumnChunkMetaData>) -> Result<()> {
    let mut reader = Reader(BufReader::with_capacity(512, source.file()?));
    for chunk in chunks {
        reader.chunk(chunk, source.bytes).map_err(|error| source.unreadable(&error))?;
    }
    Ok(())
}

/// The most bytes that one stored byte can stand for.
const fn expansion(codec: Compression) -> u64 {
    match codec {
        Compression::UNCOMPRESSED => 1,
        Compression::SNAPPY => 22,
        Compression::LZ4 | Compression::LZ4_RAW => 255,
        Compression::GZIP(_) => 1032,
        Compression::ZSTD(_) => 1 << 15,
        // The library refuses these by name.
        Compression::LZO | Compression::BROTLI(_) => u64::MAX,
    }
}

fn invalid(fault: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, fault)
}

struct Reader(BufReader<File>);

impl Reader {
    fn chunk(&mut self, chunk: &ColumnChunkMetaData, file_bytes: u64) -> io::Result<()> {
        let place = [chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset()), chunk.compressed_size()];
        let (mut next, end) = match place.map(u64::try_from) {
            [Ok(start), Ok(bytes)] if start + bytes <= file_bytes => (start, start + bytes),
            _ => return Err(invalid("a column lies outside the file")),
        };
        while next < end {
            self.0.seek(SeekFrom::Start(next))?;
            let mut sizes = [0; 3];
            self.fields(&mut Vec::new(), &mut |field, number| {
                if let Some(at) = [PLAIN_BYTES, STORED_BYTES, DICTIONARY_VALUES].iter().position(|it| *it == field) {
                    sizes[at] = number.cast_unsigned();
                }
            })?;
            let [plain, stored, values] = sizes;
            next = self.0.stream_position()?.saturating_add(stored);
            let most = stored.saturating_mul(expansion(chunk.compression()));
            // A value takes at least a bit.
            if next > end || plain > most || values / 8 > plain.max(stored) {
                return Err(invalid("a page claims more than it can hold"));
            }
        }
        Ok(())
    }

    /// Reads a struct, and shows `each` its integers with the field numbers that lead to them.
    fn fields(&mut self, path: &mut Vec<i64>, each: &mut impl FnMut(&[i64], i64)) -> io::Result<()> {
        let mut field = 0i64;
        while let tag @ 1.. = self.byte()? {
            field = if tag >> 4 == 0 { self.integer()? } else { field.wrapping_add((tag >> 4).into()) };
            path.push(field);
            match tag & 0xf {
                1 | 2 => {}
                3 => self.0.seek_relative(1)?,
                4..=6 => each(path, self.integer()?),
                7 => self.0.seek_relative(8)?,
                8 => self.varint().and_then(|bytes| self.0.seek_relative(bytes.min(u32::MAX.into()) as i64))?,
                12 if path.len() < MOST_DEPTH => self.fields(path, each)?,
                _ => return Err(invalid("a page's header has a field of no known kind")),
            }
            path.pop();
        }
        Ok(())
    }

    fn byte(&mut self) -> io::Result<u8> {
        let mut byte = [0];
        self.0.read_exact(&mut byte).map(|()| byte[0])
    }

    fn varint(&mut self) -> io::Result<u64> {
        let mut number = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(invalid("a page's header has a number with no end"))
    }

    fn integer(&mut self) -> io::Result<i64> {
        self.varint().map(|zigzag| (zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed())
    }
}
