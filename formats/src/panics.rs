//! The Parquet, Arrow and tokenizer libraries panic on some damaged files. To a user that is an error like any other.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

thread_local! {
    static CONTAINED: Cell<bool> = const { Cell::new(false) };
}

/// For a program's panic hook: whether a panic on this thread will become an error, and so needs no report.
pub fn are_contained() -> bool {
    CONTAINED.get()
}

/// Keeps the process's panic hook from reporting those.
pub fn hide_contained() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if !are_contained() {
            report(panic);
        }
    }));
}

/// Gives `None` if `read` panics.
pub(crate) fn contained<T>(read: impl FnOnce() -> T) -> Option<T> {
    let outer = CONTAINED.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(read));
    CONTAINED.set(outer);
    outcome.ok()
}

/// For each call that has the tokenizer library parse a model's file, or follow what one says.
pub(crate) fn tokenizing<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    contained(call).unwrap_or_else(|| Err("its parts are malformed, or do not fit together".into()))
}
