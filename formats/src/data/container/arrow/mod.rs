//! Arrow's streams, which `save_to_disk` writes, and its files, a batch at a time.

mod batches;

use std::rc::Rc;

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Float16Type, Float32Type, Float64Type, Int8Type, Int16Type, Int32Type, Int64Type, UInt8Type, UInt16Type,
    UInt32Type, UInt64Type,
};
use arrow_array::{Array, ArrayRef, StructArray, downcast_dictionary_array};
use arrow_data::ArrayData;
use arrow_schema::{DataType, Field};
use ftc_ir::Result;
use serde_json::Value;

use super::growth::Growth;
use super::{Content, Gauge, Place, Reading, Records, as_key, memory, opaque, without_nulls};
use batches::Batches;

struct Arrow<'a> {
    reading: Reading<'a>,
    gauge: Rc<Gauge>,
    batches: Batches<'a>,
    batch: StructArray,
    /// Rows read of the batch, and of the file.
    taken: usize,
    done: usize,
    growth: Growth<'a>,
}

pub fn open_stream<'a>(reading: Reading<'a>, gauge: &Rc<Gauge>) -> Result<Box<dyn Records<'a> + 'a>> {
    batches::of_stream(reading, gauge).map(|batches| reader(reading, gauge, batches))
}

pub fn open_file<'a>(reading: Reading<'a>, gauge: &Rc<Gauge>) -> Result<Box<dyn Records<'a> + 'a>> {
    batches::of_file(reading, gauge).map(|batches| reader(reading, gauge, batches))
}

/// The library's own counts take each buffer for the whole allocation that it is a slice of.
fn buffer_bytes(data: &ArrayData) -> usize {
    data.buffers().iter().map(|buffer| buffer.len()).chain(data.child_data().iter().map(buffer_bytes)).sum()
}

fn no_rows() -> StructArray {
    StructArray::new_empty_fields(0, None)
}

fn reader<'a>(reading: Reading<'a>, gauge: &Rc<Gauge>, batches: Batches<'a>) -> Box<dyn Records<'a> + 'a> {
    let growth = Growth::new(reading.source, 1);
    Box::new(Arrow { reading, gauge: gauge.clone(), batches, batch: no_rows(), taken: 0, done: 0, growth })
}

impl<'a> Records<'a> for Arrow<'a> {
    fn next(&mut self) -> Result<Option<(Place<'a>, Content)>> {
        self.reading.source.guarded(|| self.row())
    }
}

impl<'a> Arrow<'a> {
    fn row(&mut self) -> Result<Option<(Place<'a>, Content)>> {
        let source = self.reading.source;
        while self.taken == self.batch.len() {
            // So that two batches are never held.
            (self.batch, self.taken) = (no_rows(), 0);
            let Some((batch, stored)) = (self.batches.next)()? else { return Ok(None) };
            self.batch = batch.into();
            let unpacked = buffer_bytes(&self.batch.to_data());
            memory::check(source, "a batch", unpacked as u64)?;
            // A buffer grows by doubling.
            self.gauge.buffered.update(|most| most.max(2 * unpacked.max(stored as usize)));
        }
        self.growth = Growth::new(source, self.done + 1);
        let mut row = self.object(&self.batch, self.taken, |name| self.reading.needs(name))?;
        let names = self.batches.schema.fields().iter().map(|field| field.name());
        names.filter(|name| !self.reading.needs(name)).for_each(|name| row[name] = opaque());
        (self.taken, self.done) = (self.taken + 1, self.done + 1);
        Ok(Some((self.growth.place, Content::Parsed(row))))
    }

    fn value(&self, array: &dyn Array, at: usize) -> Result<Value> {
        let list = |field: &Field, items: ArrayRef| {
            self.growth.values(items.len())?;
            (0..items.len()).map(|item| self.of_field(field, &items, item)).collect::<Result<Value>>()
        };
        let text = |text: &str| self.growth.text(text).map(|()| Value::from(text));
        let binary = |bytes| str::from_utf8(bytes).map_or_else(|_| Ok(opaque()), text);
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
            DataType::Utf8 => text(array.as_string::<i32>().value(at))?,
            DataType::LargeUtf8 => text(array.as_string::<i64>().value(at))?,
            DataType::Utf8View => text(array.as_string_view().value(at))?,
            DataType::Binary => binary(array.as_binary::<i32>().value(at))?,
            DataType::LargeBinary => binary(array.as_binary::<i64>().value(at))?,
            DataType::List(field) => list(field, array.as_list::<i32>().value(at))?,
            DataType::LargeList(field) => list(field, array.as_list::<i64>().value(at))?,
            DataType::FixedSizeList(field, _) => list(field, array.as_fixed_size_list().value(at))?,
            DataType::Struct(_) => self.object(array.as_struct(), at, |_| true)?,
            DataType::Map(..) => {
                let entries = array.as_map().value(at);
                self.growth.values(entries.len())?;
                without_nulls((0..entries.len()).map(|entry| {
                    Ok((as_key(self.value(entries.column(0), entry)?), self.value(entries.column(1), entry)?))
                }))?
            }
            _ => downcast_dictionary_array!(
                array => array.key(at).map_or(Ok(Value::Null), |key| self.value(array.values(), key))?,
                _ => opaque(),
            ),
        })
    }

    fn object(&self, array: &StructArray, at: usize, is_needed: impl Fn(&str) -> bool) -> Result<Value> {
        self.growth.values(array.num_columns())?;
        without_nulls(array.fields().iter().zip(array.columns()).map(|(field, column)| {
            self.growth.text(field.name())?;
            let value = if is_needed(field.name()) { self.of_field(field, column, at)? } else { opaque() };
            Ok((field.name().clone(), value))
        }))
    }

    /// A field may say that its texts are JSON.
    fn of_field(&self, field: &Field, array: &dyn Array, at: usize) -> Result<Value> {
        match self.value(array, at)? {
            Value::String(json) if field.extension_type_name() == Some("arrow.json") => self.growth.json(&json),
            value => Ok(value),
        }
    }
}
