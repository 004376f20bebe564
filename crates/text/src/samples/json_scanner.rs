//! Cuts a stream of JSON into values, so that each is parsed on its own, within a limit and with its line known.

use std::io::BufRead;
use std::path::Path;

use lockstep_error::{Error, Result};
use lockstep_files::parse_json;
use serde_json::Value;

use super::source::Source;
use super::{SampleFile, not_utf8, over_limit};

/// For what is in memory at once: a record, an article of SQuAD, or a whole file by columns.
const MAX_RECORD_BYTES: usize = 8 << 20;

pub struct Scanner<'a> {
    path: &'a Path,
    source: Source,
    line: usize,
    record_line: usize,
    record_bytes: usize,
}

impl<'a> Scanner<'a> {
    pub fn open(file: &'a SampleFile) -> Result<Self> {
        Ok(Self { path: &file.path, source: file.open()?, line: 1, record_line: 1, record_bytes: 0 })
    }

    /// Counts the values from here on as one record, and gives the line that it starts on.
    pub fn start_record(&mut self) -> Result<usize> {
        self.peek()?;
        (self.record_line, self.record_bytes) = (self.line, 0);
        Ok(self.line)
    }

    /// The next byte that is not white space.
    pub fn peek(&mut self) -> Result<Option<u8>> {
        loop {
            let next = self.source.fill_buf().map_err(|cause| Error::reading(self.path, cause))?.first().copied();
            if !next.is_some_and(|byte| byte.is_ascii_whitespace()) {
                return Ok(next);
            }
            self.line += usize::from(next == Some(b'\n'));
            self.source.consume(1);
        }
    }

    /// Goes past `mark` if it is next, and says whether it was.
    pub fn skip(&mut self, mark: u8) -> Result<bool> {
        let is_next = self.peek()? == Some(mark);
        self.source.consume(usize::from(is_next));
        Ok(is_next)
    }

    pub fn expect(&mut self, mark: u8) -> Result<()> {
        if self.skip(mark)? { Ok(()) } else { Err(self.invalid(&format!("expected {:?}", char::from(mark)))) }
    }

    pub fn invalid(&self, problem: &str) -> Error {
        Error::input(format!("line {} is not valid JSON: {problem}", self.line))
    }

    pub fn value(&mut self) -> Result<Value> {
        self.peek()?;
        let text = String::from_utf8(self.value_bytes()?).map_err(|_| not_utf8(self.line))?;
        match parse_json(&text) {
            Ok(value) => {
                self.line += text.matches('\n').count();
                Ok(value)
            }
            Err(cause) => {
                // The parser counts lines and columns from the start of this value.
                self.line += cause.line().saturating_sub(1);
                let message = cause.to_string();
                Err(self.invalid(message.rsplit_once(" at line ").map_or(&message, |(problem, _)| problem)))
            }
        }
    }

    fn value_bytes(&mut self) -> Result<Vec<u8>> {
        let (mut bytes, mut nesting) = (Vec::new(), Nesting::default());
        loop {
            let buffer = self.source.fill_buf().map_err(|cause| Error::reading(self.path, cause))?;
            let length = buffer.iter().take_while(|&&byte| nesting.accept(byte)).count();
            let is_complete = length < buffer.len() || buffer.is_empty();
            bytes.extend_from_slice(&buffer[..length]);
            self.source.consume(length);
            self.record_bytes += length;
            if self.record_bytes > MAX_RECORD_BYTES {
                return Err(over_limit(self.record_line, "the record", MAX_RECORD_BYTES)
                    .with_hint("save the samples as JSON Lines, with one short record on each line"));
            }
            if is_complete {
                return Ok(bytes);
            }
        }
    }
}

/// Follows strings and brackets, to tell where a value ends. Whether it is valid is left to the parser.
#[derive(Default)]
struct Nesting {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    is_closed: bool,
}

impl Nesting {
    /// Whether `byte` is still part of the value.
    fn accept(&mut self, byte: u8) -> bool {
        match byte {
            _ if self.is_closed => return false,
            // No string holds a line end, so a quote that never closes takes no more than its line.
            b'\n' if self.in_string => return false,
            _ if self.is_escaped => self.is_escaped = false,
            b'\\' if self.in_string => self.is_escaped = true,
            b'"' => {
                self.in_string = !self.in_string;
                self.is_closed = !self.in_string && self.depth == 0;
            }
            _ if self.in_string => {}
            b'[' | b'{' => self.depth += 1,
            b']' | b'}' | b',' | b':' | b'\n' if self.depth == 0 => return false,
            b']' | b'}' => {
                self.depth -= 1;
                self.is_closed = self.depth == 0;
            }
            _ => {}
        }
        true
    }
}
