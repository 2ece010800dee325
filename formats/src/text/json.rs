//! Python's `json.dumps`, which is the `tojson` of chat templates.

use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Error, State, Value};

use super::bounds::invalid;

/// The bytes that a unit of fuel pays for.
const BYTES_PER_FUEL: usize = 16;

/// As `json.dumps(value, ensure_ascii=False)`.
pub fn python_json(value: &serde_json::Value) -> String {
    let mut writer = Writer::new(None, None);
    // Without fuel to run out of, nothing fails.
    writer.value(&Value::from(Serde(value)), 0).map_or_else(|_| value.to_string(), |()| writer.text)
}

pub fn to_json(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let mut writer = Writer::new(Some(state), options.get::<Option<u8>>("indent")?.map(usize::from));
    writer.sorts_keys = options.get::<Option<bool>>("sort_keys")? == Some(true);
    writer.is_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    if let Some(separators) = options.get::<Option<Vec<String>>>("separators")? {
        [writer.comma, writer.colon] = separators.try_into().map_err(|_| invalid("`separators` must be a pair"))?;
    }
    options.assert_all_used()?;
    writer.value(value, 0).map(|()| writer.text)
}

struct Writer<'a> {
    /// It pays as the text grows, since a small value that holds another many times can spell a huge one.
    state: Option<&'a State<'a, 'a>>,
    indent: Option<usize>,
    comma: String,
    colon: String,
    sorts_keys: bool,
    is_ascii: bool,
    text: String,
}

impl<'a> Writer<'a> {
    fn new(state: Option<&'a State<'a, 'a>>, indent: Option<usize>) -> Self {
        let (comma, colon) = (if indent.is_some() { "," } else { ", " }.into(), ": ".into());
        Self { state, indent, comma, colon, sorts_keys: false, is_ascii: false, text: String::new() }
    }

    fn push(&mut self, piece: &str) -> Result<(), Error> {
        self.state.map_or(Ok(()), |state| state.consume_fuel(piece.len().div_ceil(BYTES_PER_FUEL) as u64))?;
        self.text += piece;
        Ok(())
    }

    fn line(&mut self, depth: usize) -> Result<(), Error> {
        self.indent.map_or(Ok(()), |width| self.push(&format!("\n{}", " ".repeat(width * depth))))
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        let quoted = serde_json::to_string(text).map_err(invalid)?;
        if !self.is_ascii {
            return self.push(&quoted);
        }
        quoted.encode_utf16().try_for_each(|unit| match unit {
            ..0x7f => self.push(char::from(unit as u8).encode_utf8(&mut [0])),
            _ => self.push(&format!("\\u{unit:04x}")),
        })
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = match value.kind() {
            ValueKind::Undefined | ValueKind::None => return self.push("null"),
            ValueKind::Bool => return self.push(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number if value.is_integer() => return self.push(&value.to_string()),
            ValueKind::Number => return self.push(&float(f64::try_from(value.clone())?)),
            ValueKind::String => return self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => false,
            ValueKind::Map => true,
            other => return Err(invalid(format!("`tojson` cannot write a value of type {other}"))),
        };
        let mut items: Box<dyn Iterator<Item = Value>> = Box::new(value.try_iter()?);
        if is_map && self.sorts_keys {
            let mut keys: Vec<_> = items.collect();
            keys.sort();
            items = Box::new(keys.into_iter());
        }
        self.push(if is_map { "{" } else { "[" })?;
        let mut is_empty = true;
        for item in items {
            if !std::mem::take(&mut is_empty) {
                self.push(&self.comma.clone())?;
            }
            self.line(depth + 1)?;
            if is_map {
                self.string(&item.to_string())?;
                self.push(&self.colon.clone())?;
            }
            self.value(&if is_map { value.get_item(&item)? } else { item }, depth + 1)?;
        }
        if !is_empty {
            self.line(depth)?;
        }
        self.push(if is_map { "}" } else { "]" })
    }
}

/// Python switches to an exponent at the same sizes as Rust, but gives it a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}").replace("inf", "Infinity");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
