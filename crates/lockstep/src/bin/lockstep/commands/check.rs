//! `lockstep check`.

use std::path::PathBuf;
use std::time::Instant;

use lockstep::report::Status;
use lockstep::{Matrix, MatrixOptions, MatrixReport, Result, Shard};
use lockstep_verify::report::{printable, tally};

use crate::reports::{ReportFlags, keep_failing_case};
use crate::{Console, Exit};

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
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    #[command(flatten)]
    pub reports: ReportFlags,
}

impl Check {
    pub fn run(self, console: &Console) -> Result<Exit> {
        let start = Instant::now();
        let reports = self.reports.open()?;
        let options = MatrixOptions {
            only: self.only,
            tags: self.tags,
            shard: self.shard,
            by_layer: reports.show_layers(),
            hashes: reports.show_hashes(),
            progress: console.shows_progress(),
        };
        let matrix = Matrix::read(&self.file, &options)?;
        let width = matrix.names().map(|name| name.chars().count()).max().unwrap_or(0);
        lockstep_reference::reuse_processes();
        let outcome = matrix.run(|row| {
            let (name, message) = (printable(&row.name), printable(&row.message));
            console.text(format!("{name:width$}  {:7} {:5.1} s  {message}", row.status, row.seconds))?;
            // A row that fails is shown whole at the end.
            let passing =
                row.all_of().into_iter().filter_map(|file| file.report).filter(|_| row.status == Status::Passed);
            passing.flat_map(|report| report.gates).try_for_each(|gate| console.text(format!("  ok: {gate}")))
        })?;

        for row in &outcome.rows {
            if let (Status::Failed, Some(report)) = (row.status, &row.report) {
                console.text(format!("\n{}\n{}", printable(&row.name), console.show(report)))?;
                keep_failing_case(report, console);
            }
        }
        console.text(format!("\n{} in {:.0} s", tally(&outcome.rows), start.elapsed().as_secs_f64()))?;
        reports.deliver_matrix(&outcome.rows, console)?;
        Ok(exit_of(&outcome))
    }
}

fn exit_of(outcome: &MatrixReport) -> Exit {
    if outcome.passed() {
        Exit::Done
    } else if outcome.has_failure() {
        Exit::NotInParity
    } else if outcome.has_bad_input() {
        Exit::BadInput
    } else {
        Exit::Environment
    }
}
