//! Turns the library's rows into JSON values.

use ftc_ir::Result;
use parquet::basic::ConvertedType;
use parquet::record::Field;
use parquet::schema::types::Type;
use serde_json::Value;

use crate::data::container::growth::Growth;
use crate::data::container::{as_key, opaque, without_nulls};

/// `kind` is the field's part of the schema, which alone says whether a text is JSON.
pub fn json(field: &Field, mut kind: &Type, growth: &Growth) -> Result<Value> {
    // Writers wrap a list's items in one group or two, so only a group of several fields picks a branch.
    while kind.is_group() && kind.get_fields().len() == 1 {
        kind = &kind.get_fields()[0];
    }
    let branch = |at: usize, field| json(field, &kind.get_fields()[at], growth);
    growth.values(1)?;
    Ok(match field {
        Field::Null => Value::Null,
        Field::Bool(value) => (*value).into(),
        Field::Byte(number) => (*number).into(),
        Field::Short(number) => (*number).into(),
        Field::Int(number) => (*number).into(),
        Field::Long(number) => (*number).into(),
        Field::UByte(number) => (*number).into(),
        Field::UShort(number) => (*number).into(),
        Field::UInt(number) => (*number).into(),
        Field::ULong(number) => (*number).into(),
        Field::Float16(number) => number.to_f32().into(),
        Field::Float(number) => (*number).into(),
        Field::Double(number) => (*number).into(),
        Field::Str(text) if kind.get_basic_info().converted_type() == ConvertedType::JSON => {
            growth.text(text).and_then(|()| growth.json(text))?
        }
        Field::Str(text) => growth.text(text).map(|()| text.as_str().into())?,
        Field::Bytes(bytes) => match str::from_utf8(bytes.data()) {
            Ok(text) => growth.text(text).map(|()| text.into())?,
            Err(_) => opaque(),
        },
        Field::ListInternal(list) => {
            list.elements().iter().map(|item| json(item, kind, growth)).collect::<Result<_>>()?
        }
        Field::MapInternal(map) => {
            without_nulls(map.entries().iter().map(|(key, value)| Ok((as_key(branch(0, key)?), branch(1, value)?))))?
        }
        Field::Group(row) => without_nulls(row.get_column_iter().enumerate().map(|(at, (name, field))| {
            growth.text(name)?;
            Ok((name.clone(), if row.len() == 1 { json(field, kind, growth)? } else { branch(at, field)? }))
        }))?,
        _ => opaque(),
    })
}
