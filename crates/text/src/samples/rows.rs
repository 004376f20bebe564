//! Splits a table's lines into fields.
//!
//! CSV libraries accept any quoting, so that one stray quote takes the following rows for its text. This reports it.

use lockstep_error::Error;

use super::lines::{Line, Lines, MAX_LINE_BYTES};

/// What a quote at the start of a field means. Anywhere else it is part of the text.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quotes {
    /// As in RFC 4180: it encloses the field, which may then hold separators, line ends and doubled quotes.
    Enclose,
    /// Nothing, as in GLUE's files.
    Literal,
}

pub struct TableRow {
    /// The line that it starts on.
    pub line: usize,
    pub fields: Vec<String>,
    /// Whether quotes enclosed any of its fields.
    pub has_enclosed_field: bool,
}

impl TableRow {
    /// How many fields have something in them.
    pub fn filled(&self) -> usize {
        self.fields.iter().filter(|field| !field.trim().is_empty()).count()
    }

    fn is_blank(&self) -> bool {
        // A table that was pasted from a chat or a page keeps the fence around it.
        let is_fence = matches!(&self.fields[..], [only] if only.starts_with("```"));
        is_fence || self.filled() == 0
    }
}

pub enum RowError {
    /// On this line a field starts with a quote, and does not end with its match.
    StrayQuote(usize),
    Unreadable(Error),
}

impl From<Error> for RowError {
    fn from(error: Error) -> Self {
        Self::Unreadable(error)
    }
}

impl RowError {
    pub fn into_error(self) -> Error {
        match self {
            Self::Unreadable(error) => error,
            Self::StrayQuote(line) => Error::input(format!(
                "line {line}: a field opens with a quote, and no quote closes it at its end or within {} KiB",
                MAX_LINE_BYTES >> 10
            ))
            .with_hint("put quotes around the whole field, and double each quote inside it"),
        }
    }
}

pub struct Rows<'a> {
    pub lines: Lines<'a>,
    /// None in a table of one column.
    pub separator: Option<char>,
    pub quotes: Quotes,
}

impl Rows<'_> {
    /// The next row that is not blank.
    pub fn next_row(&mut self) -> Result<Option<TableRow>, RowError> {
        while let Some(line) = self.lines.next_line()? {
            let row = self.row_from(line)?;
            if !row.is_blank() {
                return Ok(Some(row));
            }
        }
        Ok(None)
    }

    fn row_from(&mut self, line: Line) -> Result<TableRow, RowError> {
        let mut row = TableRow { line: line.number, fields: Vec::new(), has_enclosed_field: false };
        let mut cursor = Cursor { row_bytes: line.text.len(), line, offset: 0 };
        loop {
            if self.quotes == Quotes::Enclose && cursor.rest().trim_start_matches(' ').starts_with('"') {
                row.has_enclosed_field = true;
                row.fields.push(self.enclosed_field(&mut cursor)?);
            } else {
                row.fields.push(cursor.take_until(self.separator).to_owned());
            }
            if !cursor.skip(self.separator) {
                return Ok(row);
            }
        }
    }

    /// Leaves the cursor at the separator after the field, or at the end of the row.
    fn enclosed_field(&mut self, cursor: &mut Cursor) -> Result<String, RowError> {
        const QUOTE: Option<char> = Some('"');
        let stray = RowError::StrayQuote(cursor.line.number);
        cursor.take_until(QUOTE);
        cursor.skip(QUOTE);

        let mut field = String::new();
        loop {
            field.push_str(cursor.take_until(QUOTE));
            if !cursor.skip(QUOTE) {
                field.push_str(cursor.line.ending);
                let Some(line) = self.lines.next_line()? else { return Err(stray) };
                *cursor = Cursor { row_bytes: cursor.row_bytes + 1 + line.text.len(), line, offset: 0 };
                if cursor.row_bytes > MAX_LINE_BYTES {
                    return Err(stray);
                }
            } else if cursor.skip(QUOTE) {
                field.push('"');
            } else {
                let ends_here = cursor.take_until(self.separator).trim().is_empty();
                return if ends_here { Ok(field) } else { Err(stray) };
            }
        }
    }
}

/// A place in a row's current line.
struct Cursor {
    line: Line,
    offset: usize,
    /// The size of the row's lines so far.
    row_bytes: usize,
}

impl Cursor {
    fn rest(&self) -> &str {
        &self.line.text[self.offset..]
    }

    /// The text up to `stop`, or else to the end of the line.
    fn take_until(&mut self, stop: Option<char>) -> &str {
        let start = self.offset;
        self.offset += stop.and_then(|stop| self.rest().find(stop)).unwrap_or(self.rest().len());
        &self.line.text[start..self.offset]
    }

    /// Goes past `wanted` if it is next, and says whether it was.
    fn skip(&mut self, wanted: Option<char>) -> bool {
        let Some(found) = wanted.filter(|&wanted| self.rest().starts_with(wanted)) else { return false };
        self.offset += found.len_utf8();
        true
    }
}
