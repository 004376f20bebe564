//! CSV and TSV, whatever their separator, and with anything above their header.

use std::io::Read;

use csv::{Reader, ReaderBuilder, StringRecord};
use lockstep_error::Result;
use regex::Regex;

use super::columns::{self, Columns};
use super::{SampleFile, Sink};

const SEPARATORS: [u8; 4] = *b"\t,;|";
/// How far down a header is looked for.
const MOST_TITLE_ROWS: usize = 20;

pub struct Shape {
    separator: u8,
    quoted: bool,
    /// Rows before the first sample, the header among them.
    skipped: usize,
    width: usize,
    columns: Columns,
}

impl Shape {
    /// From the start of a file. Nothing if it is not a table, though with `must_be` that is an error unless it has a
    /// single column.
    pub fn of(file: &SampleFile, start: &str, must_be: bool) -> Result<Option<Self>> {
        let has_selector =
            [&file.text_column, &file.pair_column, &file.label_column].iter().any(|column| column.is_some());
        let (mut best, mut complaint): (Option<Self>, _) = (None, None);
        for separator in SEPARATORS {
            let quoted = separator != b'\t' || quotes_are_sound(start);
            let rows: Vec<_> = reader(start.as_bytes(), separator, quoted)
                .into_records()
                .flatten()
                .take(2 * MOST_TITLE_ROWS)
                .collect();
            let widths: Vec<_> = rows.iter().filter(|row| !is_blank(row)).map(StringRecord::len).collect();
            // Of equally common widths the greatest, since titles are narrow.
            let width = widths
                .iter()
                .copied()
                .max_by_key(|width| (widths.iter().filter(|each| *each == width).count(), *width))
                .unwrap_or(0);
            let has_header = width > 1 || rows.first().is_some_and(|row| columns::is_label(row.as_slice()));
            if has_header && (must_be || has_selector || separator == b'\t') && complaint.is_none() {
                let row = rows.iter().find(|row| row.len() == width && !is_blank(row));
                complaint =
                    row.and_then(|row| Some((Columns::find(file, &fields(row)).err()?, format!("{:?}", fields(row)))));
            }
            for (at, row) in rows.iter().enumerate().take(MOST_TITLE_ROWS).filter(|(_, row)| !is_blank(row)) {
                let is_wide_enough = row.len() > 1 || must_be || has_selector;
                let Some(columns) = Columns::find(file, &fields(row)).ok().filter(|_| is_wide_enough) else { continue };
                // In a file of plain sentences, one may happen to have "text" between two commas.
                if (must_be || row.len() == width) && best.as_ref().is_none_or(|best| row.len() > best.width) {
                    let names_columns = Columns::find(&SampleFile::default(), &fields(row)).is_ok()
                        || [&file.text_column, &file.pair_column, &file.label_column]
                            .into_iter()
                            .flatten()
                            .any(|column| column.parse::<usize>().is_err());
                    best = Some(Self {
                        separator,
                        quoted,
                        skipped: at + usize::from(names_columns),
                        width: row.len(),
                        columns,
                    });
                }
            }
        }
        match (best, complaint) {
            (None, Some((problem, row))) => Err(file
                .problem(format!("{problem}; the first full row is {row}"))
                .with_hint("pass --text-column, and --pair-column or --label-column, as names or as numbers from 1")),
            (None, None) if has_selector => Err(file.problem("the columns that were asked for are not there")),
            (best, _) => Ok(best),
        }
    }

    pub fn read(&self, file: &SampleFile, text: impl Read, sink: Sink<'_>) -> Result<()> {
        for row in reader(text, self.separator, self.quoted).into_records().skip(self.skipped) {
            let row = row.map_err(|cause| file.problem(cause).with_hint("save the file as UTF-8"))?;
            if is_blank(&row) {
                continue;
            }
            // With one column, a separator can only be part of the text.
            let whole = (self.width == 1).then(|| fields(&row).join(&char::from(self.separator).to_string()));
            let filled = fields(&row).iter().rposition(|field| !field.trim().is_empty()).map_or(0, |last| last + 1);
            if whole.is_none() && filled > self.width {
                let line = row.position().map_or(0, csv::Position::line);
                return Err(file
                    .problem(format!("line {line} has {filled} fields, and the header has {}", self.width))
                    .with_hint("put quotes around a text that holds the separator"));
            }
            let field = |at| whole.as_deref().or(row.get(at)).into();
            if self.columns.sample(field).map(&mut *sink).transpose()?.is_some_and(|flow| flow.is_break()) {
                break;
            }
        }
        Ok(())
    }
}

fn reader<R: Read>(text: R, separator: u8, quoted: bool) -> Reader<R> {
    ReaderBuilder::new().delimiter(separator).quoting(quoted).has_headers(false).flexible(true).from_reader(text)
}

fn fields(row: &StringRecord) -> Vec<&str> {
    row.iter().collect()
}

fn is_blank(row: &StringRecord) -> bool {
    // A table that was pasted from a chat or a page keeps the fence around it.
    let is_fence = row.len() == 1 && row[0].starts_with("```");
    is_fence || row.iter().all(|field| field.trim().is_empty())
}

/// Spreadsheets quote the fields of a TSV file as in CSV. GLUE's do not, and have texts that start with a quote.
fn quotes_are_sound(start: &str) -> bool {
    let whole_lines = start.rsplit_once('\n').map_or(start, |(whole, _)| whole);
    let field = r#"(?:"(?:[^"]|"")*"|[^"\t\r\n][^\t\r\n]*|)"#;
    let sound = Regex::new(&format!(r#"^(?:{field}[\t\r\n])*{field}$"#));
    let has_quoted_field = whole_lines.split(['\t', '\n']).any(|field| field.starts_with('"'));
    has_quoted_field && sound.is_ok_and(|sound| sound.is_match(whole_lines))
}
