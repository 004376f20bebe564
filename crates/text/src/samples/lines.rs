//! A file's numbered lines, whichever way they end, with a limit on their length.

use std::io::BufRead;
use std::path::Path;

use lockstep_error::{Error, Result};

use super::source::Source;
use super::{SampleFile, not_utf8, over_limit};

/// Also the limit for what spans several lines: a table's row, or a sentence in CoNLL.
pub const MAX_LINE_BYTES: usize = 1 << 20;

pub struct Line {
    /// From 1.
    pub number: usize,
    pub text: String,
    /// Empty for a last line without one.
    pub ending: &'static str,
}

pub struct Lines<'a> {
    path: &'a Path,
    source: Source,
    count: usize,
}

impl<'a> Lines<'a> {
    pub fn open(file: &'a SampleFile) -> Result<Self> {
        Ok(Self { path: &file.path, source: file.open()?, count: 0 })
    }

    pub fn next_line(&mut self) -> Result<Option<Line>> {
        let number = self.count + 1;
        let mut bytes = Vec::new();
        loop {
            let buffer = self.buffer()?;
            let length = buffer.iter().position(|byte| matches!(byte, b'\r' | b'\n')).unwrap_or(buffer.len());
            if length == 0 {
                break;
            }
            bytes.extend_from_slice(&buffer[..length]);
            self.source.consume(length);
            if bytes.len() > MAX_LINE_BYTES {
                return Err(over_limit(number, "its length", MAX_LINE_BYTES));
            }
        }
        let ending = match (self.skip(b'\r')?, self.skip(b'\n')?) {
            (true, true) => "\r\n",
            (true, false) => "\r",
            (false, true) => "\n",
            (false, false) if bytes.is_empty() => return Ok(None),
            (false, false) => "",
        };
        self.count = number;
        let text = String::from_utf8(bytes).map_err(|_| not_utf8(number))?;
        Ok(Some(Line { number, text, ending }))
    }

    /// Goes past the first `count` lines.
    pub fn skip_lines(mut self, count: usize) -> Result<Self> {
        for _ in 0..count {
            self.next_line()?;
        }
        Ok(self)
    }

    fn buffer(&mut self) -> Result<&[u8]> {
        self.source.fill_buf().map_err(|cause| Error::reading(self.path, cause))
    }

    /// Goes past `byte` if it is next, and says whether it was.
    fn skip(&mut self, byte: u8) -> Result<bool> {
        let is_next = self.buffer()?.first() == Some(&byte);
        self.source.consume(usize::from(is_next));
        Ok(is_next)
    }
}
