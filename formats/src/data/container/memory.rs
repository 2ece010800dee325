//! Bounds what a part of a Parquet or Arrow file may unpack to. The libraries allocate whatever a file tells them to,
//! and end the process if they cannot.

use ftc_ir::{Diagnostic, Result, units};

use super::Source;

/// Twice the largest page that Parquet can hold. Writers aim for 1 to 100 MB.
const MOST_UNPACKED_BYTES: u64 = 4 << 30;
const SMALLER: &str = "write it again with fewer rows in each row group or batch; if it has few, it is damaged";

/// Such as "a batch", for messages.
pub struct Part<'a>(pub &'a Source, pub &'a str);

impl Part<'_> {
    pub fn check_limit(&self, bytes: u64) -> Result<()> {
        if bytes <= MOST_UNPACKED_BYTES {
            return Ok(());
        }
        let [bytes, most] = [bytes, MOST_UNPACKED_BYTES].map(|bytes| units::bytes(bytes as usize));
        let cause = format!("{} of `{}` unpacks to {bytes} at once, over the limit of {most}", self.1, self.0.name);
        Err(Diagnostic::new(cause, SMALLER))
    }

    /// Also checks that the process could allocate that much, as many times as the library may hold it.
    pub fn admit(&self, bytes: u64, copies: u64) -> Result<()> {
        self.check_limit(bytes)?;
        let mut trial = Vec::<u8>::new();
        // The pages are never touched, so this costs only the system call.
        let found = trial.try_reserve_exact((bytes * copies) as usize);
        std::hint::black_box(&trial);
        found.map_err(|_| self.no_room(bytes * copies))
    }

    pub fn no_room(&self, bytes: u64) -> Diagnostic {
        let bytes = units::bytes(bytes as usize);
        let cause = format!("{} of `{}` needs {bytes} of memory, which this process cannot get", self.1, self.0.name);
        Diagnostic::new(cause, SMALLER)
    }
}
