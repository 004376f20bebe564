//! `lockstep check`.

use std::path::PathBuf;
use std::time::Instant;

use lockstep_error::{Error, Result};
use lockstep_verify::report::{Report, Row, Status, printable, tally};

use super::reports::{Reports, keep_failing_case};
use super::{Console, Exit, matrix};
use crate::publish::Staging;

/// Run the matrix of conversions and checks in a lockstep.toml
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lockstep check
  lockstep check ci/lockstep.toml --shard 2/4 --report results.xml
  lockstep check --only bert --tag real")]
pub struct Check {
    #[arg(default_value = "lockstep.toml")]
    file: PathBuf,
    /// Run only the rows whose name contains this
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Also run the rows that have this tag
    #[arg(long = "tag", value_name = "TAG")]
    tags: Vec<String>,
    /// Run every Nth row from the Ith on, counting from 1
    #[arg(long, value_name = "I/N", value_parser = shard, default_value = "1/1")]
    shard: (usize, usize),
    #[command(flatten)]
    reports: Reports,
}

fn shard(text: &str) -> Result<(usize, usize), &'static str> {
    let numbers = text.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
    numbers.filter(|(index, count)| (1..=*count).contains(index)).ok_or("a shard is I/N, with I from 1 to N")
}

impl Check {
    pub fn run(self, console: &Console) -> Result<Exit> {
        let rows = self.select(matrix::read(&self.file)?)?;
        let width = rows.iter().map(|row| row.name.chars().count()).max().unwrap_or(0);
        let (start, mut done, mut exits) = (Instant::now(), Vec::new(), Vec::new());
        lockstep_reference::reuse_processes();
        for mut row in rows {
            let start = Instant::now();
            (row.model.source.progress, row.check.by_layer) = (console.shows_progress(), self.reports.show_layers());
            let (outcome, name) = (run_row(&row), row.name);
            let seconds = start.elapsed().as_secs_f64();
            let result = match outcome {
                Ok(report) => Row::of(name, report, seconds),
                Err(error) => {
                    let is_skipped = row.optional && error.is_unfetched();
                    exits.extend((!is_skipped).then(|| Exit::of(&error)));
                    let message = error
                        .hint()
                        .filter(|_| !is_skipped)
                        .map_or(error.to_string(), |hint| format!("{error} ({hint})"));
                    Row {
                        name,
                        status: if is_skipped { Status::Skipped } else { Status::Error },
                        seconds,
                        message,
                        report: None,
                    }
                }
            };
            console.result(format!(
                "{:width$}  {:7} {seconds:5.1} s  {}",
                printable(&result.name),
                result.status,
                printable(&result.message)
            ))?;
            done.push(result);
        }

        for (row, report) in
            done.iter().filter(|row| row.status == Status::Failed).filter_map(|row| Some((row, row.report.as_ref()?)))
        {
            console.result(format!("\n{}\n{report}", printable(&row.name)))?;
            keep_failing_case(report, console);
        }
        console.result(format!("\n{} in {:.0} s", tally(&done), start.elapsed().as_secs_f64()))?;
        self.reports.write(&done, false)?;
        if done.iter().any(|row| row.status == Status::Failed) {
            return Ok(Exit::NotInParity);
        }
        let all_skipped = !done.is_empty() && done.iter().all(|row| row.status == Status::Skipped);
        Ok(exits.into_iter().min().unwrap_or(if all_skipped { Exit::Environment } else { Exit::Done }))
    }

    fn select(&self, mut rows: Vec<matrix::Row>) -> Result<Vec<matrix::Row>> {
        if let Some(tag) = self.tags.iter().find(|tag| rows.iter().all(|row| !row.tags.contains(tag))) {
            return Err(Error::input(format!("no row of {} has the tag {tag:?}", self.file.display())));
        }
        rows.retain(|row| row.tags.is_empty() || row.tags.iter().any(|tag| self.tags.contains(tag)));
        rows.retain(|row| {
            self.only.is_empty() || self.only.iter().any(|part| row.name.to_lowercase().contains(&part.to_lowercase()))
        });
        if rows.is_empty() {
            return Err(Error::input(format!("no row of {} is selected", self.file.display()))
                .with_hint("check --only; a row with tags needs --tag"));
        }
        Ok(rows.into_iter().skip(self.shard.0 - 1).step_by(self.shard.1).collect())
    }
}

fn run_row(row: &matrix::Row) -> Result<Report> {
    if let Some(export) = &row.export {
        return crate::verify(&row.model, export, &row.check);
    }
    // A staging folder that is never published goes away, even on Ctrl-C.
    let private = tempfile::tempdir().map_err(|cause| Error::writing(&std::env::temp_dir(), cause))?;
    let scratch = Staging::new(private.path())?;
    let done = crate::convert(&row.model, scratch.folder(), &row.convert, Some(&row.check))?;
    let mut report = done.report.unwrap_or_default();
    report.notes.extend(done.warnings);
    report.export.clone_from(&row.name);
    Ok(report)
}
