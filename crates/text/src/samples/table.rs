//! Reads the rows of CSV and TSV, under one rule for quotes.

use lockstep_error::{Error, Result};
use serde_json::Value;

use super::columns::Columns;
use super::lines::Lines;
use super::rows::{Quotes, RowError, Rows, TableRow};
use super::{SampleFile, Sink};

pub struct TableLayout {
    /// None in a table of one column, where a comma can only be part of the text.
    pub separator: Option<char>,
    pub header_line: Option<usize>,
    pub width: usize,
    pub columns: Columns,
}

pub fn read(file: &SampleFile, layout: &TableLayout, sink: &mut Sink<'_>) -> Result<()> {
    // Every writer of commas, semicolons or bars encloses fields in quotes. Of those who write tabs, only some do.
    let may_be_literal = matches!(layout.separator, Some('\t') | None);
    let stray_quote = if may_be_literal { find_stray_quote(file, layout)? } else { None };
    let quotes = if stray_quote.is_some() { Quotes::Literal } else { Quotes::Enclose };

    let mut rows = layout.rows(file, quotes)?;
    let header = if layout.header_line.is_some() { rows.next_row().map_err(RowError::into_error)? } else { None };
    while let Some(row) = rows.next_row().map_err(RowError::into_error)? {
        // Files that were joined end to end repeat their header.
        if layout.width > 1 && header.as_ref().is_some_and(|header| header.fields == row.fields) {
            continue;
        }
        if let Some(stray_line) = stray_quote
            && layout.needs_enclosing_quotes(&row)
        {
            return Err(mixed_quotes(row.line, stray_line));
        }
        layout.check_width(&row)?;
        let field = |index: usize| row.fields.get(index).map_or(Value::Null, |field| field.trim().into());
        let sample = layout.columns.sample(field).map_err(|error| error.within(format!("line {}", row.line)))?;
        if sink.offer(row.line, sample)?.is_break() {
            break;
        }
    }
    Ok(())
}

/// The first line with a quote that cannot enclose its field. One such quote makes all the file's quotes literal.
fn find_stray_quote(file: &SampleFile, layout: &TableLayout) -> Result<Option<usize>> {
    let mut rows = layout.rows(file, Quotes::Enclose)?;
    let (mut texts, mut has_quotes, mut ambiguous_line) = (0, false, None);
    loop {
        let row = match rows.next_row() {
            Ok(Some(row)) => row,
            Ok(None) => break,
            Err(RowError::StrayQuote(line)) => return Ok(Some(line)),
            Err(RowError::Unreadable(error)) => return Err(error),
        };
        if ambiguous_line.is_none() && layout.may_be_several_rows(&row) {
            ambiguous_line = Some(row.line);
        }
        // Up to the first quote both rules read alike, so a limit that ends before it spares the rest of the file.
        has_quotes |= row.has_enclosed_field;
        texts += usize::from(row.fields.get(layout.columns.text).is_some_and(|text| !text.trim().is_empty()));
        if !has_quotes && file.limit.is_some_and(|limit| texts > limit) {
            break;
        }
    }
    match ambiguous_line {
        None => Ok(None),
        Some(line) => Err(Error::input(format!(
            "line {line}: a quote opens there and closes on a later line, but each of those lines is also a whole row"
        ))
        .with_hint(QUOTES_HINT)),
    }
}

const QUOTES_HINT: &str = "save the file as CSV or JSON Lines, where a quote has one meaning";

fn mixed_quotes(enclosing_line: usize, stray_line: usize) -> Error {
    let problem = if enclosing_line == stray_line {
        format!("line {stray_line} has too few fields, and a quote that does not close")
    } else {
        format!("line {enclosing_line} has quotes around a field, but line {stray_line} has a quote that encloses none")
    };
    Error::input(problem).with_hint(QUOTES_HINT)
}

impl TableLayout {
    /// From the header on.
    fn rows<'a>(&self, file: &'a SampleFile, quotes: Quotes) -> Result<Rows<'a>> {
        let lines = Lines::open(file)?.skip_lines(self.header_line.map_or(0, |line| line - 1))?;
        Ok(Rows { lines, separator: self.separator, quotes })
    }

    /// Whether a row spans lines that would each be a whole row if quotes were literal.
    fn may_be_several_rows(&self, row: &TableRow) -> bool {
        if !row.has_enclosed_field || self.width == 1 {
            return false;
        }
        let text = row.fields.join("\t");
        let mut lines = text.split(['\r', '\n']).filter(|line| !line.is_empty());
        text.contains(['\r', '\n']) && lines.all(|line| line.split('\t').count() == self.width)
    }

    /// Whether a row that was read with literal quotes shows that its writer meant them to enclose a field.
    fn needs_enclosing_quotes(&self, row: &TableRow) -> bool {
        let has_doubled_quotes = |field: &String| {
            let inside = field.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
            inside.is_some_and(|inside| inside.contains("\"\"") && !inside.replace("\"\"", "").contains('"'))
        };
        let is_cut_by_line_end = row.fields.len() < self.width && row.fields.iter().any(|field| field.contains('"'));
        is_cut_by_line_end || row.fields.iter().any(has_doubled_quotes)
    }

    /// A row may end before its label, and may have empty fields to spare.
    fn check_width(&self, row: &TableRow) -> Result<()> {
        let used = row.fields.iter().rposition(|field| !field.trim().is_empty()).map_or(0, |last| last + 1);
        let lacks_text = row.fields.len() <= self.columns.last_text();
        if used > self.width || lacks_text {
            return Err(Error::input(format!("line {} has {used} fields, and the table has {}", row.line, self.width))
                .with_hint("put quotes around a text that holds the separator or a line end"));
        }
        Ok(())
    }
}
