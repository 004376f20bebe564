//! `--report`, and the file in which a failing case is kept.

use std::io::Write;
use std::path::PathBuf;

use lockstep_error::{Error, Result};
use lockstep_verify::report::{Format, Report, Row};

use super::{Console, Exit};
use crate::publish;

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Reports {
    /// Write a report: FILE.json, .xml (JUnit), .md or .html
    #[arg(long = "report", value_name = "FILE", value_parser = with_format, help_heading = None)]
    files: Vec<(PathBuf, Format)>,
}

fn with_format(path: &str) -> Result<(PathBuf, Format), &'static str> {
    let format = path.rsplit_once('.').and_then(|(_, ending)| ending.parse().ok());
    Ok((path.into(), format.ok_or("a report's name ends in .json, .xml, .md or .html")?))
}

impl Reports {
    pub fn show_layers(&self) -> bool {
        self.files.iter().any(|(_, format)| *format == Format::Html)
    }

    pub fn write(&self, rows: &[Row], lone: bool) -> Result<()> {
        self.files
            .iter()
            .try_for_each(|(path, format)| publish::write_whole(path, format.render(rows, lone)?.as_bytes()))
    }

    /// Prints and writes the report of a single check.
    pub fn deliver(&self, report: Report, seconds: f64, console: &Console) -> Result<Exit> {
        console.result(&report)?;
        keep_failing_case(&report, console);
        let exit = if report.passed { Exit::Done } else { Exit::NotInParity };
        self.write(&[Row::of(report.export.clone(), report, seconds)], true).map(|()| exit)
    }
}

/// In a file that only its owner can read, since it may hold a user's text.
pub fn keep_failing_case(report: &Report, console: &Console) {
    let Some(case) = &report.failing_case else { return };
    let keep = || {
        let mut file = tempfile::Builder::new().prefix("lockstep-case-").suffix(".json").tempfile()?;
        file.write_all(&serde_json::to_vec(case)?)?;
        Ok::<_, std::io::Error>(file.keep()?.1)
    };
    match keep() {
        Ok(path) => console
            .status(format!("The failing case's inputs are kept; to run them again, add --case {}", path.display())),
        Err(cause) => console.warn(&[Error::writing(&std::env::temp_dir(), cause).to_string()]),
    }
}
