//! Puts a row together from the library's tree of column readers.
//!
//! The library's own way follows a list's first column and trusts the others to keep step, so that one row can swallow
//! any number of theirs. Here each value must have the repetition level that its place in the row implies.

use std::slice;

use ftc_ir::Result;
use parquet::basic::ConvertedType;
use parquet::record::Field;
use parquet::record::reader::Reader;
use serde_json::Value;

use crate::data::container::growth::Growth;
use crate::data::container::{Source, as_key, opaque, without_nulls};
use crate::files::Object;

/// Reads the next row of `columns`, which has this `number` in the file.
pub fn row(source: &Source, columns: &mut Reader, number: usize) -> Result<Value> {
    let assembly = Assembly { source, growth: Growth::new(source, number) };
    let row = assembly.value(columns, 0)?;
    assembly.check_step(columns, 0).map(|()| row)
}

/// Moves each column to its next value.
pub fn advance(reader: &mut Reader) -> parquet::errors::Result<()> {
    match reader {
        Reader::PrimitiveReader(_, column) => column.read_next().map(drop),
        _ => parts(reader).try_for_each(advance),
    }
}

fn parts(reader: &mut Reader) -> impl Iterator<Item = &mut Reader> {
    let (first, last): (&mut [Reader], _) = match reader {
        Reader::PrimitiveReader(..) => (&mut [], None),
        Reader::GroupReader(.., fields) => (fields, None),
        Reader::OptionReader(_, inner) | Reader::RepeatedReader(.., inner) => (slice::from_mut(inner), None),
        Reader::KeyValueReader(.., keys, values) => (slice::from_mut(keys), Some(&mut **values)),
    };
    first.iter_mut().chain(last)
}

/// The definition and the repetition level of the first column's next value.
fn levels(reader: &mut Reader) -> Option<(i16, i16)> {
    match reader {
        Reader::PrimitiveReader(_, column) => {
            column.has_next().then(|| (column.current_def_level(), column.current_rep_level()))
        }
        _ => levels(parts(reader).next()?),
    }
}

fn name(reader: &Reader) -> &str {
    match reader {
        Reader::OptionReader(_, inner) => name(inner),
        Reader::GroupReader(field, ..) => field.as_ref().map_or("", |field| field.name()),
        Reader::PrimitiveReader(field, _) | Reader::RepeatedReader(field, ..) | Reader::KeyValueReader(field, ..) => {
            field.name()
        }
    }
}

struct Assembly<'a> {
    source: &'a Source,
    growth: Growth<'a>,
}

impl Assembly<'_> {
    fn value(&self, reader: &mut Reader, repetition: i16) -> Result<Value> {
        let (definition, _) = levels(reader).ok_or_else(|| self.source.damaged("a column ends before its rows do"))?;
        match reader {
            Reader::OptionReader(null, inner) if definition > *null => self.value(inner, repetition),
            Reader::OptionReader(..) => self.pass(reader, repetition).map(|()| Value::Null),
            // The library has no value for one.
            Reader::PrimitiveReader(kind, _) if kind.get_basic_info().converted_type() == ConvertedType::INTERVAL => {
                self.pass(reader, repetition).map(|()| opaque())
            }
            Reader::PrimitiveReader(kind, column) => {
                let is_json = kind.get_basic_info().converted_type() == ConvertedType::JSON;
                let field = column.current_value().map_err(|error| self.source.damaged(error))?;
                self.pass(reader, repetition)?;
                self.scalar(field, is_json)
            }
            Reader::GroupReader(.., fields) => {
                self.growth.values(1)?;
                without_nulls(fields.iter_mut().map(|field| {
                    self.growth.text(name(field))?;
                    Ok((name(field).to_owned(), self.value(field, repetition)?))
                }))
            }
            Reader::RepeatedReader(_, empty, ..) if definition <= *empty => {
                self.pass(reader, repetition).map(|()| Value::Array(Vec::new()))
            }
            Reader::RepeatedReader(_, _, outer, item) => {
                self.items(item, repetition, *outer, |item, repetition| self.value(item, repetition)).map(Value::Array)
            }
            Reader::KeyValueReader(_, empty, ..) if definition <= *empty => {
                self.pass(reader, repetition).map(|()| Value::Object(Object::new()))
            }
            Reader::KeyValueReader(_, _, outer, keys, values) => {
                let entries = self.items(keys, repetition, *outer, |keys, repetition| {
                    Ok((as_key(self.value(keys, repetition)?), self.value(values, repetition)?))
                })?;
                without_nulls(entries.into_iter().map(Ok))
            }
        }
    }

    /// Of a list that is not empty, and that ends before a value whose repetition level is `outer` or less.
    fn items<T>(
        &self,
        reader: &mut Reader,
        repetition: i16,
        outer: i16,
        mut read: impl FnMut(&mut Reader, i16) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.growth.values(1)?;
        let mut items = vec![read(reader, repetition)?];
        while levels(reader).is_some_and(|(_, next)| next > outer) {
            items.push(read(reader, outer + 1)?);
        }
        Ok(items)
    }

    /// Moves past a value that has one entry in each of its columns.
    fn pass(&self, reader: &mut Reader, repetition: i16) -> Result<()> {
        self.growth.values(1)?;
        self.check_step(reader, repetition)?;
        advance(reader).map_err(|error| self.source.damaged(error))
    }

    /// A column that has ended counts as being at the start of a row.
    fn check_step(&self, reader: &mut Reader, repetition: i16) -> Result<()> {
        match reader {
            Reader::PrimitiveReader(_, column) if column.current_rep_level() != repetition => {
                Err(self.source.damaged("the fields of a list disagree on where its rows start").at(self.growth.place))
            }
            _ => parts(reader).try_for_each(|part| self.check_step(part, repetition)),
        }
    }

    fn scalar(&self, field: Field, is_json: bool) -> Result<Value> {
        Ok(match field {
            Field::Null => Value::Null,
            Field::Bool(value) => value.into(),
            Field::Byte(number) => number.into(),
            Field::Short(number) => number.into(),
            Field::Int(number) => number.into(),
            Field::Long(number) => number.into(),
            Field::UByte(number) => number.into(),
            Field::UShort(number) => number.into(),
            Field::UInt(number) => number.into(),
            Field::ULong(number) => number.into(),
            Field::Float16(number) => number.to_f32().into(),
            Field::Float(number) => number.into(),
            Field::Double(number) => number.into(),
            Field::Str(text) => {
                self.growth.text(&text)?;
                if is_json { self.growth.json(&text)? } else { text.into() }
            }
            Field::Bytes(bytes) => match str::from_utf8(bytes.data()) {
                Ok(text) => self.growth.text(text).map(|()| text.into())?,
                Err(_) => opaque(),
            },
            _ => opaque(),
        })
    }
}
