//! Holds the export's embedding tables to the reference's, row by row, since cases reach few of their rows.

use lockstep_error::Result;
use lockstep_interface::{Stage, Table};
use lockstep_session::{ExportTable, Part};
use ndarray::{ArrayView1, aview1};
use serde::{Deserialize, Serialize};

use crate::judge::{self, Rule};
use crate::report::Report;
use crate::{Settings, Subject};

/// Cases reach most rows of a table this small, so nothing is said where the export has folded it into something else.
const SMALL_TABLE: usize = 64;
/// A table of the export stands for one of the reference's if at least this share of the rows agree.
const LEAST_AGREEING: f64 = 0.1;
/// Rows of the export's that are read at a time.
const BLOCK_ROWS: usize = 512;

/// What is known of one of the reference's tables.
pub trait Expected {
    fn name(&self) -> &str;
    fn shape(&self) -> [usize; 2];
    fn stages(&self) -> &[Stage];
    /// For each row of a table of the same shape.
    fn distances(&self, actual: &ExportTable<'_>) -> Result<Vec<RowDistance>>;
}

pub struct RowDistance {
    /// The norm of the difference between the rows, or an estimate of it.
    distance: f32,
    /// The norm of the reference's row.
    norm: f32,
}

/// Against a live reference's `tables`.
pub fn check_tables(
    tables: &[Box<dyn Table>],
    subject: Subject<'_>,
    settings: &Settings,
    report: &mut Report,
) -> Result<()> {
    check(tables, subject, settings, report)
}

pub fn check(tables: &[impl Expected], subject: Subject<'_>, settings: &Settings, report: &mut Report) -> Result<()> {
    for part in &subject.export.parts {
        let is_in_part = |stage: &Stage| subject.export.part(*stage).path == part.path;
        let precision = if is_in_part(&Stage::Encoder) { subject.precisions.encoder } else { subject.precisions.whole };
        let rule = Rule::of(settings.loosest_tolerance(), precision);
        let expected: Vec<_> = tables.iter().filter(|table| table.stages().iter().any(is_in_part)).collect();
        check_part(part, &expected, &rule, report)?;
    }
    Ok(())
}

fn check_part(part: &Part, expected: &[&impl Expected], rule: &Rule, report: &mut Report) -> Result<()> {
    let mut found = Vec::new();
    for actual in part.tables() {
        // Of several tables with its shape, it stands for the one that it is most like.
        let mut candidates = Vec::new();
        for table in expected.iter().filter(|table| table.shape() == actual.shape) {
            match table.distances(&actual) {
                Ok(distances) => candidates.push((table.name(), wrong_rows(&distances, actual.shape[1], rule))),
                // ONNX Runtime has the last word on a damaged tensor.
                Err(error) if error.kind() == lockstep_error::ErrorKind::Input => tracing::info!("{error}"),
                Err(error) => return Err(error),
            }
        }
        let Some((name, wrong)) = candidates.into_iter().min_by_key(|(_, wrong)| wrong.len()) else { continue };
        let rows = actual.shape[0];
        if ((rows - wrong.len()) as f64) < LEAST_AGREEING * rows as f64 {
            continue;
        }
        found.push(name);
        if let Some(first) = wrong.first() {
            let (count, own, file) = (wrong.len(), actual.name(), part.file_name());
            report.problem(format!(
                "the table {own} in {file} differs from the model's {name} in {count} of {rows} rows, first in row {first}"
            ));
        }
    }
    for table in expected.iter().filter(|table| table.shape()[0] > SMALL_TABLE && !found.contains(&table.name())) {
        report.notes.push(format!(
            "{} has no table like the model's {}, so only the rows that the cases use were compared",
            part.file_name(),
            table.name()
        ));
    }
    Ok(())
}

fn wrong_rows(rows: &[RowDistance], columns: usize, rule: &Rule) -> Vec<usize> {
    let usual_norm = rows.iter().map(|row| f64::from(row.norm)).sum::<f64>() / rows.len() as f64;
    let is_right = |row: &RowDistance| {
        f64::from(row.distance) <= judge::table_row_limit(rule, columns, row.norm.into(), usual_norm)
    };
    (0..rows.len()).filter(|&row| !is_right(&rows[row])).collect()
}

impl Expected for Box<dyn Table> {
    fn name(&self) -> &str {
        Table::name(&**self)
    }

    fn shape(&self) -> [usize; 2] {
        Table::shape(&**self)
    }

    fn stages(&self) -> &[Stage] {
        Table::stages(&**self)
    }

    fn distances(&self, actual: &ExportTable<'_>) -> Result<Vec<RowDistance>> {
        let (columns, mut distances) = (actual.shape[1], Vec::new());
        self.read(&mut |first, expected| {
            let mut values = actual.read(first..first + expected.len() / columns)?;
            for (row, expected) in values.chunks_exact_mut(columns).zip(expected.chunks_exact(columns)) {
                for (value, expected) in row.iter_mut().zip(expected) {
                    *value -= expected;
                }
                distances.push(RowDistance { distance: norm(aview1(row)), norm: norm(aview1(expected)) });
            }
            Ok(())
        })?;
        Ok(distances)
    }
}

/// What a recording keeps of a table: two numbers for each row.
#[derive(Serialize, Deserialize)]
pub struct TableDigest {
    pub name: String,
    pub shape: [usize; 2],
    pub stages: Vec<Stage>,
    /// A recording has these in a tensor.
    #[serde(skip)]
    pub rows: Vec<RowDigest>,
}

/// A row's norm, and its sum under [`signs`].
pub type RowDigest = [f32; 2];

impl TableDigest {
    pub fn of(table: &dyn Table) -> Result<Self> {
        let (signs, mut rows) = (signs(table.shape()[1]), Vec::new());
        table.read(&mut |_, values| {
            rows.extend(values.chunks_exact(signs.len()).map(|row| digest(row, &signs)));
            Ok(())
        })?;
        Ok(Self { name: table.name().into(), shape: table.shape(), stages: table.stages().into(), rows })
    }
}

impl Expected for TableDigest {
    fn name(&self) -> &str {
        &self.name
    }

    fn shape(&self) -> [usize; 2] {
        self.shape
    }

    fn stages(&self) -> &[Stage] {
        &self.stages
    }

    fn distances(&self, actual: &ExportTable<'_>) -> Result<Vec<RowDistance>> {
        let (signs, mut distances) = (signs(self.shape[1]), Vec::new());
        for expected in self.rows.chunks(BLOCK_ROWS) {
            let values = actual.read(distances.len()..distances.len() + expected.len())?;
            for (row, &[norm, sum]) in values.chunks_exact(signs.len()).zip(expected) {
                let [actual_norm, actual_sum] = digest(row, &signs);
                // The signed sum of an error is about as large as its norm, and in a few rows of many, some times larger.
                let distance = (actual_norm - norm).abs() + (actual_sum - sum).abs() / 3.0;
                distances.push(RowDistance { distance, norm });
            }
        }
        Ok(distances)
    }
}

/// Plus or minus one for each column, without a pattern that weights could share. Recordings depend on these.
fn signs(columns: usize) -> Vec<f32> {
    let sign = |column: u64| (column * column).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 63;
    (0..columns as u64).map(|column| if sign(column) == 0 { 1.0 } else { -1.0 }).collect()
}

fn digest(row: &[f32], signs: &[f32]) -> RowDigest {
    [norm(aview1(row)), aview1(row).dot(&aview1(signs))]
}

fn norm(values: ArrayView1<'_, f32>) -> f32 {
    values.dot(&values).sqrt()
}
