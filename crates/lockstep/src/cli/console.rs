//! The two output streams. Nothing here panics when one is closed.

use std::cell::Cell;
use std::fmt::Display;
use std::io::{self, Write};

use lockstep_error::{Error, Result};
use lockstep_verify::report::printable;

use super::Exit;

pub struct Console {
    quiet: bool,
    /// Whether the reader of a stream has gone, as `head` does.
    abandoned: Cell<bool>,
}

impl Console {
    pub fn new(quiet: bool) -> Self {
        Self { quiet, abandoned: Cell::new(false) }
    }

    pub fn shows_progress(&self) -> bool {
        !self.quiet
    }

    /// A line of a result. The command goes on if nobody reads it, so that its exit code stays its verdict.
    pub fn result(&self, line: impl Display) -> Result<()> {
        self.stream(format!("{line}\n").as_bytes())
            .or_else(|error| if self.abandoned.take() { Ok(()) } else { Err(error) })
    }

    /// Part of a result that is all there is to the command, which ends quietly if nobody reads it.
    pub fn stream(&self, bytes: &[u8]) -> Result<()> {
        let mut out = io::stdout().lock();
        out.write_all(bytes).and_then(|()| out.flush()).map_err(|cause| {
            self.abandoned.set(cause.kind() == io::ErrorKind::BrokenPipe);
            Error::environment(format!("cannot write to standard output: {cause}"))
        })
    }

    pub fn status(&self, line: impl Display) {
        if !self.quiet {
            self.aside(line);
        }
    }

    pub fn warn(&self, warnings: &[String]) {
        warnings.iter().for_each(|warning| self.status(format!("warning: {warning}")));
    }

    pub fn fail(&self, error: &Error) -> Exit {
        if self.abandoned.get() {
            return Exit::Done;
        }
        self.aside(format!("error: {error}"));
        error.hint().into_iter().for_each(|hint| self.aside(format!("hint: {hint}")));
        Exit::of(error)
    }

    fn aside(&self, text: impl Display) {
        text.to_string().lines().for_each(|line| drop(writeln!(io::stderr(), "{}", printable(line))));
    }
}

/// Such as "438 MB".
pub fn megabytes(bytes: u64) -> String {
    let megabytes = bytes as f64 / 1e6;
    format!("{megabytes:.*} MB", if megabytes < 10.0 { 2 } else { 0 })
}
