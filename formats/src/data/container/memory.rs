//! The limit on what a part of a Parquet, Arrow or Excel file may unpack to.

use ftc_ir::{Diagnostic, Result, units};

use super::Source;

/// Twice the largest page that Parquet can hold. Writers aim for 1 to 100 MB.
pub const MOST_UNPACKED_BYTES: u64 = 4 << 30;

/// `part` is for the message, as in "a batch".
pub fn check(source: &Source, part: &str, bytes: u64) -> Result<()> {
    if bytes <= MOST_UNPACKED_BYTES {
        return Ok(());
    }
    let [bytes, most] = [bytes, MOST_UNPACKED_BYTES].map(|bytes| units::bytes(bytes as usize));
    Err(Diagnostic::new(
        format!("{part} of `{}` unpacks to {bytes} at once, over the limit of {most}", source.name),
        "write it again with fewer rows in each row group or batch; if it has few, it is damaged",
    ))
}
