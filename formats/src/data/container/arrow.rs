//! Arrow's streams, which `save_to_disk` writes, and its files, a batch at a time.

use std::io::BufReader;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Float16Type, Float32Type, Float64Type, Int8Type, Int16Type, Int32Type, Int64Type, UInt8Type, UInt16Type,
    UInt32Type, UInt64Type,
};
use arrow_array::{Array, ArrayRef, RecordBatch, StructArray, downcast_dictionary_array};
use arrow_ipc::reader::{FileReader, StreamReader, read_footer_length};
use arrow_schema::{ArrowError, DataType, Field};
use ftc_ir::Result;
use serde_json::Value;

use super::{Content, Gauge, Place, Records, Source, opaque, without_nulls};

struct Arrow<'a> {
    source: &'a Source,
    gauge: Rc<Gauge>,
    batches: Box<dyn Iterator<Item = Result<RecordBatch, ArrowError>>>,
    batch: StructArray,
    /// Rows read of the batch, and of the file.
    taken: usize,
    done: usize,
}

pub fn open_stream<'a>(source: &'a Source, gauge: &Rc<Gauge>) -> Result<Box<dyn Records<'a> + 'a>> {
    let batches = StreamReader::try_new(source.open(gauge)?, None).map_err(|error| source.damaged(error))?;
    Ok(reader(source, gauge, batches))
}

pub fn open_file<'a>(source: &'a Source, gauge: &Rc<Gauge>) -> Result<Box<dyn Records<'a> + 'a>> {
    check_footer(source)?;
    let batches = FileReader::try_new(BufReader::new(source.file()?), None).map_err(|error| source.damaged(error))?;
    let (share, meter) = (source.bytes / batches.num_batches().max(1) as u64, gauge.clone());
    Ok(reader(source, gauge, batches.inspect(move |_| meter.read.update(|read| read + share))))
}

/// The library allocates whatever a file's footer says that it and the batches take.
fn check_footer(source: &Source) -> Result<()> {
    let (file, mut tail) = (source.file()?, [0; 10]);
    let outside = || source.damaged("its footer points outside it");
    let before = |end: u64, bytes: usize| end.checked_sub(bytes as u64).ok_or_else(outside);
    let end = before(source.bytes, tail.len())?;
    file.read_exact_at(&mut tail, end).map_err(|error| source.unreadable(&error))?;
    let bytes = read_footer_length(tail).map_err(|error| source.damaged(error))?;
    let (start, mut footer) = (before(end, bytes)?, vec![0; bytes]);
    file.read_exact_at(&mut footer, start).map_err(|error| source.unreadable(&error))?;
    let footer = arrow_ipc::root_as_footer(&footer).map_err(|_| source.damaged("its footer is malformed"))?;
    let fits = |block: &arrow_ipc::Block| {
        let parts = [block.offset(), block.metaDataLength().into(), block.bodyLength()];
        parts.into_iter().try_fold(start, |room, part| room.checked_sub(part.try_into().ok()?)).is_some()
    };
    let mut blocks = [footer.recordBatches(), footer.dictionaries()].into_iter().flatten().flatten();
    blocks.all(fits).then_some(()).ok_or_else(outside)
}

fn reader<'a>(
    source: &'a Source,
    gauge: &Rc<Gauge>,
    batches: impl Iterator<Item = Result<RecordBatch, ArrowError>> + 'static,
) -> Box<dyn Records<'a> + 'a> {
    let batch = StructArray::new_empty_fields(0, None);
    Box::new(Arrow { source, gauge: gauge.clone(), batches: Box::new(batches), batch, taken: 0, done: 0 })
}

impl<'a> Records<'a> for Arrow<'a> {
    fn next(&mut self) -> Result<Option<(Place<'a>, Content)>> {
        self.source.guarded(|| self.row())
    }
}

impl<'a> Arrow<'a> {
    fn row(&mut self) -> Result<Option<(Place<'a>, Content)>> {
        while self.taken == self.batch.len() {
            let Some(batch) = self.batches.next() else { return Ok(None) };
            (self.batch, self.taken) = (batch.map_err(|error| self.source.damaged(error))?.into(), 0);
            // The next batch is read while this one is held.
            let bytes = self.batch.to_data().get_slice_memory_size().map_err(|error| self.source.damaged(error))?;
            self.gauge.buffered.update(|most| most.max(2 * bytes));
        }
        let row = self.value(&self.batch, self.taken)?;
        (self.taken, self.done) = (self.taken + 1, self.done + 1);
        Ok(Some((self.source.place(self.done), Content::Parsed(row))))
    }

    fn value(&self, array: &dyn Array, at: usize) -> Result<Value> {
        let list = |field: &Field, items: ArrayRef| {
            (0..items.len()).map(|item| self.of_field(field, &items, item)).collect::<Result<Value>>()
        };
        let text = |bytes| str::from_utf8(bytes).map_or_else(|_| opaque(), Value::from);
        Ok(match array.data_type() {
            _ if array.is_null(at) => Value::Null,
            DataType::Null => Value::Null,
            DataType::Boolean => array.as_boolean().value(at).into(),
            DataType::Int8 => array.as_primitive::<Int8Type>().value(at).into(),
            DataType::Int16 => array.as_primitive::<Int16Type>().value(at).into(),
            DataType::Int32 => array.as_primitive::<Int32Type>().value(at).into(),
            DataType::Int64 => array.as_primitive::<Int64Type>().value(at).into(),
            DataType::UInt8 => array.as_primitive::<UInt8Type>().value(at).into(),
            DataType::UInt16 => array.as_primitive::<UInt16Type>().value(at).into(),
            DataType::UInt32 => array.as_primitive::<UInt32Type>().value(at).into(),
            DataType::UInt64 => array.as_primitive::<UInt64Type>().value(at).into(),
            DataType::Float16 => array.as_primitive::<Float16Type>().value(at).to_f32().into(),
            DataType::Float32 => array.as_primitive::<Float32Type>().value(at).into(),
            DataType::Float64 => array.as_primitive::<Float64Type>().value(at).into(),
            DataType::Utf8 => array.as_string::<i32>().value(at).into(),
            DataType::LargeUtf8 => array.as_string::<i64>().value(at).into(),
            DataType::Utf8View => array.as_string_view().value(at).into(),
            DataType::Binary => text(array.as_binary::<i32>().value(at)),
            DataType::LargeBinary => text(array.as_binary::<i64>().value(at)),
            DataType::List(field) => list(field, array.as_list::<i32>().value(at))?,
            DataType::LargeList(field) => list(field, array.as_list::<i64>().value(at))?,
            DataType::FixedSizeList(field, _) => list(field, array.as_fixed_size_list().value(at))?,
            DataType::Struct(fields) => without_nulls(
                (fields.iter().zip(array.as_struct().columns()))
                    .map(|(field, column)| Ok((field.name().clone(), self.of_field(field, column, at)?))),
            )?,
            DataType::Map(..) => {
                let entries = array.as_map().value(at);
                without_nulls((0..entries.len()).map(|entry| {
                    let key = self.value(entries.column(0), entry)?;
                    let key = key.as_str().map_or_else(|| key.to_string(), str::to_owned);
                    Ok((key, self.value(entries.column(1), entry)?))
                }))?
            }
            _ => downcast_dictionary_array!(
                array => array.key(at).map_or(Ok(Value::Null), |key| self.value(array.values(), key))?,
                _ => opaque(),
            ),
        })
    }

    /// A field may say that its texts are JSON.
    fn of_field(&self, field: &Field, array: &dyn Array, at: usize) -> Result<Value> {
        match self.value(array, at)? {
            Value::String(json) if field.extension_type_name() == Some("arrow.json") => {
                serde_json::from_str(&json).map_err(|error| self.source.damaged(error))
            }
            value => Ok(value),
        }
    }
}
