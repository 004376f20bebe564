//! Finds a table's header among its first rows. The first plausible one settles the separator and the columns.

use std::cmp::Reverse;

use lockstep_error::{Error, Result};

use super::SampleFile;
use super::columns::{self, Columns};
use super::lines::{Lines, MAX_LINE_BYTES};
use super::rows::{Quotes, RowError, Rows, TableRow};
use super::table::TableLayout;

const SEPARATORS: [char; 4] = ['\t', ',', ';', '|'];
/// How far down a header is looked for.
const MAX_TITLE_ROWS: usize = 20;
/// Enough to see some rows below the lowest header.
const PREVIEW_ROWS: usize = 2 * MAX_TITLE_ROWS;
/// A field of this many words is more likely a text than a column's name.
const SENTENCE_WORDS: usize = 4;

/// Nothing if the file is not a table, but has a text on each line.
pub fn find_layout(file: &SampleFile) -> Result<Option<TableLayout>> {
    let has_table_extension = ["csv", "tsv", "tab"].contains(&file.extension().as_str());
    let is_declared_table = has_table_extension || file.chosen_columns().next().is_some();

    let mut previews = Vec::new();
    for separator in SEPARATORS {
        previews.push(Preview::read(file, Some(separator))?);
    }
    if is_declared_table {
        previews.push(Preview::read(file, None)?);
    }

    let mut candidates = Vec::new();
    for preview in &previews {
        let indices = 0..preview.rows.len().min(MAX_TITLE_ROWS);
        candidates.extend(indices.filter_map(|index| Candidate::at(file, preview, index)));
    }
    candidates.retain(|candidate| candidate.is_plausible(is_declared_table));
    candidates.sort_by_key(|candidate| (candidate.row.line, !candidate.is_certain));

    let Some(first) = candidates.first() else { return without_header(file, &previews, is_declared_table) };
    // A title such as "Review, 2024" looks like a header, until the next row turns out to be one.
    let next_line = first.below.first().map(|row| row.line);
    let under_title = candidates.iter().find(|next| next.is_certain && Some(next.row.line) == next_line);
    let header = if first.is_certain { first } else { under_title.unwrap_or(first) };
    header.layout().map(Some)
}

/// A file's first rows that are not blank, as they are with one separator.
struct Preview {
    separator: Option<char>,
    rows: Vec<TableRow>,
}

impl Preview {
    /// Whether the quotes are sound is settled later, for the whole file.
    fn read(file: &SampleFile, separator: Option<char>) -> Result<Self> {
        let rows = match first_rows(file, separator, Quotes::Enclose) {
            Err(RowError::StrayQuote(_)) => first_rows(file, separator, Quotes::Literal),
            rows => rows,
        };
        Ok(Self { separator, rows: rows.map_err(RowError::into_error)? })
    }

    /// The first row of the most common width. Nothing unless most rows have the separator.
    fn typical_row(&self) -> Option<&TableRow> {
        let split_rows: Vec<&TableRow> = self.rows.iter().filter(|row| row.fields.len() > 1).collect();
        if 2 * split_rows.len() <= self.rows.len() {
            return None;
        }
        let as_wide_as =
            |row: &TableRow| split_rows.iter().filter(|other| other.fields.len() == row.fields.len()).count();
        split_rows.iter().copied().min_by_key(|row| Reverse(as_wide_as(row)))
    }
}

fn first_rows(file: &SampleFile, separator: Option<char>, quotes: Quotes) -> Result<Vec<TableRow>, RowError> {
    let mut reader = Rows { lines: Lines::open(file)?, separator, quotes };
    let (mut rows, mut bytes) = (Vec::new(), 0);
    while rows.len() < PREVIEW_ROWS && bytes < MAX_LINE_BYTES / 4 {
        let Some(row) = reader.next_row()? else { break };
        bytes += row.fields.iter().map(|field| field.len() + 1).sum::<usize>();
        rows.push(row);
    }
    Ok(rows)
}

/// A row that has the names of the columns that are needed.
struct Candidate<'a> {
    separator: Option<char>,
    above: &'a [TableRow],
    row: &'a TableRow,
    below: &'a [TableRow],
    columns: Columns,
    /// Whether it has two names that we know, or one that the user gave. A single known name, such as "question", may
    /// as well be a label, or a word between two commas.
    is_certain: bool,
}

impl<'a> Candidate<'a> {
    fn at(file: &SampleFile, preview: &'a Preview, index: usize) -> Option<Self> {
        let (above, [row, below @ ..]) = preview.rows.split_at(index) else { return None };
        if preview.separator.is_some() && row.fields.len() == 1 {
            return None;
        }
        let known = row.fields.iter().filter(|name| columns::is_known_name(name)).count();
        let has_chosen_name = file.chosen_columns().any(|column| columns::position(column, row.fields.len()).is_none());
        if known == 0 && !has_chosen_name {
            return None;
        }
        let columns = Columns::find(file, &row.fields).ok()?;
        Some(Self {
            separator: preview.separator,
            above,
            row,
            below,
            columns,
            is_certain: known > 1 || has_chosen_name,
        })
    }

    /// Whether the rest of the row, and the rows around it, bear out its names.
    fn is_plausible(&self, is_declared_table: bool) -> bool {
        let has_sentence = self.row.fields.iter().any(|field| field.split_whitespace().count() >= SENTENCE_WORDS);
        if has_sentence && !self.is_certain {
            return false;
        }
        if self.above.is_empty() && is_declared_table {
            return true;
        }
        let width = self.row.fields.len();
        if self.is_certain || self.above.is_empty() {
            let full_rows = self.below.iter().filter(|row| row.fields.len() >= width).count();
            let is_lone_header = self.is_certain && self.above.is_empty() && self.below.is_empty();
            return is_lone_header || (full_rows > 0 && 2 * full_rows >= self.below.len());
        }
        if self.separator.is_none() {
            return self.follows_blank_row();
        }
        let has_same_width = |row: &TableRow| row.fields.len() == width;
        !self.above.iter().any(has_same_width) && !self.below.is_empty() && self.below.iter().all(has_same_width)
    }

    fn follows_blank_row(&self) -> bool {
        self.above.last().is_some_and(|above| above.line + 1 < self.row.line)
    }

    fn layout(&self) -> Result<TableLayout> {
        let is_as_wide = |above: &&TableRow| above.filled() == self.row.filled() && above.filled() > 1;
        if let Some(above) = self.above.iter().find(is_as_wide)
            && !self.follows_blank_row()
        {
            return Err(Error::input(format!(
                "line {} looks like the header, but line {} above it has as many fields",
                self.row.line, above.line
            ))
            .with_hint("move the header to the top, or put a blank line between the titles and the header"));
        }
        Ok(TableLayout {
            separator: self.separator,
            header_line: Some(self.row.line),
            width: self.row.fields.len(),
            columns: self.columns.clone(),
        })
    }
}

/// A table without a header has one column, or needs its columns' numbers.
fn without_header(file: &SampleFile, previews: &[Preview], is_declared_table: bool) -> Result<Option<TableLayout>> {
    let tabular: Vec<(char, &TableRow)> =
        previews.iter().filter_map(|preview| preview.separator.zip(preview.typical_row())).collect();
    // Texts often have commas, and hardly ever tabs.
    let (separator, row) = match tabular[..] {
        [('\t', row), ..] => ('\t', row),
        _ if !is_declared_table => return Ok(None),
        [] => return one_column(file, previews).map(Some),
        [(first, row), (second, _), ..] if Columns::by_number(file, row.fields.len()).is_ok() => {
            return Err(Error::input(format!("line {}: the separator may be {first:?} or {second:?}", row.line))
                .with_hint("add a header that names the columns, such as text and label"));
        }
        [first, ..] => first,
    };
    let width = row.fields.len();
    let columns = Columns::by_number(file, width).map_err(|problem| missing_column(&problem, row))?;
    Ok(Some(TableLayout { separator: Some(separator), header_line: None, width, columns }))
}

fn one_column(file: &SampleFile, previews: &[Preview]) -> Result<TableLayout> {
    let first_row = previews.last().and_then(|whole_lines| whole_lines.rows.first());
    let has_only_labels = |row: &TableRow| row.fields.iter().all(|name| columns::is_label_heading(name));
    let columns = match first_row {
        Some(row) if file.chosen_columns().next().is_some() || has_only_labels(row) => {
            Columns::by_number(file, 1).map_err(|problem| missing_column(&problem, row))?
        }
        _ => Columns::default(),
    };
    Ok(TableLayout { separator: None, header_line: None, width: 1, columns })
}

fn missing_column(problem: &str, row: &TableRow) -> Error {
    let shown: String = format!("{:?}", row.fields).chars().take(300).collect();
    Error::input(format!("{problem} in a header; the first full row, on line {}, is {shown}", row.line))
        .with_hint("pass --text-column, and --pair-column or --label-column, as names or as numbers from 1")
}
