//! The tokenizers library panics on some damaged files, such as a SentencePiece model with a broken character map.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

use lockstep_error::Result;

use super::invalid;

thread_local! {
    static IS_GUARDED: Cell<bool> = const { Cell::new(false) };
}

/// Calls the library, and makes its errors and its panics bad input.
pub fn guarded<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    IS_GUARDED.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(call));
    IS_GUARDED.set(false);
    outcome.map_err(|_| invalid("its tables are damaged"))?.map_err(invalid)
}

/// Keeps those panics, and only those, off standard error. The hook is the process's, so this is for `main` to call.
pub fn silence_guarded_panics() {
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if !IS_GUARDED.get() {
            usual(panic);
        }
    }));
}
