//! `--report` and `--json`, and the file in which a failing case is kept.

use std::io::{self, Write};
use std::path::PathBuf;

use lockstep::report::{ReportFile, Row};
use lockstep::{Error, Report, Result};
use lockstep_verify::report::Format;

use crate::{Console, Exit};

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct ReportFlags {
    /// Write a report: FILE.json, .xml (JUnit), .md or .html
    #[arg(id = "reports", long = "report", value_name = "FILE", help_heading = None)]
    paths: Vec<PathBuf>,
    /// Print the report, or an error, as JSON
    #[arg(long, help_heading = None)]
    pub json: bool,
}

pub struct Reports {
    files: Vec<ReportFile>,
    json: bool,
}

impl ReportFlags {
    /// Call it before the check, so that a name that cannot be used is refused at once.
    pub fn open(self) -> Result<Reports> {
        Ok(Reports { files: self.paths.into_iter().map(ReportFile::new).collect::<Result<_>>()?, json: self.json })
    }
}

impl Reports {
    pub fn show_layers(&self) -> bool {
        self.files.iter().any(ReportFile::shows_layers)
    }

    pub fn show_hashes(&self) -> bool {
        self.json || !self.files.is_empty()
    }

    pub fn deliver_matrix(&self, rows: &[Row], console: &Console) -> Result<()> {
        self.files.iter().try_for_each(|file| file.write_matrix(rows))?;
        console.json(Format::Json.render(rows, false)?)
    }

    /// Prints and writes the report of a single check.
    pub fn deliver(&self, report: &Report, seconds: f64, console: &Console) -> Result<Exit> {
        console.text(console.show(report))?;
        keep_failing_case(report, console);
        for file in &self.files {
            file.write(report, seconds)?;
        }
        // Last, so that standard output never holds both a report and an error.
        console.json(Format::Json.render(&[Row::of(report.export.clone(), report.clone(), seconds)], true)?)?;
        Ok(if report.passed { Exit::Done } else { Exit::NotInParity })
    }
}

/// In a file that only its owner can read, since it may hold a user's text.
pub fn keep_failing_case(report: &Report, console: &Console) {
    let Some(case) = &report.failing_case else { return };
    let keep = || -> io::Result<PathBuf> {
        let mut file = tempfile::Builder::new().prefix("lockstep-case-").suffix(".json").tempfile()?;
        file.as_file_mut().write_all(&serde_json::to_vec(case)?)?;
        let (_, path) = file.keep()?;
        Ok(path)
    };
    match keep() {
        Ok(path) => console
            .status(format!("The failing case's inputs are kept; to run them again, add --case {}", path.display())),
        Err(cause) => console.warn(&[Error::temporary(cause).to_string()]),
    }
}
