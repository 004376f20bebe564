//! `lockstep convert`, `verify` and `record`.

use std::path::PathBuf;
use std::time::Instant;

use lockstep_error::Result;

use super::console::megabytes;
use super::reports::Reports;
use super::{Console, Exit};
use crate::{CheckOptions, ExportOptions, Model};

/// Export a checkpoint to ONNX, and verify the export
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lockstep convert google-bert/bert-base-uncased out/
  lockstep convert runs/best.pt out/ --config google-bert/bert-base-uncased --task text-classification
  lockstep convert sentence-transformers/all-MiniLM-L6-v2 out/ --optimize --dtype int8")]
pub struct Convert {
    /// Write the export without checking it
    #[arg(long, conflicts_with_all = ["texts", "file", "files", "rtol", "atol", "tolerances", "case", "archive_forward"])]
    pub no_verify: bool,
    #[command(flatten)]
    reports: Reports,
    #[command(flatten)]
    model: Model,
    /// The folder to write to. It changes only if all goes well
    #[arg(value_name = "OUT_DIR", help_heading = None)]
    out: PathBuf,
    #[command(flatten)]
    export: ExportOptions,
    #[command(flatten)]
    check: CheckOptions,
}

/// Check an export, from any tool, against its checkpoint or a recording
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lockstep verify google-bert/bert-base-uncased out/ --text \"Hello, my dog is cute\"
  lockstep verify my-model/ traced.onnx --rename attention_mask=mask --skip left-padding
  lockstep verify my-model/ out/ --samples dev.tsv --min-share 0.999 --report report.html")]
pub struct Verify {
    #[command(flatten)]
    reports: Reports,
    #[command(flatten)]
    model: Model,
    /// A folder or an .onnx file
    #[arg(help_heading = None)]
    export: PathBuf,
    #[command(flatten)]
    check: CheckOptions,
}

/// Save a model's cases and results, so that verify needs neither the checkpoint nor libtorch
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lockstep record my-model/ baseline.safetensors
  lockstep verify baseline.safetensors out/")]
#[command(mut_args = |arg| {
    let shapes_cases = ["texts", "skip", "longest", "seed", "threads"].contains(&arg.get_id().as_str());
    let is_for_checks = matches!(arg.get_help_heading(), Some("The check" | "The runtimes" | "Samples"));
    arg.hide(is_for_checks && !shapes_cases)
})]
pub struct Record {
    #[command(flatten)]
    model: Model,
    /// The recording to write
    #[arg(value_name = "FILE", help_heading = None)]
    to: PathBuf,
    #[command(flatten)]
    export: ExportOptions,
    #[command(flatten)]
    check: CheckOptions,
}

impl Convert {
    pub fn run(mut self, console: &Console) -> Result<Exit> {
        let start = Instant::now();
        (self.model.source.progress, self.check.by_layer) = (console.shows_progress(), self.reports.show_layers());
        let done = crate::convert(&self.model, &self.out, &self.export, (!self.no_verify).then_some(&self.check))?;
        let seconds = start.elapsed().as_secs_f64();
        console.warn(&done.warnings);
        let exit = done.report.map_or(Ok(Exit::Done), |report| self.reports.deliver(report, seconds, console))?;
        if exit == Exit::Done {
            let size =
                megabytes(done.files.iter().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum());
            let unchecked = if self.no_verify { ", not verified" } else { "" };
            console.status(format!(
                "Wrote {} ({}, {size}{unchecked}) in {seconds:.1} s",
                self.out.display(),
                done.task
            ));
        } else {
            console.status(format!(
                "Nothing was written to {}; --no-verify writes the export regardless",
                self.out.display()
            ));
        }
        Ok(exit)
    }
}

impl Verify {
    pub fn run(mut self, console: &Console) -> Result<Exit> {
        let start = Instant::now();
        (self.model.source.progress, self.check.by_layer) = (console.shows_progress(), self.reports.show_layers());
        let report = crate::verify(&self.model, &self.export, &self.check)?;
        self.reports.deliver(report, start.elapsed().as_secs_f64(), console)
    }
}

impl Record {
    pub fn run(mut self, console: &Console) -> Result<()> {
        self.model.source.progress = console.shows_progress();
        console.warn(&crate::record(&self.model, &self.to, &self.export, &self.check)?);
        console.status(format!(
            "Wrote {} ({})",
            self.to.display(),
            megabytes(self.to.metadata().map_or(0, |file| file.len()))
        ));
        Ok(())
    }
}
