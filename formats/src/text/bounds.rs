//! Bounds the values that a template builds.
//!
//! Fuel pays for instructions and for new bytes. It does not see a value that holds another twice, or holds itself:
//! a few steps then make one that takes forever to compare or print, or overflows the stack when it is dropped. So
//! each value is walked, for fuel, where it is built or given a name.

use minijinja::machinery::{Instruction, Instructions};
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, State, Value};

/// Past what a record can have.
const MOST_DEPTH: usize = 140;
/// Of the texts in one value, each counted as often as it is held.
const MOST_BYTES: usize = 128 << 20;
/// The library's own rate.
const BYTES_PER_FUEL: u64 = 64;
/// Filters that no template can spell.
const CHECK: &str = "<check>";
const COPY: &str = "<copy>";

pub fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

pub fn add_filters(environment: &mut Environment) {
    environment.add_filter(CHECK, |state: &State, value: Value| walk(state, &value, 0, &mut 0).map(|()| value));
    // What a namespace holds outlives a loop's turn, so it could wrap itself in one lazy view after another.
    environment
        .add_filter(COPY, |state: &State, value: Value| walk(state, &value, 1, &mut 0).and_then(|()| copy(value)));
}

/// Python's methods. The library has fuel pay for the text of all but `format`, so that is paid for here, beforehand.
pub fn python_method(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    if let ("format", Some(pattern)) = (method, value.as_str()) {
        let longest = arguments.iter().map(|argument| argument.to_string().len()).max().unwrap_or(0);
        // A field ends with its width and precision, then perhaps a letter.
        let ends = pattern.split('}').map(|field| field.strip_suffix(char::is_alphabetic).unwrap_or(field));
        let bytes = ends.fold(0u64, |sum, field| {
            let sizes = field.trim_end_matches('%').rsplit(|c: char| !c.is_ascii_digit() && !".,_".contains(c)).next();
            let sizes = sizes.unwrap_or_default().split(['.', ',', '_']).filter_map(|size| size.parse().ok());
            sizes.chain([longest as u64, field.len() as u64]).fold(sum, u64::saturating_add)
        });
        state.consume_fuel(bytes / BYTES_PER_FUEL)?;
    }
    minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)
}

/// Replaces each instruction that builds or names a value by a jump to a checked form of it after the program's end,
/// so that all other jumps keep their targets.
pub fn instrument(program: &mut Instructions) {
    use Instruction::{ApplyFilter, BuildList, BuildMap, BuildTuple, Jump, Mul, SetAttr, StoreLocal, Swap};
    let filter = |name| ApplyFilter(name, Some(1), !0);
    let end = program.add(Jump(u32::MAX));
    for at in 0..end {
        let checked = match program.get(at).cloned() {
            Some(build @ (BuildList(_) | BuildTuple(_) | BuildMap(_) | Mul)) => vec![build, filter(CHECK)],
            Some(store @ StoreLocal(_)) => vec![filter(CHECK), store],
            Some(store @ SetAttr(_)) => vec![Swap, filter(COPY), Swap, store],
            _ => continue,
        };
        let line = program.get_line(at).unwrap_or(0) as u16;
        let added: Vec<_> =
            checked.into_iter().chain([Jump(at + 1)]).map(|it| program.add_with_line(it, line)).collect();
        if let Some(original) = program.get_mut(at) {
            *original = Jump(added[0]);
        }
    }
}

fn is_container(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map)
}

fn walk(state: &State, value: &Value, depth: usize, bytes: &mut usize) -> Result<(), Error> {
    *bytes += value.as_str().map_or(0, str::len);
    if depth > MOST_DEPTH || *bytes > MOST_BYTES {
        return Err(invalid("a value is nested too deeply, or is too large"));
    }
    if !is_container(value) {
        return Ok(());
    }
    // A namespace alone can change after it was checked.
    if depth > 0 && value.as_object().is_some_and(|object| object.type_name().ends_with("::Namespace")) {
        return Err(invalid("a namespace cannot be put into another value"));
    }
    for item in value.try_iter()? {
        state.consume_fuel(1)?;
        walk(state, &item, depth + 1, bytes)?;
        if value.kind() == ValueKind::Map {
            walk(state, &value.get_item(&item)?, depth + 1, bytes)?;
        }
    }
    Ok(())
}

fn copy(value: Value) -> Result<Value, Error> {
    if !is_container(&value) {
        Ok(value)
    } else if value.kind() == ValueKind::Map {
        let entry = |key: Value| Ok((copy(key.clone())?, copy(value.get_item(&key)?)?));
        value.try_iter()?.map(entry).collect::<Result<Vec<_>, _>>().map(Value::from_pairs)
    } else {
        let items = value.try_iter()?.map(copy).collect::<Result<Vec<_>, _>>()?;
        Ok(if value.is_tuple() { minijinja::value::Tuple::from(items).into() } else { items.into() })
    }
}
