//! Writing a report to a file.

use std::path::PathBuf;

use lockstep_error::{Error, Result};
use lockstep_verify::report::{Format, Report, Row};

use crate::publish;

/// A file for a report, in the format that its name ends in: `.json`, `.xml` (JUnit), `.md` or `.html`.
///
/// It replaces an earlier report, and no other file.
#[derive(Clone, Debug)]
pub struct ReportFile {
    path: PathBuf,
    format: Format,
}

impl ReportFile {
    /// Refuses at once a name that could not be written to after the check.
    pub fn new(path: impl Into<PathBuf>) -> Result<Self> {
        let path = path.into();
        let Some(format) = path.to_string_lossy().rsplit_once('.').and_then(|(_, ending)| ending.parse().ok()) else {
            return Err(Error::input("a report's name ends in .json, .xml, .md or .html").within(path.display()));
        };
        publish::check_report_path(&path)?;
        Ok(Self { path, format })
    }

    /// Whether the format draws what [`CheckOptions::by_layer`](crate::CheckOptions::by_layer) measures.
    pub fn shows_layers(&self) -> bool {
        self.format == Format::Html
    }

    /// Writes the report of one check, which took `seconds`.
    pub fn write(&self, report: &Report, seconds: f64) -> Result<()> {
        let row = Row::of(report.export.clone(), report.clone(), seconds);
        publish::write_whole(&self.path, self.format.render(&[row], true)?.as_bytes())
    }

    /// Writes the rows of a matrix.
    pub fn write_matrix(&self, rows: &[Row]) -> Result<()> {
        publish::write_whole(&self.path, self.format.render(rows, false)?.as_bytes())
    }
}
