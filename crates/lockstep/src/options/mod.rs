//! The options, as plain structs. The command line fills them from flags, and `lockstep.toml` through serde, where
//! each key is named like its flag.
//!
//! The rules for their values are here too, so that they hold for every caller. Messages name an option by its flag.

mod check;
mod export;
pub(crate) mod keys;
mod model;
mod texts;

use lockstep_error::{Error, Result};

pub use check::{CheckOptions, ReferenceKind, RuntimeOptions};
pub(crate) use check::{DEFAULT_BATCH_SIZE, DEFAULT_QUESTION_LENGTH, DEFAULT_WINDOW_OVERLAP};
pub use export::{ExportOptions, Layout};
pub use model::{Model, Source, parse_task};
pub use texts::{SampleOptions, TextOptions};

/// Refuses a count of zero.
pub(crate) fn require_positive(flag: &str, count: Option<usize>) -> Result<()> {
    if count == Some(0) { Err(Error::input(format!("{flag} must be at least 1"))) } else { Ok(()) }
}
