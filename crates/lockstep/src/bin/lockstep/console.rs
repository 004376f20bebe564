//! The two output streams. Nothing here panics when one is closed.

use std::cell::Cell;
use std::fmt::Display;
use std::io::{self, Write};

use lockstep::{Error, ErrorKind, Report, Result};
use lockstep_verify::report::{VERSION, printable};
use serde_json::json;

use crate::{Exit, signals};

pub struct Console {
    quiet: bool,
    /// Whether standard output is for JSON alone.
    json: bool,
    /// Whether the reader of standard output has gone, as `head` does.
    reader_gone: Cell<bool>,
}

impl Console {
    pub fn new(quiet: bool, json: bool) -> Self {
        Self { quiet, json, reader_gone: Cell::new(false) }
    }

    pub fn shows_progress(&self) -> bool {
        !self.quiet
    }

    /// A line of a result. The command goes on if nobody reads it, so that its exit code stays its verdict.
    pub fn result(&self, line: impl Display) -> Result<()> {
        let written = self.stream(format!("{line}\n").as_bytes());
        if self.reader_gone.take() { Ok(()) } else { written }
    }

    /// A result for people. Beside JSON it only shows how the work goes.
    pub fn text(&self, lines: impl Display) -> Result<()> {
        if !self.json {
            return self.result(lines);
        }
        self.status(lines);
        Ok(())
    }

    /// The same result for a program, if that was asked for.
    pub fn json(&self, document: impl Display) -> Result<()> {
        if self.json { self.result(document) } else { Ok(()) }
    }

    pub fn show(&self, report: &Report) -> String {
        if self.quiet { report.without_notes().to_string() } else { report.to_string() }
    }

    /// Part of a result that is all there is to the command, which ends quietly if nobody reads it.
    pub fn stream(&self, bytes: &[u8]) -> Result<()> {
        signals::exit_if_signalled();
        let mut out = io::stdout().lock();
        if let Err(cause) = out.write_all(bytes).and_then(|()| out.flush()) {
            self.reader_gone.set(cause.kind() == io::ErrorKind::BrokenPipe);
            return Err(Error::environment(format!("cannot write to standard output: {cause}")));
        }
        Ok(())
    }

    pub fn status(&self, line: impl Display) {
        if !self.quiet {
            to_stderr(line);
        }
    }

    pub fn warn(&self, warnings: &[String]) {
        for warning in warnings {
            self.status(format!("warning: {warning}"));
        }
    }

    pub fn fail(&self, error: &Error) -> Exit {
        if self.reader_gone.get() {
            return Exit::Done;
        }
        to_stderr(format!("error: {error}"));
        if let Some(hint) = error.hint() {
            to_stderr(format!("hint: {hint}"));
        }
        self.print_error_as_json(error);
        Exit::of(error)
    }

    pub fn print_error_as_json(&self, error: &Error) {
        let kind = if error.kind() == ErrorKind::Input { "input" } else { "environment" };
        let error = json!({"kind": kind, "message": error.to_string(), "hint": error.hint()});
        // Standard error has it too.
        self.json(json!({"version": VERSION, "passed": false, "error": error})).ok();
    }
}

fn to_stderr(text: impl Display) {
    signals::exit_if_signalled();
    for line in text.to_string().lines() {
        // There is nowhere left to report a failure to.
        writeln!(io::stderr(), "{}", printable(line)).ok();
    }
}

/// For `--verbose`: sends the library's `tracing` events to standard error, each with the time since the start.
pub fn start_log() {
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::DEBUG)
        .with_timer(tracing_subscriber::fmt::time::uptime())
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .init();
}

/// Such as "438 MB".
pub fn megabytes(bytes: u64) -> String {
    let megabytes = bytes as f64 / 1e6;
    let decimals = if megabytes < 10.0 { 2 } else { 0 };
    format!("{megabytes:.decimals$} MB")
}
