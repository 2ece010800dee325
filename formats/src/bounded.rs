//! Reading a whole file, unless it is too large to be what it was taken for.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use ftc_ir::{Diagnostic, Result, units};

/// Of a tokenizer, an index of weights, a template or any other text that is read whole.
pub(crate) const MOST_TEXT_BYTES: usize = 128 << 20;

/// `action` completes "cannot …". A file that tells its size is refused unread.
pub fn read_at_most(action: &str, path: &Path, most: usize) -> Result<Vec<u8>> {
    let read = || -> io::Result<Option<Vec<u8>>> {
        let (file, mut bytes) = (File::open(path)?, Vec::new());
        let size = file.metadata()?.len();
        if size > most as u64 {
            return Ok(None);
        }
        bytes.try_reserve_exact(size as usize)?;
        // A pipe has no size, and may have no end.
        file.take(most as u64 + 1).read_to_end(&mut bytes)?;
        Ok((bytes.len() <= most).then_some(bytes))
    };
    read().map_err(|error| Diagnostic::io(action, path, &error))?.ok_or_else(|| {
        let cause =
            format!("cannot {action} {}: it is larger than the limit of {}", path.display(), units::bytes(most));
        Diagnostic::new(cause, "check that it is the right file, and not data or weights under its name")
    })
}
