//! `check`: runs the matrix of conversions and checks in a `lockstep.toml`.

mod file;

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Instant;

use lockstep_error::{Error, ErrorKind, Result};
use lockstep_verify::report::{Report, Row, Status};
use serde::Deserialize;

use crate::{CheckOptions, ExportOptions, Model};

/// Which rows of a matrix are run, and how.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct MatrixOptions {
    /// Runs only the rows whose name contains one of these, in any letter case.
    pub only: Vec<String>,
    /// Also runs the rows that have one of these tags.
    #[serde(rename = "tag")]
    pub tags: Vec<String>,
    /// Runs only a part of the selected rows.
    pub shard: Option<Shard>,
    /// Sets [`CheckOptions::by_layer`] for every row.
    #[serde(skip)]
    pub by_layer: bool,
    /// Sets [`CheckOptions::hashes`] for every row.
    #[serde(skip)]
    pub hashes: bool,
    /// Sets [`Source::progress`](crate::Source::progress) for every row.
    #[serde(skip)]
    pub progress: bool,
}

/// Every Nth row from the Ith on, counting from 1. It parses from `I/N`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Shard {
    index: usize,
    count: usize,
}

impl FromStr for Shard {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some((index, count)) = text.split_once('/')
            && let (Ok(index), Ok(count)) = (index.parse(), count.parse())
            && (1..=count).contains(&index)
        {
            return Ok(Self { index, count });
        }
        Err(Error::input("a shard is I/N, with I from 1 to N"))
    }
}

impl TryFrom<String> for Shard {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

/// The selected part of a `lockstep.toml`, for a caller who wants each result as it comes. [`check`] does it all.
#[derive(Clone, Debug)]
pub struct Matrix {
    entries: Vec<Entry>,
}

/// One combination of a `[[check]]`: a conversion with its check, or the check of an existing export.
#[derive(Clone, Debug)]
struct Entry {
    name: String,
    /// With tags, it runs only when one of them is asked for.
    tags: Vec<String>,
    /// Whether it is skipped, and not an error, when its model cannot be fetched.
    optional: bool,
    export: Option<PathBuf>,
    model: Model,
    convert: ExportOptions,
    check: CheckOptions,
}

/// What came of a matrix.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MatrixReport {
    /// One for each selected row of the matrix.
    pub rows: Vec<Row>,
    /// Why rows could not be checked, in their order. A skipped row has no error.
    pub errors: Vec<Error>,
}

impl MatrixReport {
    /// Whether every row passed or was skipped, and not all were skipped. A shard with no rows passes.
    pub fn passed(&self) -> bool {
        lockstep_verify::report::all_passed(&self.rows)
    }

    /// Whether any row's export is not in parity.
    pub fn has_failure(&self) -> bool {
        self.rows.iter().any(|row| row.status == Status::Failed)
    }

    /// Whether any row could not be checked because of its options or files.
    pub fn has_bad_input(&self) -> bool {
        self.errors.iter().any(|error| error.kind() == ErrorKind::Input)
    }
}

/// Runs the matrix in the `lockstep.toml` at `file`.
///
/// A row that fails or cannot be checked is no error, and does not stop the others: look at [`MatrixReport::passed`].
pub fn check(file: impl AsRef<Path>, options: &MatrixOptions) -> Result<MatrixReport> {
    Matrix::read(file, options)?.run(|_| Ok(()))
}

impl Matrix {
    /// Reads the whole file, and keeps the rows that `options` select.
    pub fn read(file: impl AsRef<Path>, options: &MatrixOptions) -> Result<Self> {
        let file = file.as_ref();
        let mut entries = file::read(file)?;
        for tag in &options.tags {
            if !entries.iter().any(|entry| entry.tags.contains(tag)) {
                return Err(Error::input(format!("no row of {} has the tag {tag:?}", file.display())));
            }
        }
        entries.retain(|entry| entry.is_selected(options));
        if entries.is_empty() {
            return Err(Error::input(format!("no row of {} is selected", file.display()))
                .with_hint("check --only; a row with tags needs --tag"));
        }
        if let Some(Shard { index, count }) = options.shard {
            entries = entries.into_iter().skip(index - 1).step_by(count).collect();
        }
        for entry in &mut entries {
            entry.model.source.progress = options.progress;
            (entry.check.by_layer, entry.check.hashes) = (options.by_layer, options.hashes);
        }
        Ok(Self { entries })
    }

    /// The names of the rows.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|entry| entry.name.as_str())
    }

    /// Runs the rows in order, and shows each result to `on_row`. Only an error from that ends it early.
    pub fn run(&self, mut on_row: impl FnMut(&Row) -> Result<()>) -> Result<MatrixReport> {
        let mut outcome = MatrixReport::default();
        for entry in &self.entries {
            tracing::info!("checking {}", entry.name);
            let start = Instant::now();
            let result = entry.run();
            let (name, seconds) = (entry.name.clone(), start.elapsed().as_secs_f64());
            let row = match result {
                Ok(report) => Row::of(name, report, seconds),
                Err(error) if entry.optional && error.is_unfetched() => {
                    Row { name, status: Status::Skipped, seconds, message: error.to_string(), report: None }
                }
                Err(error) => {
                    let message = match error.hint() {
                        Some(hint) => format!("{error} ({hint})"),
                        None => error.to_string(),
                    };
                    outcome.errors.push(error);
                    Row { name, status: Status::Error, seconds, message, report: None }
                }
            };
            on_row(&row)?;
            outcome.rows.push(row);
        }
        Ok(outcome)
    }
}

impl Entry {
    fn is_selected(&self, options: &MatrixOptions) -> bool {
        let has_wanted_tag = self.tags.iter().any(|tag| options.tags.contains(tag));
        let name = self.name.to_lowercase();
        let has_wanted_name = options.only.iter().any(|part| name.contains(&part.to_lowercase()));
        (self.tags.is_empty() || has_wanted_tag) && (options.only.is_empty() || has_wanted_name)
    }

    fn run(&self) -> Result<Report> {
        match &self.export {
            Some(export) => crate::verify(&self.model, export, &self.check),
            None => crate::convert::try_out(&self.model, &self.name, &self.convert, &self.check),
        }
    }
}
