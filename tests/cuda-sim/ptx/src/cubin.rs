//! The PTX and the line tables inside a cubin.

use gimli::{DebugLine, DebugLineOffset, LittleEndian};
use object::{Object, ObjectSection};

use crate::Fault;

/// The PTX that a cubin was assembled from, which it carries if it was compiled with `-lineinfo`.
pub fn ptx_of_cubin(cubin: &[u8]) -> Result<String, Fault> {
    let malformed = |error: object::Error| Fault::syntax(format!("not a cubin: {error}"));
    let file = object::File::parse(cubin).map_err(malformed)?;
    let section = file
        .sections()
        .find(|section| section.name().is_ok_and(|name| name.starts_with(".nv_debug_ptx_txt")))
        .ok_or_else(|| Fault::syntax("the cubin carries no PTX: compile it with -lineinfo"))?;
    // Each line is stored as a C string.
    Ok(String::from_utf8_lossy(section.data().map_err(malformed)?).replace('\0', "\n"))
}

/// A row of a line table. Each function has a sequence of its own, with addresses from zero.
struct Row {
    sequence: usize,
    address: u64,
    file: String,
    line: u64,
}

/// `file:line` of the source of a line of PTX.
///
/// The cubin's PTX has lost its `.loc` directives, but one table maps machine code to PTX and another maps it to the
/// source. An instruction that left no machine code takes the place of the nearest one before it.
pub(crate) fn source_line(cubin: &[u8], ptx_line: u32) -> Option<String> {
    let file = object::File::parse(cubin).ok()?;
    let to_ptx = line_table(&file, ".nv_debug_line_sass")?;
    let code = to_ptx.iter().rev().filter(|row| row.line <= u64::from(ptx_line)).max_by_key(|row| row.line)?;
    let to_source = line_table(&file, ".debug_line")?;
    let row = to_source.iter().rfind(|row| row.sequence == code.sequence && row.address <= code.address)?;
    Some(format!("{}:{}", row.file, row.line))
}

fn line_table(file: &object::File, section: &str) -> Option<Vec<Row>> {
    let table = DebugLine::new(file.section_by_name(section)?.data().ok()?, LittleEndian);
    let mut program = table.program(DebugLineOffset(0), 8, None, None).ok()?.rows();
    let (mut rows, mut sequence) = (Vec::new(), 0);
    while let Some((header, row)) = program.next_row().ok()? {
        if row.end_sequence() {
            sequence += 1;
            continue;
        }
        let file = match row.file(header).map(|file| file.path_name()) {
            Some(gimli::AttributeValue::String(name)) => name.to_string_lossy().into_owned(),
            _ => String::new(),
        };
        rows.push(Row { sequence, address: row.address(), file, line: row.line().map_or(0, u64::from) });
    }
    Some(rows)
}
