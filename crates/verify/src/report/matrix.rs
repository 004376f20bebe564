//! The rows of a matrix of checks, of which a single check is one, and the forms that they are written in.

use serde::Serialize;

use super::{Report, html, junit, markdown};

/// The version of the JSON form. Fields may be added within a version.
pub const VERSION: u32 = 1;

/// One line of a matrix of checks.
#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub name: String,
    pub status: Status,
    pub seconds: f64,
    /// Why it has that status, in a line.
    pub message: String,
    pub report: Option<Report>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Status {
    Passed,
    Failed,
    /// It could not be checked.
    Error,
    /// Its model is optional, and could not be fetched.
    Skipped,
}

impl Row {
    pub fn of(name: String, report: Report, seconds: f64) -> Self {
        let status = if report.passed { Status::Passed } else { Status::Failed };
        Self { name, status, seconds, message: report.headline(), report: Some(report) }
    }

    /// This row, or where its folder holds several exports, one for each. [`Format::render`] does this itself.
    pub fn all_of(&self) -> Vec<Self> {
        let files = self.report.as_ref().map_or(&[][..], |report| &report.files);
        let row = |file: &Report| {
            let name = format!("{}: {}", self.name, file.export);
            Self::of(name, file.clone(), self.seconds / files.len() as f64)
        };
        if files.is_empty() { vec![self.clone()] } else { files.iter().map(row).collect() }
    }
}

/// A form that a report file can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Format {
    Json,
    Xml,
    Md,
    Html,
}

impl Format {
    /// With `lone`, the JSON of the only row's report stands at the top level.
    pub fn render(self, rows: &[Row], lone: bool) -> lockstep_error::Result<String> {
        #[derive(Serialize)]
        struct Versioned<T> {
            version: u32,
            #[serde(flatten)]
            content: T,
        }
        let json = |content: serde_json::Value| {
            serde_json::to_string_pretty(&Versioned { version: VERSION, content }).map_err(|cause| cause.to_string())
        };
        let by_file: Vec<_> = rows.iter().flat_map(Row::all_of).collect();
        let rendered = match (self, rows) {
            (Self::Json, [only]) if lone => json(serde_json::json!(only.report)),
            (Self::Json, _) => json(serde_json::json!({"passed": all_passed(rows), "rows": rows})),
            (Self::Xml, _) => junit::render(&by_file),
            (Self::Md, _) => Ok(markdown::render(&by_file)),
            (Self::Html, _) => html::render(&by_file),
        };
        rendered.map_err(lockstep_error::Error::environment)
    }
}

/// Skipped rows neither pass nor fail, but a matrix of nothing else has not passed. A shard without rows has.
pub fn all_passed(rows: &[Row]) -> bool {
    (rows.is_empty() || rows.iter().any(|row| row.status == Status::Passed))
        && rows.iter().all(|row| matches!(row.status, Status::Passed | Status::Skipped))
}

/// Such as "3 passed, 1 failed".
pub fn tally(rows: &[Row]) -> String {
    let count = |status| (rows.iter().filter(|row| row.status == status).count(), status);
    let counts = [Status::Passed, Status::Failed, Status::Error, Status::Skipped].map(count).into_iter();
    let shown = counts.filter(|(count, status)| *count > 0 || *status == Status::Passed);
    shown
        .map(|(count, status)| {
            format!("{count} {}", if status == Status::Error { "not checked".into() } else { status.to_string() })
        })
        .collect::<Vec<_>>()
        .join(", ")
}
