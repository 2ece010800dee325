//! The Parquet, Arrow and tokenizer libraries panic on some damaged files. To a user that is an error like any other.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local! {
    static EXPECTED: Cell<bool> = const { Cell::new(false) };
}

/// Gives `None` if `read` panics, and prints nothing. All other panics still reach the program's own hook.
pub fn contained<T>(read: impl FnOnce() -> T) -> Option<T> {
    static HOOKED: Once = Once::new();
    // A thread that is unwinding may not change the hook.
    if !std::thread::panicking() {
        HOOKED.call_once(|| {
            let earlier = panic::take_hook();
            panic::set_hook(Box::new(move |panic| {
                if !EXPECTED.get() {
                    earlier(panic);
                }
            }));
        });
    }
    let outer = EXPECTED.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(read));
    EXPECTED.set(outer);
    outcome.ok()
}

/// For each call that has the tokenizer library parse a model's file, or follow what one says.
pub fn tokenizing<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    contained(call).unwrap_or_else(|| Err("its parts are malformed, or do not fit together".into()))
}
