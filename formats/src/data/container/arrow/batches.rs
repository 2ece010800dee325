//! The batches of an Arrow stream or file, with only the columns that a record needs.

use std::io::Read;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use arrow_array::RecordBatch;
use arrow_ipc::reader::{FileDecoder, StreamReader, read_footer_length};
use arrow_ipc::{Block, MetadataVersion, convert, root_as_footer};
use arrow_schema::Schema;
use ftc_ir::Result;

use crate::data::container::{Gauge, Reading, memory};

/// Gives the next batch, and its size as stored.
type Next<'a> = Box<dyn FnMut() -> Result<Option<(RecordBatch, u64)>> + 'a>;

pub struct Batches<'a> {
    /// With the columns that are not read.
    pub schema: Schema,
    pub next: Next<'a>,
}

/// `None` where no column is needed, so that some column still vouches for a batch's count of rows.
fn projection(reading: Reading, schema: &Schema) -> Option<Vec<usize>> {
    let needed = (0..schema.fields().len()).filter(|&at| reading.needs(schema.field(at).name()));
    Some(Vec::from_iter(needed)).filter(|needed| !needed.is_empty())
}

pub fn of_stream<'a>(reading: Reading<'a>, gauge: &Rc<Gauge>) -> Result<Batches<'a>> {
    const MOST: u64 = memory::MOST_UNPACKED_BYTES + 1;
    let source = reading.source;
    let open = |gauge: &Rc<Gauge>, projection| {
        StreamReader::try_new(source.open(gauge)?.take(MOST), projection).map_err(|error| source.damaged(error))
    };
    let schema = Schema::clone(&open(&Rc::default(), None)?.schema());
    let mut stream = open(gauge, projection(reading, &schema))?;
    let next = move || {
        stream.get_mut().set_limit(MOST);
        let batch = stream.next();
        let stored = MOST - stream.get_ref().limit();
        memory::check(source, "a batch", stored)?;
        match batch {
            Some(batch) => Ok(Some((batch.map_err(|error| source.damaged(error))?, stored))),
            // The library takes a `.gz` or `.zst` file that is cut between two batches for a whole one.
            None => stream.get_mut().read(&mut [0]).map(|_| None).map_err(|error| source.unreadable(&error)),
        }
    };
    Ok(Batches { schema, next: Box::new(next) })
}

/// The library's `FileReader` would allocate any size that the footer states, so its decoder is fed from here.
pub fn of_file<'a>(reading: Reading<'a>, gauge: &Rc<Gauge>) -> Result<Batches<'a>> {
    const TAIL: usize = 10;
    let (source, file, gauge) = (reading.source, reading.source.file()?, gauge.clone());
    let (damaged, malformed) = (|error| source.damaged(error), || source.damaged("its footer is malformed"));
    let read = move |start: i64, bytes: i64| {
        if start < 0 || bytes < 0 || start.saturating_add(bytes).unsigned_abs() > source.bytes {
            return Err(source.damaged("its footer points outside it"));
        }
        memory::check(source, "a batch", bytes.unsigned_abs())?;
        let mut content = vec![0; bytes as usize];
        file.read_exact_at(&mut content, start.unsigned_abs()).map_err(|error| source.unreadable(&error))?;
        Ok(content)
    };
    let end = source.bytes as i64 - TAIL as i64;
    let tail = read(end, TAIL as i64)?.try_into().map_err(|_| malformed())?;
    let bytes = read_footer_length(tail).map_err(damaged)? as i64;
    let footer = read(end - bytes, bytes)?;
    let footer = root_as_footer(&footer).map_err(|_| malformed())?;
    let schema = convert::try_fb_to_schema(footer.schema().ok_or_else(malformed)?).map_err(damaged)?;
    // `V1` takes batches of any version: pyarrow's footer names the newest even above older ones.
    let mut decoder = FileDecoder::new(schema.clone().into(), MetadataVersion::V1);
    if let Some(needed) = projection(reading, &schema) {
        decoder = decoder.with_projection(needed);
    }
    let read =
        move |block: &Block| read(block.offset(), block.bodyLength().saturating_add(block.metaDataLength().into()));
    for block in footer.dictionaries().into_iter().flatten() {
        decoder.read_dictionary(block, &read(block)?.into()).map_err(damaged)?;
    }
    let mut blocks = Vec::from_iter(footer.recordBatches().ok_or_else(malformed)?.iter().copied()).into_iter();
    let next = move || {
        let Some(block) = blocks.next() else { return Ok(None) };
        let content = read(&block)?;
        let stored = content.len() as u64;
        gauge.read.set(block.offset().unsigned_abs());
        let batch = decoder.read_record_batch(&block, &content.into()).map_err(damaged)?;
        Ok(Some((batch.ok_or_else(malformed)?, stored)))
    };
    Ok(Batches { schema, next: Box::new(next) })
}
