//! The messages of an Arrow stream or file. The library's own readers would unpack a batch of any size.

use std::collections::HashMap;
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_ipc::reader::{read_dictionary, read_footer_length, read_record_batch};
use arrow_ipc::{CompressionType, root_as_footer, root_as_message};
use arrow_schema::SchemaRef;
use ftc_ir::Result;

use crate::data::container::memory::Part;
use crate::data::container::{Gauge, MOST_RECORD_BYTES, Source};

/// It stands before a message's length.
const MARKER: [u8; 4] = [0xff; 4];

enum Input {
    Stream(Box<dyn Read>),
    /// Where the messages to come start, the last first.
    File(std::fs::File, Vec<u64>),
}

pub struct Batches<'a> {
    source: &'a Source,
    gauge: Rc<Gauge>,
    input: Input,
    schema: Option<SchemaRef>,
    dictionaries: HashMap<i64, ArrayRef>,
}

impl<'a> Batches<'a> {
    pub fn of_stream(source: &'a Source, gauge: &Rc<Gauge>) -> Result<Self> {
        let input = Input::Stream(source.open(gauge)?);
        Ok(Self { source, gauge: gauge.clone(), input, schema: None, dictionaries: HashMap::new() })
    }

    pub fn of_file(source: &'a Source, gauge: &Rc<Gauge>) -> Result<Self> {
        let (mut file, mut tail) = (source.file()?, [0; 10]);
        let (outside, unreadable) = (|| source.damaged("its footer points outside it"), |e| source.unreadable(&e));
        let end = source.bytes.checked_sub(tail.len() as u64).ok_or_else(outside)?;
        file.read_exact_at(&mut tail, end).map_err(unreadable)?;
        let bytes = read_footer_length(tail).map_err(|error| source.damaged(error))? as u64;
        file.seek(SeekFrom::Start(end.checked_sub(bytes).ok_or_else(outside)?)).map_err(unreadable)?;
        let footer = read(&Part(source, "the footer"), &mut file, bytes)?;
        let malformed = || source.damaged("its footer is malformed");
        let footer = root_as_footer(&footer).map_err(|_| malformed())?;
        let schema = Some(schema(source, footer.schema().ok_or_else(malformed)?)?);
        let blocks = footer.dictionaries().into_iter().chain([footer.recordBatches().ok_or_else(malformed)?]).flatten();
        let starts = blocks.map(|block| u64::try_from(block.offset()).ok().filter(|start| *start < end - bytes));
        let input = Input::File(file, starts.rev().collect::<Option<_>>().ok_or_else(outside)?);
        Ok(Self { source, gauge: gauge.clone(), input, schema, dictionaries: HashMap::new() })
    }

    pub fn next(&mut self) -> Result<Option<RecordBatch>> {
        let (source, part) = (self.source, Part(self.source, "a batch"));
        let (damaged, malformed) = (|error| source.damaged(error), || source.damaged("a message is malformed"));
        while let Some((header, input)) = self.header()? {
            let message = root_as_message(&header).map_err(|_| malformed())?;
            let body = read(&part, input, message.bodyLength().try_into().map_err(|_| malformed())?)?;
            let (dictionary, version) = (message.header_as_dictionary_batch(), message.version());
            let Some(known) = self.schema.clone() else {
                self.schema = Some(schema(source, message.header_as_schema().ok_or_else(malformed)?)?);
                continue;
            };
            let batch = dictionary.map_or(message.header_as_record_batch(), |it| it.data()).ok_or_else(malformed)?;
            let unpacked =
                unpacked_bytes(batch, &body).ok_or_else(|| source.damaged("a batch claims more than it holds"))?;
            let kept = self.dictionaries.values().map(|values| values.to_data().get_slice_memory_size());
            let bytes = unpacked.saturating_add(kept.sum::<Result<usize, _>>().map_err(damaged)? as u64);
            // A buffer grows by doubling.
            part.admit(bytes, 2)?;
            self.gauge.buffered.update(|most| most.max(2 * bytes as usize));
            let (body, dictionaries) = (body.into(), &mut self.dictionaries);
            match dictionary {
                Some(values) => read_dictionary(&body, values, &known, dictionaries, &version).map_err(damaged)?,
                None => {
                    return read_record_batch(&body, batch, known, dictionaries, None, &version)
                        .map(Some)
                        .map_err(damaged);
                }
            }
        }
        Ok(None)
    }

    /// The next message's header, and where its body follows.
    fn header(&mut self) -> Result<Option<(Vec<u8>, &mut dyn Read)>> {
        let (source, is_stream) = (self.source, matches!(self.input, Input::Stream(_)));
        let unreadable = |error| source.unreadable(&error);
        let input: &mut dyn Read = match &mut self.input {
            Input::Stream(stream) => stream,
            Input::File(file, starts) => {
                let Some(start) = starts.pop() else { return Ok(None) };
                self.gauge.read.set(file.seek(SeekFrom::Start(start)).map_err(unreadable)?);
                file
            }
        };
        let mut length = [0; 4];
        // A stream may end between messages without saying so.
        if input.read(&mut length[..1]).map_err(unreadable)? == 1 {
            input.read_exact(&mut length[1..]).map_err(unreadable)?;
        }
        if length == MARKER {
            input.read_exact(&mut length).map_err(unreadable)?;
        }
        match u32::from_le_bytes(length) {
            0 if is_stream => Ok(None),
            bytes => Ok(Some((read(&Part(source, "a batch's header"), input, bytes.into())?, input))),
        }
    }
}

fn schema(source: &Source, schema: arrow_ipc::Schema) -> Result<SchemaRef> {
    if !schema.endianness().equals_to_target_endianness() {
        return Err(source.damaged("it is big-endian"));
    }
    arrow_ipc::convert::try_fb_to_schema(schema).map(SchemaRef::new).map_err(|error| source.damaged(error))
}

/// It allocates only as the bytes arrive.
fn read(part: &Part, input: &mut dyn Read, bytes: u64) -> Result<Vec<u8>> {
    part.check_limit(bytes)?;
    let mut content = Vec::new();
    match input.take(bytes).read_to_end(&mut content) {
        Ok(found) if found as u64 == bytes => Ok(content),
        Ok(_) => Err(part.0.damaged("it ends within a message")),
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Err(part.no_room(bytes)),
        Err(error) => Err(part.0.unreadable(&error)),
    }
}

/// Of all a batch's buffers, which may overlap. `None` if the body cannot hold what the batch says.
fn unpacked_bytes(batch: arrow_ipc::RecordBatch, body: &[u8]) -> Option<u64> {
    // The most bytes that one stored byte can stand for.
    let expansion = batch.compression().map(|it| if it.codec() == CompressionType::ZSTD { 1 << 15 } else { 255 });
    let mut total = 0u64;
    for buffer in batch.buffers()? {
        let stored = body.get(buffer.offset().try_into().ok()?..)?.get(..buffer.length().try_into().ok()?)?;
        // A compressed buffer starts with its plain length, which is -1 if compressing did not pay.
        let claimed = expansion.and(stored.first_chunk()).and_then(|it| i64::from_le_bytes(*it).try_into().ok());
        let bytes = Some(claimed.unwrap_or(stored.len() as u64));
        total = total.saturating_add(bytes.filter(|bytes| *bytes <= stored.len() as u64 * expansion.unwrap_or(1))?);
    }
    // A value takes at least a bit. Only nulls take none, and the library may make a bit for each of those.
    let most_values = total.saturating_mul(8).saturating_add(MOST_RECORD_BYTES as u64);
    batch.nodes()?.iter().all(|node| node.length().cast_unsigned() <= most_values).then_some(total)
}
