//! Asks the system for memory ahead of a library that would end the process if it got none.

use ftc_ir::{Diagnostic, Result, units};
use memmap2::MmapOptions;

/// Less is not worth the system calls, so records of a usual size make none.
const LEAST_BYTES: usize = 8 << 20;

/// Checks that a record has the `bytes` of address space that it may take to `action` it.
pub fn check(action: &str, bytes: usize) -> Result<()> {
    // Most records take far less than their bound, so only a limit may refuse it, and not the size of the machine.
    if bytes < LEAST_BYTES || MmapOptions::new().len(bytes).no_reserve_swap().map_anon().is_ok() {
        return Ok(());
    }
    Err(Diagnostic::new(
        format!("the record may take {} of memory to {action}, which this process cannot get", units::bytes(bytes)),
        "split it into shorter ones, or raise the limit that `ulimit -v` shows",
    ))
}
