//! `lockstep convert`.

use std::path::PathBuf;
use std::time::Instant;

use lockstep::{CheckOptions, ExportOptions, Result};
use lockstep_verify::report::VERSION;
use serde_json::json;

use crate::console::megabytes;
use crate::flags::{CheckFlags, ExportFlags, ModelFlags};
use crate::reports::ReportFlags;
use crate::{Console, Exit};

/// Flags that ask for something of the check, and so would be ignored without one.
const NEED_A_CHECK: [&str; 24] = [
    "tensors",
    "reference",
    "trust_remote_code",
    "provider",
    "provider_options",
    "texts",
    "reports",
    "rtol",
    "atol",
    "tolerances",
    "case",
    "archive_forward",
    "samples",
    "text_column",
    "pair_column",
    "label_column",
    "limit",
    "batch_size",
    "max_length",
    "window_overlap",
    "question_length",
    "min_share",
    "min",
    "max",
];

/// Export a checkpoint to ONNX, and verify the export
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lockstep convert google-bert/bert-base-uncased out/
  lockstep convert runs/best.pt out/ --config google-bert/bert-base-uncased --task text-classification
  lockstep convert sentence-transformers/all-MiniLM-L6-v2 out/ --optimize --dtype int8")]
pub struct Convert {
    /// Write the export without checking it
    #[arg(long, conflicts_with_all = NEED_A_CHECK)]
    pub no_verify: bool,
    /// Replace files that are in the way, though Lockstep did not write them or they were changed since
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    pub reports: ReportFlags,
    #[command(flatten)]
    model: ModelFlags,
    /// The folder to write to. It changes only if all goes well
    #[arg(value_name = "OUT_DIR", help_heading = None)]
    out: PathBuf,
    #[command(flatten)]
    export: ExportFlags,
    #[command(flatten)]
    check: CheckFlags,
}

impl Convert {
    pub fn run(self, console: &Console) -> Result<Exit> {
        let start = Instant::now();
        let reports = self.reports.open()?;
        let export = ExportOptions { force: self.force, ..self.export.into() };
        let check =
            CheckOptions { by_layer: reports.show_layers(), hashes: reports.show_hashes(), ..self.check.into() };
        let check = if self.no_verify { None } else { Some(&check) };
        let done = lockstep::convert(&self.model.into_options(console), &self.out, &export, check)?;
        let seconds = start.elapsed().as_secs_f64();

        console.warn(&done.warnings);
        let out = self.out.display();
        if let Some(report) = &done.report
            && reports.deliver(report, seconds, console)? == Exit::NotInParity
        {
            console.status(format!("Nothing was written to {out}; --no-verify writes the export regardless"));
            return Ok(Exit::NotInParity);
        }
        if self.no_verify {
            console
                .json(json!({"version": VERSION, "export": out.to_string(), "task": done.task, "verified": false}))?;
        }
        let size = megabytes(done.files.iter().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum());
        let unchecked = if self.no_verify { ", not verified" } else { "" };
        console.status(format!("Wrote {out} ({}, {size}{unchecked}) in {seconds:.1} s", done.task));
        Ok(Exit::Done)
    }
}
