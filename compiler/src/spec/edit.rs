//! The fields of a spec's text: lists them, or sets one and leaves the rest as it was written.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use ftc_ir::{Diagnostic, Result};
use ron::error::Error;
use ron::value::RawValue;
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

use super::Spec;
use super::parse::{TAKE_SETTINGS, check_size, explain, read};
use super::text::compact;

/// The text of each field of a table, or of a choice with settings.
struct Fields<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("fields in parentheses")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Self)
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    /// `Lora()` reads as an empty tuple, and `ron` refuses a tuple that is left unread.
    fn visit_seq<A: SeqAccess<'de>>(self, _: A) -> Result<Self, A::Error> {
        Ok(self)
    }
}

/// Each field that `text` sets, by its path, with its value in a form that layout and comments do not change. A choice
/// with settings stands for its name, and its settings are fields of their own.
pub fn fields(text: &str) -> BTreeMap<String, String> {
    let (mut found, mut pending) =
        (BTreeMap::new(), vec![(String::new(), compact(text.trim_start_matches('\u{feff}')))]);
    while let Some((path, value)) = pending.pop() {
        let is_table = path.is_empty() || value.ends_with(')');
        let inner = ron::from_str(&value).ok().filter(|_| is_table).map_or(Vec::new(), |Fields(inner)| inner);
        let own = if inner.is_empty() { value.trim_end_matches("()") } else { value.split('(').next().unwrap_or("") };
        if !path.is_empty() && !own.is_empty() {
            found.insert(path.clone(), own.to_owned());
        }
        let dot = if path.is_empty() { "" } else { "." };
        pending.extend(inner.iter().map(|(name, value)| (format!("{path}{dot}{name}"), value.get_ron().to_owned())));
    }
    found
}

/// What a field that the text leaves out stands for, where a path leads through it.
fn unwritten(field: &str) -> &'static str {
    match field {
        "adapter" => "Lora()",
        "train.optimizer" => "AdamW()",
        "quantize" => "Off",
        "objective" => "Sft",
        "sharding.strategy" => "Auto",
        _ => "()",
    }
}

/// `text`, which parses, with the field at a path such as `train.optimizer.lr` set to `value`, which is RON; and
/// the spec that it then is.
pub fn set(text: &str, field: &str, value: &str) -> Result<(String, Spec)> {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    if !field.split('.').all(is_name) {
        return Err(Diagnostic::new(format!("`{field}` is not the path of a field"), "write it as in `train.clip`"));
    }
    let value = RawValue::from_ron(value).map_err(|error| {
        let remedy = "write one value as a spec file has it, such as `Bf16` or `Lora(rank: 8)`";
        Diagnostic::new(format!("cannot read the value `{value}`: {}", error.code), remedy).in_field(field)
    })?;
    let value = value.trim().get_ron();
    let text = set_within(text.trim_start_matches('\u{feff}'), field, 0, value)?;
    check_size(&text).map_err(|error| error.in_field(field))?;
    let spec = read(&text).map_err(|error| {
        let cause = format!("`{field}` cannot be `{value}`: {}", error.code);
        match error.code {
            Error::NoSuchStructField { .. } | Error::NoSuchEnumVariant { .. } => explain(&error, ""),
            _ if TAKE_SETTINGS.contains(&value) => explain(&error, value),
            Error::ExpectedIdentifier => {
                Diagnostic::new(cause, r#"a choice is not text: write `Setting::ron("Name")`"#)
            }
            _ => Diagnostic::new(cause, "give a value of the field's type"),
        }
        .in_field(field)
    })?;
    Ok((text, spec))
}

/// `table` is the value of the path `field[..start]`.
fn set_within(table: &str, field: &str, start: usize, value: &str) -> Result<String> {
    let end = field[start..].find('.').map_or(field.len(), |dot| start + dot);
    let name = &field[start..end];
    let Some(Fields(fields)) = ron::from_str(table).ok().filter(|_| start == 0 || table.ends_with(')')) else {
        let outer = &field[..start.saturating_sub(1)];
        let cause = format!("`{outer}` is `{table}`, which has no field `{name}`");
        return Err(Diagnostic::new(cause, format!("set `{outer}` itself")).in_field(field));
    };
    let span = |value: &RawValue| -> Range<usize> {
        let text = value.trim().get_ron();
        let offset = text.as_ptr().addr() - table.as_ptr().addr();
        offset..offset + text.len()
    };
    let replaced = |old| if end == field.len() { Ok(value.to_owned()) } else { set_within(old, field, end + 1, value) };
    let (place, new) = match (fields.iter().find(|(key, _)| key == name), fields.last()) {
        (Some((_, old)), _) => (span(old), replaced(&table[span(old)])?),
        (None, last) => {
            let (at, comma) = last.map_or((table.len() - 1, ""), |(_, last)| (span(last).end, ", "));
            (at..at, format!("{comma}{name}: {}", replaced(unwritten(&field[..end]))?))
        }
    };
    Ok([&table[..place.start], &new, &table[place.end..]].concat())
}
