//! Checks a Parquet file's footer before the library decodes it, which follows the schema by recursion.

use std::io::{BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use ftc_ir::Result;

use super::thrift::{self, Item};
use crate::data::container::memory::Part;
use crate::data::container::{MOST_DEPTH, Source, too_deep};

/// About what the library makes of a struct.
const STRUCT_BYTES: u64 = 128;

pub fn check(source: &Source) -> Result<()> {
    let (mut file, mut tail) = (source.file()?, [[0; 4]; 2]);
    let (outside, unreadable) = (|| source.damaged("it has no whole footer"), |error| source.unreadable(&error));
    let end = source.bytes.checked_sub(8).ok_or_else(outside)?;
    file.read_exact_at(tail.as_flattened_mut(), end).map_err(unreadable)?;
    let stored = u32::from_le_bytes(tail[0]).into();
    let start = end.checked_sub(stored).filter(|_| &tail[1] == b"PAR1").ok_or_else(outside)?;
    file.seek(SeekFrom::Start(start)).map_err(unreadable)?;

    // The schema lists its nodes depth first. Each open group has children to come, and a path of so many bytes.
    let (mut groups, mut name, mut children) = (Vec::<(i64, u64)>::new(), 0, 0);
    let (mut bytes, mut is_too_deep) = (stored, false);
    let mut visit = |path: &[i16], item| {
        match (path, item) {
            ([2, 4], Item::Bytes(length)) => name = length,
            ([2, 5], Item::Integer(count)) => children = count,
            ([2], Item::Struct) if !is_too_deep => {
                is_too_deep = groups.len() > MOST_DEPTH;
                let above = groups.last_mut().map_or(0, |(left, path)| {
                    *left -= 1;
                    *path
                });
                // Each column gets its own copy of its path.
                let path = above + name + size_of::<String>() as u64;
                bytes = bytes.saturating_add(path);
                groups.push((std::mem::take(&mut children), path));
                while groups.pop_if(|(left, _)| *left <= 0).is_some() {}
            }
            _ => {}
        }
        bytes = bytes.saturating_add(if item == Item::Struct { STRUCT_BYTES } else { 0 });
        Ok(())
    };
    thrift::walk(&mut BufReader::new(file).take(stored), &mut visit).map_err(unreadable)?;
    if is_too_deep {
        return Err(too_deep().at(&source.name));
    }
    Part(source, "the footer").admit(bytes, 2)
}
